"""Flash attention over pages, split along the context and merged by log-sum-exp."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.attention_options import AttentionOptions
from spec_kernels.inference.attention.metadata import AttentionMetadata

MAX_SPLITS = 32
BLOCK_VECTORS = 32
LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a tile in which a row sees nothing gives no inf - inf.
NOTHING = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["speculative", "table_width"])
def isolate_broken_values(
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    contexts: tl.tensor,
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
    inside = vectors < speculative * KV_HEADS
    entries = tl.load(contexts + request) + vectors // KV_HEADS
    pages = tl.load(page_table + request * table_width + entries // PAGE_SIZE, inside, 0)
    slots = (pages * PAGE_SIZE + entries % PAGE_SIZE) * KV_HEADS + vectors % KV_HEADS
    dims = tl.arange(0, BLOCK_VALUE)[None, :]
    places = values + slots[:, None] * VALUE_WIDTH + dims
    v = tl.load(places, inside[:, None] & (dims < VALUE_WIDTH), 0.0).to(tl.float32)
    finite = tl.abs(v) < float("inf")
    broken = tl.min(finite.to(tl.int32), 1) == 0
    tl.store(keys + slots * KEY_WIDTH, tl.full([BLOCK_VECTORS], float("nan"), tl.float32), broken)
    tl.store(places, tl.zeros_like(v), broken[:, None] & (dims < VALUE_WIDTH))


@triton.jit(do_not_specialize=["new", "speculative", "table_width", "words", "splits"])
def attend_split(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    contexts: tl.tensor,
    positions: tl.tensor,
    bitmask: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    request_stride: int,
    head_stride: int,
    token_stride: int,
    new: int,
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
    request, kv_head = (tl.program_id(0) // KV_HEADS).to(tl.int64), tl.program_id(0) % KV_HEADS
    first_row, split = tl.program_id(1) * BLOCK_ROWS, tl.program_id(2)
    # A row is one head of one token. Rows past the end repeat the last token and are not stored.
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    tokens, heads = tl.minimum(rows // GROUP, new - 1), kv_head * GROUP + rows % GROUP
    key_dims, value_dims = tl.arange(0, BLOCK_KEY)[None, :], tl.arange(0, BLOCK_VALUE)[None, :]
    query_rows = request * request_stride + heads * head_stride + tokens * token_stride
    q = tl.load(queries + query_rows[:, None] + key_dims, key_dims < KEY_WIDTH, 0.0)

    context = tl.load(contexts + request).to(tl.int32)
    start, end = 0, context + speculative
    if CAUSAL:
        end = context + tl.max(tokens) + 1
    if WINDOW is not None:
        oldest = tl.load(positions + request * new + tokens).to(tl.int32) - WINDOW + 1
        start = tl.minimum(tl.maximum(tl.min(oldest), 0), context)
    share = tl.cdiv(tl.cdiv(end - start, splits), BLOCK_ENTRIES) * BLOCK_ENTRIES
    start += split * share
    end = tl.minimum(end, start + share)

    top = tl.full([BLOCK_ROWS], NOTHING, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    mixed = tl.zeros([BLOCK_ROWS, BLOCK_VALUE], tl.float32)
    for first_entry in range(start, end, BLOCK_ENTRIES):
        entries = first_entry + tl.arange(0, BLOCK_ENTRIES)
        inside = entries < end
        pages = tl.load(page_table + request * table_width + entries // PAGE_SIZE, inside, 0)
        slots = ((pages * PAGE_SIZE + entries % PAGE_SIZE) * KV_HEADS + kv_head)[:, None]
        k = tl.load(keys + slots * KEY_WIDTH + key_dims, inside[:, None] & (key_dims < KEY_WIDTH), 0.0)
        # "ieee" keeps fp32 inputs out of tf32; half-precision inputs use tensor cores all the same.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP is not None:
            scores = SOFTCAP * (2 * tl.sigmoid(2 / SOFTCAP * scores) - 1)  # tanh

        offsets = (entries - context)[None, :]
        if CAUSAL:
            seen = offsets <= tokens[:, None]
            if WINDOW is not None:
                seen &= entries[None, :] >= oldest[:, None]
        else:
            # A tile of 32 * n entries touches at most n + 1 words of a row's bitmask.
            seen = tl.broadcast_to(offsets < 0, [BLOCK_ROWS, BLOCK_ENTRIES])
            if WINDOW is not None:
                seen &= entries[None, :] >= oldest[:, None]
            if first_entry + BLOCK_ENTRIES > context:
                for step in tl.static_range(BLOCK_ENTRIES // 32 + 1):
                    word = tl.minimum(tl.maximum(first_entry - context, 0) // 32 + step, words - 1)
                    bits = tl.load(bitmask + (request * new + tokens) * words + word)[:, None]
                    seen |= (offsets >> 5 == word) & ((bits >> (offsets & 31)) & 1 == 1)
        scores = tl.where(seen & inside[None, :], scores * LOG2_E, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        v = tl.load(values + slots * VALUE_WIDTH + value_dims, inside[:, None] & (value_dims < VALUE_WIDTH), 0.0)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        top, total = new_top, total * decay + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)
    stored = rows < new * GROUP
    out_rows = ((request * new + tokens) * KV_HEADS * GROUP + heads) * splits + split
    tl.store(log_sums + out_rows, top + tl.log2(total), stored)
    tl.store(
        out + out_rows[:, None] * VALUE_WIDTH + value_dims,
        mixed / total[:, None],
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
    row = tl.program_id(0).to(tl.int64)
    split, dims = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_WIDTH)
    sums = tl.load(log_sums + row * splits + split, split < splits, float("-inf"))
    weights = tl.exp2(sums - tl.max(sums))
    inside = (split < splits)[:, None] & (dims < WIDTH)[None, :]
    part = tl.load(parts + (row * splits + split)[:, None] * WIDTH + dims[None, :], inside, 0.0)
    tl.store(out + row * WIDTH + dims, tl.sum(part * weights[:, None], 0) / tl.sum(weights), dims < WIDTH)


@cache
def _multiprocessors(device: torch.device) -> int:
    # Off a GPU, launch as an A100 would, so that tests take the same splits.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 108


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
    batch, heads, new, key_width = queries.shape
    request_stride, head_stride, token_stride, _ = queries.stride()
    # int64 strides would make the kernel spill registers. This bound is some 200,000 tokens a pass for a 70B model.
    farthest = max(request_stride, (heads - 1) * head_stride + (new - 1) * token_stride)
    assert farthest < 2**31, "one request's queries must fit int32 offsets; lower max_num_tokens"
    _, page_size, kv_heads, value_width = values.shape
    group, table_width = heads // kv_heads, metadata.page_table.shape[1]
    block_key, block_value = (max(16, triton.next_power_of_2(width)) for width in (key_width, value_width))
    # Wide heads and fp32 need smaller tiles to stay in registers and shared memory.
    tile = 64 if max(block_key, block_value) * keys.element_size() <= 256 else 32
    block_rows = min(tile, max(16, triton.next_power_of_2(new * group)))
    row_blocks = triton.cdiv(new * group, block_rows)
    # One request has too few rows to fill a GPU, so its context is shared out, two programs to an SM.
    splits = 2 * _multiprocessors(keys.device) // (batch * kv_heads * row_blocks)
    splits = max(1, min(splits, MAX_SPLITS, table_width * page_size // tile))

    out = queries.new_empty(batch, new, heads, value_width)
    log_sums = queries.new_empty((batch, new, heads, splits), dtype=torch.float32)
    parts = out if splits == 1 else log_sums.new_empty(*log_sums.shape, value_width)
    bitmask = None if metadata.ancestors is None else metadata.bitmask(options.window)
    page_table, contexts = metadata.page_table.contiguous(), metadata.context_lens.contiguous()
    if metadata.speculative > 1:  # a single new token has no other to hide from
        isolate_broken_values[batch, triton.cdiv(metadata.speculative * kv_heads, BLOCK_VECTORS)](
            keys,
            values,
            page_table,
            contexts,
            metadata.speculative,
            table_width,
            KV_HEADS=kv_heads,
            PAGE_SIZE=page_size,
            KEY_WIDTH=key_width,
            VALUE_WIDTH=value_width,
            BLOCK_VECTORS=BLOCK_VECTORS,
            BLOCK_VALUE=block_value,
        )
    attend_split[batch * kv_heads, row_blocks, splits](
        queries,
        keys,
        values,
        page_table,
        contexts,
        metadata.positions.contiguous(),
        bitmask,
        parts,
        log_sums,
        request_stride,
        head_stride,
        token_stride,
        new,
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
        merge_splits[(batch * new * heads,)](
            parts, log_sums, out, splits, WIDTH=value_width, BLOCK_SPLITS=MAX_SPLITS, BLOCK_WIDTH=block_value
        )
    return out
