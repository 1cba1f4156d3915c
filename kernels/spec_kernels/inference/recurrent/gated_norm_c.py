"""Launches gated_norm.c."""

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from spec_kernels import cpu_build


def gated_rms_norm(x: Tensor, gates: Tensor, weight: Tensor, eps: float, gates_first: bool) -> Tensor | None:
    """Returns None for what the kernel does not cover."""
    kernels = cpu_build.library()
    groups, width = weight.shape
    if kernels is None or {x.dtype, gates.dtype, weight.dtype} != {torch.float32} or width % cpu_build.LANES:
        return None
    assert x.is_contiguous() and gates.stride(1) == 1
    out = torch.empty_like(x)
    if isinstance(out, FakeTensor):  # A dry run needs only the shapes.
        return out
    addresses = x.data_ptr(), gates.data_ptr(), weight.data_ptr(), out.data_ptr()
    kernels.gated_rms_norm(*addresses, len(x), gates.stride(0), groups, width, gates_first, eps)
    return out
