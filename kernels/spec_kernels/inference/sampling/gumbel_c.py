"""Launches sampling.c. Each function returns None for what its kernel does not cover."""

import torch
from torch import Tensor

from spec_kernels import cpu_build
from spec_kernels.inference.sampling.gumbel import MIN_LOGPROB, Noise

MAX_BLOCK_WIDTH = 64


def argmax(logits: Tensor) -> Tensor | None:
    return _choose(logits, None, None, None)


def gumbel_argmax(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor | None:
    assert temperatures.dtype == torch.float32 and seeds.dtype == positions.dtype == torch.int64
    return _choose(logits, temperatures.contiguous(), seeds.contiguous(), positions.contiguous())


def top_drafts(logits: Tensor, top_k: int, noise: Noise | None) -> tuple[Tensor, Tensor] | None:
    if logits.dtype == torch.float64 or not (kernels := cpu_build.library()):
        return None
    logits, (batch, nodes, vocab_size) = logits.float().contiguous(), logits.shape
    assert 0 < top_k <= vocab_size
    noisy: list[Tensor | None] = [None] * 5
    if noise is not None:
        assert [x.dtype for x in noise] == [torch.float32, *[torch.int64] * 3]
        assert [x.shape for x in noise] == [*[(batch,)] * 3, (vocab_size,)]
        noisy = [*(x.contiguous() for x in noise), logits.new_empty(batch, vocab_size + MAX_BLOCK_WIDTH)]
    chances, drafts = logits.new_empty(batch, nodes, top_k), logits.new_empty((batch, nodes, top_k), dtype=torch.int64)
    addresses = map(cpu_build.address, (logits, *noisy, chances, drafts))
    kernels.guess(*addresses, batch, nodes, vocab_size, top_k, torch.get_num_threads(), MIN_LOGPROB)
    return chances, drafts


def _choose(logits: Tensor, *noise: Tensor | None) -> Tensor | None:
    if logits.dtype == torch.float64 or not (kernels := cpu_build.library()):
        return None
    logits, choices = logits.float().contiguous(), logits.new_empty(len(logits), dtype=torch.int64)
    kernels.choose(*map(cpu_build.address, (logits, *noise, choices)), *logits.shape, torch.get_num_threads())
    return choices
