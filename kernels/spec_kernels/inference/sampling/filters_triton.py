"""Finds each row's floor by bisection, which reads the row about a dozen times and never sorts it.

The search runs over keys, which are integers in the order of the floats. After each pass, the bound that moves jumps
to the nearest logit that the row really has. So a search takes at most 32 passes, and at most 16 in half precision.
"""

import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.dispatch import launch_triton
from spec_kernels.inference.jit_triton import step_kernel

BLOCK_TOKENS = 4096
MAX_KEY = tl.constexpr(2**31 - 1)


@triton.jit
def key_of(logit: tl.tensor) -> tl.tensor:
    """Returns an int32 that sorts as the float32 does. Both zeros get the key 0."""
    bits = logit.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & MAX_KEY), bits)


@triton.jit
def logit_of(key: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def load_block(row: tl.tensor, start: tl.tensor, vocab_size: int, BLOCK: tl.constexpr) -> tl.tensor:
    tokens = start + tl.arange(0, BLOCK)
    return tl.load(row + tokens, tokens < vocab_size, float("-inf")).to(tl.float32)


@triton.jit
def split_row(
    row: tl.tensor,
    pivot: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    vocab_size: int,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the number or the mass of the tokens above `pivot`, the highest key up to it, and the lowest above it.

    A token's mass is its probability over the best token's.
    """
    sums = tl.zeros((BLOCK,), tl.float32)
    below = tl.full((BLOCK,), -MAX_KEY, tl.int32)
    above = tl.full((BLOCK,), MAX_KEY, tl.int32)
    for start in range(0, vocab_size, BLOCK):
        block = load_block(row, start, vocab_size, BLOCK)
        keys = key_of(block)
        is_above = keys > pivot
        if BY_MASS:
            sums += tl.where(is_above, tl.exp((block - best) / temperature), 0.0)
        else:
            sums += is_above.to(tl.float32)
        below = tl.where(is_above, below, tl.maximum(below, keys))
        above = tl.where(is_above, tl.minimum(above, keys), above)
    return tl.sum(sums), tl.max(below), tl.min(above)


@triton.jit
def bisect(
    row: tl.tensor,
    floor: tl.tensor,
    limit: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    vocab_size: int,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Raises `floor` until the tokens above each kept one number, or weigh, less than `limit`."""
    low = key_of(floor)
    high = key_of(best)
    while low < high:
        pivot = (low & high) + ((low ^ high) >> 1)  # the mean, rounded down, with no overflow
        amount, below, above = split_row(row, pivot, best, temperature, vocab_size, BY_MASS, BLOCK)
        high = tl.where(amount < limit, below, high)
        low = tl.where(amount < limit, low, above)
    return logit_of(low)


@step_kernel()
def filter_row(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    row_stride: tl.int64,
    vocab_size: int,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * row_stride
    temperature = tl.load(temperatures + index)
    top_k = tl.load(top_ks + index)
    top_p = tl.load(top_ps + index)
    min_p = tl.load(min_ps + index)
    if (temperature == 0) | ((top_k >= vocab_size) & (top_p == 1) & (min_p == 0)):
        return

    maxima = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, vocab_size, BLOCK):
        block = load_block(row, start, vocab_size, BLOCK)
        maxima = tl.maximum(maxima, tl.where(block == block, block, float("inf")))
    best = tl.max(maxima)
    if tl.abs(best) == float("inf"):
        return

    kth = tl.full((), float("-inf"), tl.float32)
    if top_k < vocab_size:
        kth = bisect(row, kth, top_k.to(tl.float32), best, temperature, vocab_size, False, BLOCK)
    floor = kth
    if min_p > 0:
        floor = tl.maximum(floor, tl.minimum(best + temperature * tl.log(min_p), best))
    if top_p < 1:
        total, _, _ = split_row(row, key_of(kth), best, temperature, vocab_size, True, BLOCK)
        if top_k < vocab_size:
            # Top-p shares out the mass of exactly k tokens, however many tie with the last of them.
            count, _, _ = split_row(row, key_of(kth), best, temperature, vocab_size, False, BLOCK)
            total += (top_k.to(tl.float32) - count) * tl.exp((kth - best) / temperature)
        floor = bisect(row, floor, top_p * total, best, temperature, vocab_size, True, BLOCK)

    for start in range(0, vocab_size, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        ruled_out = (tokens < vocab_size) & (load_block(row, start, vocab_size, BLOCK) < floor)
        tl.store(row + tokens, tl.full((BLOCK,), float("-inf"), tl.float32), ruled_out)


def filter_logits(logits: Tensor, temperatures: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    assert logits.stride(1) == 1
    rows, vocab_size = logits.shape
    per_row = [tensor.contiguous() for tensor in (temperatures, top_k, top_p, min_p)]
    launch_triton(filter_row, (rows,), logits, *per_row, logits.stride(0), vocab_size, BLOCK=BLOCK_TOKENS, num_warps=16)
    return logits
