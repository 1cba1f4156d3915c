"""Runs in the speculators package's environment: may first save a head of its own, then scores a text with a head."""

import json
import os
import sys
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorsConfig, VerifierConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig, AutoModelForCausalLM

DEPTH = 3


def save_new(job):
    sizes = {"hidden_size": 64, "intermediate_size": 72, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"head_dim": 32, "vocab_size": 300, "rope_parameters": {"rope_type": "default", "rope_theta": 777.0}}
    model_class = SpeculatorModel.registry[job["method"]]
    options = job["options"]
    speculators_config = SpeculatorsConfig(
        algorithm=job["method"],
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DEPTH)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=job["target"], architectures=["LlamaForCausalLM"]),
    )
    layer = AutoConfig.for_model(job["family"], num_hidden_layers=job["layers"], **sizes)
    model = model_class(
        model_class.config_class(transformer_layer_config=layer, speculators_config=speculators_config, **options)
    )
    ids = torch.randperm(300)[: options["draft_vocab_size"]].sort().values
    model.load_vocab_mappings(torch.isin(torch.arange(300), ids), ids - torch.arange(len(ids)))
    model.load_verifier_weights()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data = 0.15 * torch.randn_like(weight) + (weight.ndim == 1)
    model.save_pretrained(job["head"])


@torch.no_grad()
def score(job, text):
    """Returns the logits [K, Vd] of the chain at the row before the last K + 1 tokens."""
    config = SpeculatorModel.config_class.from_pretrained(job["head"])
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(job["head"], config=config, dtype=torch.float32).eval()
    states = AutoModelForCausalLM.from_pretrained(job["target"])(text, output_hidden_states=True).hidden_states
    hidden_states = torch.cat([states[tap] for tap in model.target_layer_ids], dim=2)
    row = text.shape[1] - DEPTH - 2
    if job["method"] == "eagle3":
        seen = []
        model.lm_head.register_forward_hook(lambda *call: seen.append(call[2][0, row]))
        model(hidden_states[:, :-1], text[:, 1:], torch.zeros_like(text[:, 1:]), ttt_steps=DEPTH)
        return torch.stack(seen)
    # The package draws its anchors among the supervised tokens, and wants room for a block after them.
    padded, hidden_states = (torch.cat([x, x[:, :8]], dim=1) for x in (text, hidden_states))
    supervised = (torch.arange(padded.shape[1]) == row + 1)[None].long()
    inputs = hidden_states, padded, supervised, hidden_states[:, :, :64], torch.zeros_like(padded)
    hidden, logits, *_ = model._backbone_forward(*inputs, max_anchors=1)
    logits = logits[0, 0 if config.sample_from_anchor else 1 :][:DEPTH]
    if job["method"] == "dspark":
        logits += model.markov_head.block_bias(prev_token_ids=text[:, row + 1 : -1], hidden_states=hidden)[0]
    return logits


def main(jobs_file, text_file, result_file):
    torch.manual_seed(0)
    jobs = json.loads(Path(jobs_file).read_text())
    for job in jobs.values():
        if "options" in job:
            save_new(job)
    text = load_file(text_file)["text"][None]
    save_file({name: score(job, text).contiguous() for name, job in jobs.items()}, result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
