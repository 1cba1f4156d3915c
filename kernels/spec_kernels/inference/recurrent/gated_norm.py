"""Normalises the output of a scan, and gates it with another projection of the layer's input."""

import torch.nn.functional as F
from torch import Tensor

from spec_kernels.dispatch import has_kernel


@has_kernel
def gated_rms_norm(
    x: Tensor,  # [T, G * E], contiguous
    gates: Tensor,  # [T, G * E], whose rows may be strided
    weight: Tensor,  # [G, E] in float32 or float64. Each of the G groups has its own norm.
    eps: float,
    gates_first: bool,  # Mamba2 gates before the norm, and the gated delta net after it.
) -> Tensor:
    groups = x.to(weight.dtype).unflatten(1, weight.shape)
    factors = F.silu(gates.to(weight.dtype)).unflatten(1, weight.shape)
    normed = weight * F.rms_norm(groups * factors if gates_first else groups, weight.shape[1:], None, eps)
    return (normed if gates_first else normed * factors).flatten(1).to(x.dtype)
