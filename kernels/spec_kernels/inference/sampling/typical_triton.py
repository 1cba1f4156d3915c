"""Finds each row's maximum, softmax denominator and entropy in one pass, without storing probabilities."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.dispatch import launch_triton
from spec_kernels.inference.jit_triton import step_kernel
from spec_kernels.inference.sampling import typical

NEGLIGIBLE = tl.constexpr(typical.NEGLIGIBLE)
BLOCK_TOKENS = 4096


@triton.jit
def scaled_logit(logit: tl.tensor, row_max: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Returns (logit - row_max) / temperature, clamped to at least -NEGLIGIBLE."""
    return tl.maximum(logit - row_max, -temperature * NEGLIGIBLE) / temperature


@step_kernel()
def find_floor(
    logits: tl.tensor,
    temperatures: tl.tensor,
    floors: tl.tensor,
    totals: tl.tensor,
    log_threshold: float,
    log_alpha: float,
    row_stride: tl.int64,
    vocab_size: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(temperatures + row)
    row_max = tl.full((), -1e30, tl.float32)  # finite, since a whole block may be -inf
    exp_sums = tl.zeros((BLOCK,), tl.float32)
    weighted_sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocab_size, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        block = tl.load(logits + row * row_stride + tokens, tokens < vocab_size, float("-inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(block, 0))
        # A higher maximum lowers every term so far by the same shift.
        shift = scaled_logit(row_max, new_max, temperature)
        scaled = scaled_logit(block, new_max, temperature)
        weights = tl.exp(scaled)
        weighted_sums = tl.exp(shift) * (weighted_sums + shift * exp_sums) + weights * scaled
        exp_sums = tl.exp(shift) * exp_sums + weights
        row_max = new_max
    exp_sum = tl.sum(exp_sums, 0)
    entropy = tl.log(exp_sum) - tl.sum(weighted_sums, 0) / exp_sum
    total = row_max + temperature * tl.log(exp_sum)
    tl.store(totals + row, total)
    tl.store(floors + row, tl.minimum(total + temperature * tl.minimum(log_alpha - entropy, log_threshold), row_max))


def typical_floor(logits: Tensor, temperatures: Tensor, threshold: float, alpha: float) -> tuple[Tensor, Tensor]:
    assert logits.stride(1) == 1
    rows, vocab_size = logits.shape
    floors = logits.new_empty(rows, dtype=torch.float32)
    totals = logits.new_empty(rows, dtype=torch.float32)
    scalars = (math.log(threshold), math.log(alpha), logits.stride(0), vocab_size)
    launch_triton(
        find_floor,
        (rows,),
        logits,
        temperatures.contiguous(),
        floors,
        totals,
        *scalars,
        BLOCK=BLOCK_TOKENS,
        num_warps=8,
    )
    return floors, totals
