"""Normalises in one program for each row and group."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.dispatch import launch_triton
from spec_kernels.inference.jit_triton import step_kernel

ELEMENTS_PER_WARP = 512
MAX_WARPS = 16


@step_kernel(aligned=["x", "weight", "out"])
def gate_and_norm(
    x: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.int64,
    eps: float,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATES_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    inside = tl.arange(0, BLOCK) < WIDTH
    dims = tl.program_id(1) * WIDTH + tl.arange(0, BLOCK)
    group = tl.load(x + row * GROUPS * WIDTH + dims, inside, 0).to(tl.float32)
    gate = tl.load(gates + row * gate_stride + dims, inside, 0).to(tl.float32)
    gated = group * gate * tl.sigmoid(gate)
    measured = gated if GATES_FIRST else group
    factor = tl.rsqrt(tl.sum(measured * measured) / WIDTH + eps)
    tl.store(out + row * GROUPS * WIDTH + dims, gated * factor * tl.load(weight + dims, inside), inside)


def gated_rms_norm(x: Tensor, gates: Tensor, weight: Tensor, eps: float, gates_first: bool) -> Tensor:
    assert x.is_contiguous() and gates.stride(1) == 1
    groups, width = weight.shape
    block = triton.next_power_of_2(width)
    out = torch.empty_like(x)
    launch_triton(
        gate_and_norm,
        (len(x), groups),
        *(x, gates, weight, out, gates.stride(0), eps),
        GROUPS=groups,
        WIDTH=width,
        GATES_FIRST=gates_first,
        BLOCK=block,
        num_warps=min(triton.cdiv(block, ELEMENTS_PER_WARP), MAX_WARPS),
    )
    return out
