"""Launches the kernel of csrc/filters.c."""

import torch
from torch import Tensor

from spec_kernels import cpu_build


def filter_logits(logits: Tensor, temperatures: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor | None:
    if logits.dtype == torch.float64:
        return None
    assert temperatures.dtype == top_p.dtype == min_p.dtype == torch.float32 and top_k.dtype == torch.int64
    assert temperatures.shape == top_k.shape == top_p.shape == min_p.shape == logits.shape[:1]
    filtered = logits.float().contiguous()
    tensors = filtered, temperatures, top_k, top_p, min_p
    if not cpu_build.launch("filter_logits", tensors, *logits.shape, torch.get_num_threads()):
        return None
    return logits if filtered is logits else logits.copy_(filtered)
