"""One program a row: the maximum, the softmax's sum and the entropy in one sweep, with no probabilities in memory."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.inference.sampling import typical

NEGLIGIBLE = tl.constexpr(typical.NEGLIGIBLE)
BLOCK_TOKENS = 4096


@triton.jit
def nats_below(logit: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.maximum(logit - top, -temperature * NEGLIGIBLE) / temperature


@triton.jit
def find_floor(
    logits: tl.tensor,
    temperatures: tl.tensor,
    floors: tl.tensor,
    totals: tl.tensor,
    log_threshold: float,
    log_alpha: float,
    row_stride: int,
    vocab_size: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(temperatures + row)
    top = tl.full((), -1e30, tl.float32)  # finite, since a whole block may be -inf
    mass, moment = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocab_size, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        block = tl.load(logits + row * row_stride + tokens, tokens < vocab_size, float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(block, 0))
        # A higher top lowers every term so far by the same shift.
        shift, scaled = nats_below(top, new_top, temperature), nats_below(block, new_top, temperature)
        weights = tl.exp(scaled)
        moment = tl.exp(shift) * (moment + shift * mass) + weights * scaled
        mass = tl.exp(shift) * mass + weights
        top = new_top
    whole = tl.sum(mass, 0)
    entropy = tl.log(whole) - tl.sum(moment, 0) / whole
    total = top + temperature * tl.log(whole)
    tl.store(totals + row, total)
    tl.store(floors + row, tl.minimum(total + temperature * tl.minimum(log_alpha - entropy, log_threshold), top))


def typical_floor(logits: Tensor, temperatures: Tensor, threshold: float, alpha: float) -> tuple[Tensor, Tensor]:
    assert logits.stride(1) == 1
    rows, vocab_size = logits.shape
    floors, totals = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    numbers = (math.log(threshold), math.log(alpha), logits.stride(0), vocab_size)
    find_floor[(rows,)](logits, temperatures.contiguous(), floors, totals, *numbers, BLOCK=BLOCK_TOKENS, num_warps=8)
    return floors, totals
