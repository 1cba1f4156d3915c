"""Builds tiny seeded T5 models."""

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from tests.support import tiny

# The stacks differ in depth, the heads do not add up to the width, and a short reply outruns the buckets.
SIZES = {
    "vocab_size": tiny.VOCAB_SIZE,
    "d_model": 32,
    "d_kv": 16,
    "d_ff": 48,
    "num_heads": 4,
    "num_layers": 4,
    "num_decoder_layers": 3,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 12,
    "decoder_start_token_id": 0,
}
FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def save_model(folder, flan=False, seed=0, family="t5", **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **SIZES | (FLAN if flan else {}) | changes)
    model = AutoModelForSeq2SeqLM.from_config(config)
    # As it is initialised, it repeats one token whatever the prompt and the positions.
    for name, weight in model.named_parameters():
        if "relative_attention_bias" in name:
            weight.data.normal_()
        elif "layer_norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)
        elif name.endswith((".q.weight", ".o.weight", ".wo.weight")):
            weight.data *= 6
    if flan:
        model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(model.lm_head.weight))
    model.save_pretrained(folder)
    tiny.tokenizer(template=None).save_pretrained(folder)
    return folder


def hf_generate(target, prompts, tokens):
    """Returns transformers' greedy tokens as a request holds them: the prompt, the decoder's start and the reply."""
    model = target.source.load_model(attn_implementation="eager")
    model.generation_config.eos_token_id = None
    each = (torch.tensor([prompt], device=model.device) for prompt in prompts)
    return [ids[0].tolist() + model.generate(ids, do_sample=False, max_new_tokens=tokens)[0].tolist() for ids in each]
