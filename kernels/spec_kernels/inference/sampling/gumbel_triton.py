"""Makes the noise and chooses tokens in one pass over the logits, so that the noise is never stored.

A program takes one block of the vocabulary, so that even a single row is spread over the GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.dispatch import launch_triton
from spec_kernels.inference.jit_triton import step_kernel
from spec_kernels.inference.sampling import gumbel

MIX_A = tl.constexpr(gumbel.MIX_A)
MIX_B = tl.constexpr(gumbel.MIX_B)
GOLDEN = tl.constexpr(gumbel.GOLDEN)
BELOW_ONE = tl.constexpr(gumbel.BELOW_ONE)
MIN_LOGPROB = tl.constexpr(gumbel.MIN_LOGPROB)
# No token scores lower. Only lanes that are past the vocabulary, or have already been ranked, hold -inf.
MIN_SCORE = tl.constexpr(-1e30)
BLOCK_TOKENS = 2048
BLOCK_DRAFTS = 1024


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_A
    x = (x ^ (x >> 15)) * MIX_B
    return x ^ (x >> 16)


@triton.jit
def gumbel_noise(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    key = mix(mix(mix(seed.to(tl.uint32) + GOLDEN) ^ (seed >> 32).to(tl.uint32)) + position.to(tl.uint32) * GOLDEN)
    bits = mix(key ^ (tokens.to(tl.uint32) * GOLDEN)) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, BELOW_ONE)
    # For small u, -log(1 - u) comes from its series, because 1 - u would round away exactly the draws that win.
    return -tl.log(tl.where(u < 2.0**-5, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u)))


@step_kernel()
def best_of_block(
    logits: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    row_stride: tl.int64,
    vocab_size: int,
    BLOCK: tl.constexpr,
) -> None:
    """Stores the best noisy score in one block of a row, and its token."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + row * row_stride + tokens, tokens < vocab_size, float("-inf")).to(tl.float32)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        scores += temperature * gumbel_noise(tl.load(seeds + row), tl.load(positions + row), tokens)
    # With NaN among the scores, the index could be that of a lane past the vocabulary.
    scores = tl.where(scores == scores, scores, float("-inf"))
    score, index = tl.max(scores, 0, return_indices=True)
    tl.store(best_scores + row * tl.num_programs(1) + block, score)
    tl.store(best_tokens + row * tl.num_programs(1) + block, block * BLOCK + index)


@step_kernel()
def rank_block(
    logits: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    token_ids: tl.tensor,
    best_scores: tl.tensor,
    best_drafts: tl.tensor,
    exp_sums: tl.tensor,
    row_stride: tl.int64,
    nodes: int,
    vocab_size: int,
    top_k: int,
    has_noise: int,
    BLOCK: tl.constexpr,
) -> None:
    """Stores a block's top k scores in order, and its sum of exp(score - the block's best score)."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    block_index = row * tl.num_programs(1) + block
    lanes = tl.arange(0, BLOCK)
    drafts = block * BLOCK + lanes
    scores = tl.load(logits + row * row_stride + drafts, drafts < vocab_size, float("-inf")).to(tl.float32)
    if has_noise != 0:
        request = row // nodes
        tokens = tl.load(token_ids + drafts, drafts < vocab_size, 0)
        temperature = tl.load(temperatures + request)
        noise = gumbel_noise(tl.load(seeds + request), tl.load(positions + request), tokens)
        scores = (scores + temperature * noise) * (1 + tl.minimum(temperature, 1.0))
    remaining = tl.where(scores > MIN_SCORE, scores, tl.where(drafts < vocab_size, MIN_SCORE, float("-inf")))
    tl.store(exp_sums + block_index, tl.sum(tl.exp(scores - tl.max(remaining))))  # NaN if the row has no valid softmax
    for rank in range(top_k):
        score, lane = tl.max(remaining, 0, return_indices=True)
        tl.store(best_scores + block_index * top_k + rank, score)
        tl.store(best_drafts + block_index * top_k + rank, block * BLOCK + lane)
        remaining = tl.where(lanes == lane, float("-inf"), remaining)


@step_kernel()
def merge_ranks(
    best_scores: tl.tensor,
    best_drafts: tl.tensor,
    exp_sums: tl.tensor,
    logprobs: tl.tensor,
    drafts: tl.tensor,
    block_count: int,
    top_k: int,
    BLOCK: tl.constexpr,
) -> None:
    """Merges the blocks' sorted lists into a row's top k: each rank goes to the block with the best next score."""
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.arange(0, BLOCK)
    block_indices = row * block_count + blocks
    in_bounds = blocks < block_count
    cursors = block_indices * top_k
    block_maxima = tl.load(best_scores + cursors, in_bounds, float("-inf"))
    row_max = tl.max(block_maxima)
    total = tl.sum(tl.load(exp_sums + block_indices, in_bounds, 0.0) * tl.exp(block_maxima - row_max))
    for rank in range(top_k):
        score, winner = tl.max(tl.load(best_scores + cursors, in_bounds, float("-inf")), 0, return_indices=True)
        logprob = score - row_max - tl.log(total)
        won = blocks == winner
        tl.store(logprobs + row * top_k + rank, tl.where((total > 0) & (logprob > MIN_LOGPROB), logprob, MIN_LOGPROB))
        tl.store(drafts + row * top_k + rank, tl.sum(tl.load(best_drafts + cursors, won, 0)))
        cursors += won.to(tl.int64)


def gumbel_argmax(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    assert logits.stride(1) == 1
    rows, vocab_size = logits.shape
    grid = (rows, triton.cdiv(vocab_size, BLOCK_TOKENS))
    scores = logits.new_empty(grid, dtype=torch.float32)
    tokens = seeds.new_empty(grid)
    per_row = (temperatures.contiguous(), seeds.contiguous(), positions.contiguous())
    launch_triton(
        best_of_block, grid, logits, *per_row, scores, tokens, logits.stride(0), vocab_size, BLOCK=BLOCK_TOKENS
    )
    return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]


def top_drafts(logits: Tensor, top_k: int, noise: gumbel.Noise | None) -> tuple[Tensor, Tensor]:
    batch, nodes, vocab_size = logits.shape
    logits = logits.flatten(0, 1)
    assert logits.stride(1) == 1 and 0 < top_k <= vocab_size
    rows = batch * nodes
    blocks = triton.cdiv(vocab_size, BLOCK_DRAFTS)
    exp_sums = logits.new_empty((rows, blocks), dtype=torch.float32)
    best_scores = exp_sums.new_empty(rows, blocks, top_k)
    best_drafts = exp_sums.new_empty((rows, blocks, top_k), dtype=torch.int32)
    ranked = best_scores, best_drafts, exp_sums
    logprobs = exp_sums.new_empty(batch, nodes, top_k)
    drafts = exp_sums.new_empty((batch, nodes, top_k), dtype=torch.int64)
    # Without noise its tensors are never read, and stand-ins of their types save a variant of the kernel.
    noise_inputs = [logprobs, drafts, drafts, drafts] if noise is None else [tensor.contiguous() for tensor in noise]
    scalars = logits.stride(0), nodes, vocab_size, top_k, int(noise is not None)
    launch_triton(rank_block, (rows, blocks), logits, *noise_inputs, *ranked, *scalars, BLOCK=BLOCK_DRAFTS)
    block = max(32, triton.next_power_of_2(blocks))
    launch_triton(merge_ranks, (rows,), *ranked, logprobs, drafts, blocks, top_k, BLOCK=block, num_warps=1)
    return logprobs, drafts
