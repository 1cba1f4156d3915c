"""Launches the norm of llama_layers.c. That kernel has the other operations inside it."""

import torch
from torch import Tensor

from spec_kernels import cpu_build


def fused_add_rms_norm(
    states: Tensor, update: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor] | None:
    """None for what the kernel does not cover."""
    if not states.dtype == weight.dtype == torch.float32 or not (kernels := cpu_build.library()):
        return None
    states = (states if update is None else states + update).contiguous()
    normed, (rows, width) = torch.empty_like(states), states.shape
    assert weight.shape == (width,) and weight.is_contiguous()
    addresses = states.data_ptr(), weight.data_ptr(), normed.data_ptr()
    kernels.norm_rows(*addresses, rows, width, width, torch.get_num_threads(), eps)
    return states, normed
