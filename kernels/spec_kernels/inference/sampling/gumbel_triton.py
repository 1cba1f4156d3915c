"""Noise and choice in one sweep over the logits, so that the noise never reaches memory.

A program takes one block of the vocabulary, so that a single row still spreads over the GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.inference.sampling import gumbel as sampling

MIX_A, MIX_B = tl.constexpr(sampling.MIX_A), tl.constexpr(sampling.MIX_B)
GOLDEN, BELOW_ONE = tl.constexpr(sampling.GOLDEN), tl.constexpr(sampling.BELOW_ONE)
MIN_LOGPROB = tl.constexpr(sampling.MIN_LOGPROB)
# The lowest score of a token. Only what lies past the vocabulary, or has been taken, is at -inf.
LOWEST = tl.constexpr(-1e30)
BLOCK_TOKENS, BLOCK_GUESSES = 2048, 1024


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_A
    x = (x ^ (x >> 15)) * MIX_B
    return x ^ (x >> 16)


@triton.jit
def gumbel(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    key = mix(mix(mix(seed.to(tl.uint32) + GOLDEN) ^ (seed >> 32).to(tl.uint32)) + position.to(tl.uint32) * GOLDEN)
    bits = mix(key ^ (tokens.to(tl.uint32) * GOLDEN)) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, BELOW_ONE)
    # -log(1 - u), by its series where 1 - u would round away the draws that win.
    return -tl.log(tl.where(u < 2.0**-5, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u)))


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
        scores += temperature * gumbel(tl.load(seeds + row), tl.load(positions + row), tokens)
    # With NaN among the scores, the index could be that of a lane past the vocabulary.
    scores = tl.where(scores == scores, scores, float("-inf"))
    score, index = tl.max(scores, 0, return_indices=True)
    tl.store(best_scores + row * tl.num_programs(1) + block, score)
    tl.store(best_tokens + row * tl.num_programs(1) + block, block * BLOCK + index)


# The noise's tensors may be slices of any other.
@triton.jit(do_not_specialize=["nodes"], do_not_specialize_on_alignment=["temperatures", "seeds", "positions"])
def rank_block(
    logits: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    token_ids: tl.tensor,
    best_scores: tl.tensor,
    best_drafts: tl.tensor,
    masses: tl.tensor,
    row_stride: int,
    nodes: int,
    vocab_size: int,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A block's best scores in order, and its share of the softmax's sum, measured from the first of them."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    place, lanes = row * tl.num_programs(1) + block, tl.arange(0, BLOCK)
    drafts = block * BLOCK + lanes
    scores = tl.load(logits + row * row_stride + drafts, drafts < vocab_size, float("-inf")).to(tl.float32)
    if temperatures is not None:
        request, tokens = row // nodes, tl.load(token_ids + drafts, drafts < vocab_size, 0)
        temperature = tl.load(temperatures + request)
        noise = gumbel(tl.load(seeds + request), tl.load(positions + request), tokens)
        scores = (scores + temperature * noise) * (1 + tl.minimum(temperature, 1.0))
    left = tl.where(scores > LOWEST, scores, tl.where(drafts < vocab_size, LOWEST, float("-inf")))
    tl.store(masses + place, tl.sum(tl.exp(scores - tl.max(left))))  # NaN if the row is broken
    for rank in range(TOP_K):
        score, lane = tl.max(left, 0, return_indices=True)
        tl.store(best_scores + place * TOP_K + rank, score)
        tl.store(best_drafts + place * TOP_K + rank, block * BLOCK + lane)
        left = tl.where(lanes == lane, float("-inf"), left)


@triton.jit
def merge_ranks(
    best_scores: tl.tensor,
    best_drafts: tl.tensor,
    masses: tl.tensor,
    chances: tl.tensor,
    drafts: tl.tensor,
    block_count: int,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each rank goes to the block whose next score is the highest."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    places, inside = row * block_count + blocks, blocks < block_count
    cursors = places * TOP_K
    tops = tl.load(best_scores + cursors, inside, float("-inf"))
    top = tl.max(tops)
    total = tl.sum(tl.load(masses + places, inside, 0.0) * tl.exp(tops - top))
    for rank in range(TOP_K):
        score, winner = tl.max(tl.load(best_scores + cursors, inside, float("-inf")), 0, return_indices=True)
        chance, won = score - top - tl.log(total), blocks == winner
        tl.store(chances + row * TOP_K + rank, tl.where((total > 0) & (chance > MIN_LOGPROB), chance, MIN_LOGPROB))
        tl.store(drafts + row * TOP_K + rank, tl.sum(tl.load(best_drafts + cursors, won, 0)))
        cursors += won.to(tl.int64)


def gumbel_argmax(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    assert logits.stride(1) == 1
    rows, vocab_size = logits.shape
    grid = (rows, triton.cdiv(vocab_size, BLOCK_TOKENS))
    scores, tokens = logits.new_empty(grid, dtype=torch.float32), seeds.new_empty(grid)
    per_row = (temperatures.contiguous(), seeds.contiguous(), positions.contiguous())
    best_of_block[grid](logits, *per_row, scores, tokens, logits.stride(0), vocab_size, BLOCK=BLOCK_TOKENS)
    return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]


def top_drafts(logits: Tensor, top_k: int, noise: sampling.Noise | None) -> tuple[Tensor, Tensor]:
    (batch, nodes, vocab_size), logits = logits.shape, logits.flatten(0, 1)
    assert logits.stride(1) == 1 and 0 < top_k <= vocab_size
    rows, blocks = batch * nodes, triton.cdiv(vocab_size, BLOCK_GUESSES)
    masses = logits.new_empty((rows, blocks), dtype=torch.float32)
    ranked = masses.new_empty(rows, blocks, top_k), masses.new_empty((rows, blocks, top_k), dtype=torch.int32), masses
    chances, drafts = masses.new_empty(batch, nodes, top_k), masses.new_empty((batch, nodes, top_k), dtype=torch.int64)
    noisy = [None] * 4 if noise is None else [x.contiguous() for x in noise]
    sizes = logits.stride(0), nodes, vocab_size
    rank_block[rows, blocks](logits, *noisy, *ranked, *sizes, TOP_K=top_k, BLOCK=BLOCK_GUESSES)
    block = max(32, triton.next_power_of_2(blocks))
    merge_ranks[(rows,)](*ranked, chances, drafts, blocks, TOP_K=top_k, BLOCK=block, num_warps=1)
    return chances, drafts
