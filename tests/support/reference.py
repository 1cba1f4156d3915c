"""Generates with transformers, which is the reference for the engine's output."""

import torch

from decode import KvCacheConfig

SMALL_PAGES = KvCacheConfig(tokens_per_block=4)


def hf_generate(target, prompts, tokens):
    """Returns all_ids prompt with its greedy continuation of `tokens` tokens, ignoring EOS."""
    model = target.source.load_model(attn_implementation="eager")
    model.generation_config.eos_token_id = None
    all_ids = (torch.tensor([prompt], device=model.device) for prompt in prompts)
    return [model.generate(ids, do_sample=False, max_new_tokens=tokens)[0].tolist() for ids in all_ids]
