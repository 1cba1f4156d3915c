"""Builds tiny LoRA adapters."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny

peft = pytest.importorskip("peft")
TOKENS = torch.tensor([tiny.PROMPTS[2]])


def save_adapter(folder, base, size=0.05, **options):
    """Saves a random adapter, and returns PEFT's own unmerged model."""
    torch.manual_seed(2)
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"]} | options)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval().requires_grad_(False)


def logits(target):
    return target.logits(tiny.read(target, TOKENS)[target.num_layers]).float()


def change_config(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
