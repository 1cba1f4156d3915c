"""Launches the kernels of csrc/sampling.c. Each function returns None for inputs that its kernel does not support."""

from ctypes import CDLL

import torch
from torch import Tensor

from spec_kernels import cpu_build
from spec_kernels.inference.sampling.gumbel import MIN_LOGPROB, Noise

MAX_BLOCK_WIDTH = 64  # the largest `BLOCK` of sampling.c, to which it pads each row of noise


def argmax(logits: Tensor) -> Tensor | None:
    return _sample(logits, None, None, None)


def gumbel_argmax(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor | None:
    assert temperatures.dtype == torch.float32 and seeds.dtype == positions.dtype == torch.int64
    return _sample(logits, temperatures.contiguous(), seeds.contiguous(), positions.contiguous())


def top_drafts(logits: Tensor, top_k: int, noise: Noise | None) -> tuple[Tensor, Tensor] | None:
    kernels = _kernels_for(logits)
    if not kernels:
        return None
    logits = logits.float().contiguous()
    batch, nodes, vocab_size = logits.shape
    assert 0 < top_k <= vocab_size
    noise_inputs: list[Tensor | None] = [None] * len(Noise._fields)
    noise_buffer = None
    if noise is not None:
        assert [tensor.dtype for tensor in noise] == [torch.float32, torch.int64, torch.int64, torch.int64]
        assert [tensor.shape for tensor in noise] == [(batch,), (batch,), (batch,), (vocab_size,)]
        noise_inputs = [tensor.contiguous() for tensor in noise]
        noise_buffer = logits.new_empty(batch, vocab_size + MAX_BLOCK_WIDTH)
    logprobs = logits.new_empty(batch, nodes, top_k)
    draft_ids = logits.new_empty((batch, nodes, top_k), dtype=torch.int64)
    addresses = map(cpu_build.address, (logits, *noise_inputs, noise_buffer, logprobs, draft_ids))
    kernels.top_drafts(*addresses, batch, nodes, vocab_size, top_k, torch.get_num_threads(), MIN_LOGPROB)
    return logprobs, draft_ids


def _sample(
    logits: Tensor, temperatures: Tensor | None, seeds: Tensor | None, positions: Tensor | None
) -> Tensor | None:
    """Chooses a token for each row. Without temperatures, every row is greedy."""
    kernels = _kernels_for(logits)
    if not kernels:
        return None
    logits = logits.float().contiguous()
    token_ids = logits.new_empty(len(logits), dtype=torch.int64)
    addresses = map(cpu_build.address, (logits, temperatures, seeds, positions, token_ids))
    kernels.choose(*addresses, *logits.shape, torch.get_num_threads())
    return token_ids


def _kernels_for(logits: Tensor) -> CDLL | None:
    return None if logits.dtype == torch.float64 else cpu_build.library()
