"""Launches sampling.c."""

import torch
from torch import Tensor

from spec_kernels import native


def gumbel_argmax(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor | None:
    """None for what the kernel does not cover."""
    if logits.dtype != torch.float32 or not (kernels := native.library()):
        return None
    assert temperatures.dtype == torch.float32 and seeds.dtype == positions.dtype == torch.int64
    choices = seeds.new_empty(len(logits))
    tensors = [tensor.contiguous() for tensor in (logits, temperatures, seeds, positions, choices)]
    kernels.choose(*(tensor.data_ptr() for tensor in tensors), *logits.shape, torch.get_num_threads())
    return choices
