"""Noise and argmax in one sweep over the logits, so that the noise never reaches memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spec_kernels import sampling

MIX_A, MIX_B = tl.constexpr(sampling.MIX_A), tl.constexpr(sampling.MIX_B)
GOLDEN, BELOW_ONE = tl.constexpr(sampling.GOLDEN), tl.constexpr(sampling.BELOW_ONE)
BLOCK_TOKENS = 2048


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_A
    x = (x ^ (x >> 15)) * MIX_B
    return x ^ (x >> 16)


@triton.jit
def best_of_block(
    logits: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    row_stride: int,
    vocab_size: int,
    BLOCK: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + row * row_stride + tokens, tokens < vocab_size, float("-inf")).to(tl.float32)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        seed, position = tl.load(seeds + row), tl.load(positions + row).to(tl.uint32)
        key = mix(mix(mix(seed.to(tl.uint32) + GOLDEN) ^ (seed >> 32).to(tl.uint32)) + position * GOLDEN)
        bits = mix(key ^ (tokens.to(tl.uint32) * GOLDEN)) & 0x7FFFFFFF
        u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, BELOW_ONE)
        # -log(1 - u), by its series where 1 - u would round away the draws that win.
        exponential = tl.where(u < 2.0**-5, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u))
        scores -= temperature * tl.log(exponential)
    score, index = tl.max(scores, 0, return_indices=True)
    tl.store(best_scores + row * tl.num_programs(1) + block, score)
    tl.store(best_tokens + row * tl.num_programs(1) + block, block * BLOCK + index)


def gumbel_argmax(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    assert logits.stride(1) == 1
    rows, vocab_size = logits.shape
    # A program for each block of the vocabulary, so that a single row still spreads over the GPU.
    grid = (rows, triton.cdiv(vocab_size, BLOCK_TOKENS))
    scores, tokens = logits.new_empty(grid, dtype=torch.float32), seeds.new_empty(grid)
    per_row = (temperatures.contiguous(), seeds.contiguous(), positions.contiguous())
    best_of_block[grid](logits, *per_row, scores, tokens, logits.stride(0), vocab_size, BLOCK=BLOCK_TOKENS)
    return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]
