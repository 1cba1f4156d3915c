"""Computes flash attention over the paged KV cache, split along the context and merged by log-sum-exp."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.attention_options import AttentionOptions
from spec_kernels.dispatch import launch_triton
from spec_kernels.inference.attention.metadata import AttentionMetadata

MAX_SPLITS = 32
MIN_DOT_SIZE = 16  # `tl.dot` takes no smaller dimension.
BLOCK_VECTORS = 32
A100_MULTIPROCESSORS = 108
LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts finite, so that a tile in which a row attends to nothing gives no inf - inf.
INITIAL_MAX = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["speculative", "table_width"])
def isolate_nonfinite_values(
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    context_lens: tl.tensor,
    speculative: int,
    table_width: int,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Replaces each speculative value that is not finite by zeros, and puts NaN into its key instead.

    A hidden entry has a weight of 0, and 0 * NaN is NaN, whereas the mask does remove a key's NaN. The tokens that
    see the entry still get NaN. This is a kernel of its own because `attend_split` has no registers to spare.
    """
    request = tl.program_id(0).to(tl.int64)
    vectors = tl.program_id(1) * BLOCK_VECTORS + tl.arange(0, BLOCK_VECTORS)
    in_bounds = vectors < speculative * KV_HEADS
    entries = tl.load(context_lens + request) + vectors // KV_HEADS
    pages = tl.load(page_table + request * table_width + entries // PAGE_SIZE, in_bounds, 0)
    slots = (pages * PAGE_SIZE + entries % PAGE_SIZE) * KV_HEADS + vectors % KV_HEADS
    dims = tl.arange(0, BLOCK_VALUE)[None, :]
    pointers = values + slots[:, None] * VALUE_WIDTH + dims
    v = tl.load(pointers, in_bounds[:, None] & (dims < VALUE_WIDTH), 0.0).to(tl.float32)
    finite = tl.abs(v) < float("inf")
    nonfinite = tl.min(finite.to(tl.int32), 1) == 0
    tl.store(keys + slots * KEY_WIDTH, tl.full([BLOCK_VECTORS], float("nan"), tl.float32), nonfinite)
    tl.store(pointers, tl.zeros_like(v), nonfinite[:, None] & (dims < VALUE_WIDTH))


@triton.jit(do_not_specialize=["num_new", "speculative", "table_width", "words", "splits"])
def attend_split(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    context_lens: tl.tensor,
    positions: tl.tensor,
    bitmask: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    request_stride: int,
    head_stride: int,
    token_stride: int,
    num_new: int,
    speculative: int,
    table_width: int,
    words: int,
    splits: int,
    scale: float,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    CAUSAL: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Attends a tile of rows of one request and KV head to one split of its entries, by online softmax in base 2."""
    request = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head = tl.program_id(0) % KV_HEADS
    first_row = tl.program_id(1) * BLOCK_ROWS
    split = tl.program_id(2)
    # A row is one head of one token. Rows past the end repeat the last token and are not stored.
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    tokens = tl.minimum(rows // GROUP, num_new - 1)
    heads = kv_head * GROUP + rows % GROUP
    key_dims = tl.arange(0, BLOCK_KEY)[None, :]
    value_dims = tl.arange(0, BLOCK_VALUE)[None, :]
    query_rows = request * request_stride + heads * head_stride + tokens * token_stride
    q = tl.load(queries + query_rows[:, None] + key_dims, key_dims < KEY_WIDTH, 0.0)

    context_len = tl.load(context_lens + request).to(tl.int32)
    start = 0
    end = context_len + speculative
    if CAUSAL:
        end = context_len + tl.max(tokens) + 1
    if WINDOW is not None:
        oldest = tl.load(positions + request * num_new + tokens).to(tl.int32) - WINDOW + 1
        start = tl.minimum(tl.maximum(tl.min(oldest), 0), context_len)
    split_len = tl.cdiv(tl.cdiv(end - start, splits), BLOCK_ENTRIES) * BLOCK_ENTRIES
    start += split * split_len
    end = tl.minimum(end, start + split_len)

    row_max = tl.full([BLOCK_ROWS], INITIAL_MAX, tl.float32)
    row_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    accumulator = tl.zeros([BLOCK_ROWS, BLOCK_VALUE], tl.float32)
    for first_entry in range(start, end, BLOCK_ENTRIES):
        entries = first_entry + tl.arange(0, BLOCK_ENTRIES)
        in_bounds = entries < end
        pages = tl.load(page_table + request * table_width + entries // PAGE_SIZE, in_bounds, 0)
        slots = ((pages * PAGE_SIZE + entries % PAGE_SIZE) * KV_HEADS + kv_head)[:, None]
        k = tl.load(keys + slots * KEY_WIDTH + key_dims, in_bounds[:, None] & (key_dims < KEY_WIDTH), 0.0)
        # "ieee" keeps fp32 inputs out of tf32; half-precision inputs use tensor cores all the same.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP is not None:
            scores = SOFTCAP * (2 * tl.sigmoid(2 / SOFTCAP * scores) - 1)  # tanh

        offsets = (entries - context_len)[None, :]
        if CAUSAL:
            visible = offsets <= tokens[:, None]
            if WINDOW is not None:
                visible &= entries[None, :] >= oldest[:, None]
        else:
            # A tile of 32 * n entries touches at most n + 1 words of a row's bitmask.
            visible = tl.broadcast_to(offsets < 0, [BLOCK_ROWS, BLOCK_ENTRIES])
            if WINDOW is not None:
                visible &= entries[None, :] >= oldest[:, None]
            if first_entry + BLOCK_ENTRIES > context_len:
                for step in tl.static_range(BLOCK_ENTRIES // 32 + 1):
                    word = tl.minimum(tl.maximum(first_entry - context_len, 0) // 32 + step, words - 1)
                    bits = tl.load(bitmask + (request * num_new + tokens) * words + word)[:, None]
                    visible |= (offsets >> 5 == word) & ((bits >> (offsets & 31)) & 1 == 1)
        scores = tl.where(visible & in_bounds[None, :], scores * LOG2_E, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        decay = tl.exp2(row_max - new_max)
        v = tl.load(values + slots * VALUE_WIDTH + value_dims, in_bounds[:, None] & (value_dims < VALUE_WIDTH), 0.0)
        accumulator = tl.dot(weights.to(v.dtype), v, accumulator * decay[:, None], input_precision="ieee")
        row_max = new_max
        row_sum = row_sum * decay + tl.sum(weights, 1)

    row_sum = tl.maximum(row_sum, 1e-30)
    stored = rows < num_new * GROUP
    out_rows = ((request * num_new + tokens) * KV_HEADS * GROUP + heads) * splits + split
    tl.store(log_sums + out_rows, row_max + tl.log2(row_sum), stored)
    tl.store(
        out + out_rows[:, None] * VALUE_WIDTH + value_dims,
        accumulator / row_sum[:, None],
        stored[:, None] & (value_dims < VALUE_WIDTH),
    )


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: int,
    WIDTH: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Averages the splits' outputs for one token and head, each weighted by its softmax denominator."""
    row = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, BLOCK_SPLITS)
    dims = tl.arange(0, BLOCK_WIDTH)
    sums = tl.load(log_sums + row * splits + split, split < splits, float("-inf"))
    weights = tl.exp2(sums - tl.max(sums))
    in_bounds = (split < splits)[:, None] & (dims < WIDTH)[None, :]
    part = tl.load(parts + (row * splits + split)[:, None] * WIDTH + dims[None, :], in_bounds, 0.0)
    tl.store(out + row * WIDTH + dims, tl.sum(part * weights[:, None], 0) / tl.sum(weights), dims < WIDTH)


@cache
def _num_multiprocessors(device: torch.device) -> int:
    # Off a GPU, launch as an A100 would, so that tests take the same splits.
    return (
        torch.cuda.get_device_properties(device).multi_processor_count
        if device.type == "cuda"
        else A100_MULTIPROCESSORS
    )


def tree_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    metadata: AttentionMetadata,
    options: AttentionOptions,
) -> Tensor:
    assert keys.is_contiguous() and values.is_contiguous()
    if queries.stride(3) != 1:
        queries = queries.contiguous()
    batch, heads, num_new, key_width = queries.shape
    request_stride, head_stride, token_stride, _ = queries.stride()
    # int64 strides would make the kernel spill registers. This bound is some 200,000 tokens a pass for a 70B model.
    max_offset = max(request_stride, (heads - 1) * head_stride + (num_new - 1) * token_stride)
    assert max_offset < 2**31, "one request's queries must fit int32 offsets; lower max_num_tokens"
    _, page_size, kv_heads, value_width = values.shape
    group = heads // kv_heads
    table_width = metadata.page_table.shape[1]
    block_key = max(MIN_DOT_SIZE, triton.next_power_of_2(key_width))
    block_value = max(MIN_DOT_SIZE, triton.next_power_of_2(value_width))
    # Wide heads and fp32 need smaller tiles to stay in registers and shared memory.
    tile = 64 if max(block_key, block_value) * keys.element_size() <= 256 else 32
    block_rows = min(tile, max(MIN_DOT_SIZE, triton.next_power_of_2(num_new * group)))
    row_blocks = triton.cdiv(num_new * group, block_rows)
    # One request has too few rows to fill a GPU, so its context is split, to give each SM two programs.
    splits = 2 * _num_multiprocessors(keys.device) // (batch * kv_heads * row_blocks)
    splits = max(1, min(splits, MAX_SPLITS, table_width * page_size // tile))

    out = queries.new_empty(batch, num_new, heads, value_width)
    log_sums = queries.new_empty((batch, num_new, heads, splits), dtype=torch.float32)
    parts = out if splits == 1 else log_sums.new_empty(*log_sums.shape, value_width)
    bitmask = None if metadata.ancestors is None else metadata.bitmask(options.window)
    page_table = metadata.page_table.contiguous()
    context_lens = metadata.context_lens.contiguous()
    if metadata.speculative > 1:  # a single new token has no other to hide from
        launch_triton(
            isolate_nonfinite_values,
            (batch, triton.cdiv(metadata.speculative * kv_heads, BLOCK_VECTORS)),
            keys,
            values,
            page_table,
            context_lens,
            metadata.speculative,
            table_width,
            KV_HEADS=kv_heads,
            PAGE_SIZE=page_size,
            KEY_WIDTH=key_width,
            VALUE_WIDTH=value_width,
            BLOCK_VECTORS=BLOCK_VECTORS,
            BLOCK_VALUE=block_value,
        )
    launch_triton(
        attend_split,
        (batch * kv_heads, row_blocks, splits),
        queries,
        keys,
        values,
        page_table,
        context_lens,
        metadata.positions.contiguous(),
        bitmask,
        parts,
        log_sums,
        request_stride,
        head_stride,
        token_stride,
        num_new,
        metadata.speculative,
        table_width,
        triton.cdiv(metadata.speculative, 32),
        splits,
        float(options.scale),
        WINDOW=options.window,
        SOFTCAP=options.softcap,
        CAUSAL=bitmask is None,
        KV_HEADS=kv_heads,
        GROUP=group,
        PAGE_SIZE=page_size,
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        BLOCK_ROWS=block_rows,
        BLOCK_ENTRIES=tile,
        BLOCK_KEY=block_key,
        BLOCK_VALUE=block_value,
        num_warps=4,
        num_stages=2,
    )
    if splits > 1:
        launch_triton(
            merge_splits,
            (batch * num_new * heads,),
            parts,
            log_sums,
            out,
            splits,
            WIDTH=value_width,
            BLOCK_SPLITS=MAX_SPLITS,
            BLOCK_WIDTH=block_value,
        )
    return out
