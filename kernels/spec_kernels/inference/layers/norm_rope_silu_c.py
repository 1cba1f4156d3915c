"""Launches the norm of llama_layers.c. The other operations exist there only inside whole layers."""

import torch
from torch import Tensor

from spec_kernels import cpu_build


def fused_add_rms_norm(
    states: Tensor, update: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor] | None:
    """Returns None for what the kernel does not cover."""
    kernels = cpu_build.library()
    if kernels is None or states.dtype != torch.float32 or weight.dtype != torch.float32:
        return None
    states = (states if update is None else states + update).contiguous()
    rows, width = states.shape
    assert weight.shape == (width,) and weight.is_contiguous()
    normed = torch.empty_like(states)
    kernels.norm_rows(states.data_ptr(), weight.data_ptr(), normed.data_ptr(), rows, width, eps)
    return states, normed
