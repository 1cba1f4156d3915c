"""Computes flash attention over the paged KV cache, split along each request's context and merged by log-sum-exp.

Only the device knows how many rows and entries each request has. So `plan_splits` cuts a pass into items of similar
cost, each a tile of one request's rows with one split of its entries, and a program looks its item up in that plan.
The grid and the scratch memory depend only on shapes.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.attention_options import AttentionOptions
from spec_kernels.dispatch import launch_triton
from spec_kernels.inference.attention import cache_dtype_triton
from spec_kernels.inference.attention.cache_dtype import FP8
from spec_kernels.inference.attention.cache_dtype_triton import from_cache, to_cache
from spec_kernels.inference.attention.metadata import AttentionMetadata
from spec_kernels.inference.jit_triton import step_kernel

MAX_SPLITS = tl.constexpr(32)
MIN_SPLIT_LEN = tl.constexpr(128)
# A mask takes registers, so the tiles that need one are only as wide as a word of the bitmask.
BLOCK_MASKED = tl.constexpr(32)
BLOCK_REQUESTS = tl.constexpr(128)
# A plan holds these numbers for each request: the end of its items, its splits, and its first item in scratch memory.
ITEMS_END, SPLITS, FIRST_PART, PLAN_WIDTH = map(tl.constexpr, range(4))
MIN_DOT_SIZE = 16  # `tl.dot` takes no smaller dimension.
BLOCK_VECTORS = 32
A100_MULTIPROCESSORS = 108
# A multiprocessor has the registers and the shared memory for this many programs, by the rows of their tiles.
PROGRAMS_PER_MULTIPROCESSOR = {16: 4, 32: 2, 64: 2}
LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts finite, so that a tile in which a row attends to nothing gives no inf - inf.
INITIAL_MAX = tl.constexpr(-1e30)


@step_kernel(aligned=["keys", "values"])
def isolate_nonfinite_values(
    keys: tl.tensor,
    values: tl.tensor,
    row_slots: tl.tensor,
    rows: int,
    KV_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Replaces each new value that is not finite by zeros, and puts NaN into its key instead.

    A hidden entry has a weight of 0, and 0 * NaN is NaN, whereas the mask does remove a key's NaN. The tokens that
    see the entry still get NaN. This is a kernel of its own because `attend_split` has no registers to spare.
    """
    vectors = tl.program_id(0) * BLOCK_VECTORS + tl.arange(0, BLOCK_VECTORS)
    in_bounds = vectors < rows * KV_HEADS
    slots = tl.load(row_slots + vectors // KV_HEADS, in_bounds, 0) * KV_HEADS + vectors % KV_HEADS
    dims = tl.arange(0, BLOCK_VALUE)[None, :]
    pointers = values + slots[:, None] * VALUE_WIDTH + dims
    v = from_cache(tl.load(pointers, in_bounds[:, None] & (dims < VALUE_WIDTH), 0.0), tl.float32, False)
    finite = tl.abs(v) < float("inf")
    nonfinite = tl.min(finite.to(tl.int32), 1) == 0
    nans = to_cache(tl.full([BLOCK_VECTORS], float("nan"), tl.float32), keys.dtype.element_ty)
    tl.store(keys + slots * KEY_WIDTH, nans, nonfinite)
    tl.store(pointers, tl.zeros_like(v), nonfinite[:, None] & (dims < VALUE_WIDTH))


@triton.jit
def measure_requests(
    context_lens: tl.tensor,
    query_starts: tl.tensor,
    requests: tl.tensor,
    batch: int,
    earlier_nodes: int,
    window: int,
    group: int,
    block_rows: int,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns how many tiles of rows each request has, and how many entries a tile reads at most."""
    in_bounds = requests < batch
    num_new = tl.load(query_starts + requests + 1, in_bounds, 0) - tl.load(query_starts + requests, in_bounds, 0)
    lengths = tl.minimum(tl.load(context_lens + requests, in_bounds, 0), window) + earlier_nodes + num_new
    return tl.cdiv(num_new * group, block_rows), lengths


@step_kernel()
def plan_splits(
    context_lens: tl.tensor,
    query_starts: tl.tensor,
    plan: tl.tensor,
    batch: int,
    earlier_nodes: int,
    window: int,
    group: int,
    block_rows: int,
    wanted_items: int,
) -> None:
    """Splits each request that is longer than an even share of the whole pass's work.

    Splitting adds fewer than `wanted_items` items, and the requests that are split have fewer than twice as many.
    """
    work = tl.zeros([], tl.int64)
    for first in range(0, batch, BLOCK_REQUESTS):
        requests = first + tl.arange(0, BLOCK_REQUESTS)
        tiles, lengths = measure_requests(
            context_lens, query_starts, requests, batch, earlier_nodes, window, group, block_rows
        )
        work += tl.sum(tiles * lengths)
    split_len = tl.maximum(tl.cdiv(work, wanted_items), MIN_SPLIT_LEN)

    items_before = tl.zeros([], tl.int64)
    parts_before = tl.zeros([], tl.int64)
    for first in range(0, batch, BLOCK_REQUESTS):
        requests = first + tl.arange(0, BLOCK_REQUESTS)
        tiles, lengths = measure_requests(
            context_lens, query_starts, requests, batch, earlier_nodes, window, group, block_rows
        )
        splits = tl.minimum(tl.cdiv(lengths, split_len), MAX_SPLITS)
        items = tiles * splits
        parts = tl.where(splits > 1, items, 0)
        tl.store(plan + requests * PLAN_WIDTH + ITEMS_END, items_before + tl.cumsum(items, 0), requests < batch)
        tl.store(plan + requests * PLAN_WIDTH + SPLITS, splits, requests < batch)
        tl.store(
            plan + requests * PLAN_WIDTH + FIRST_PART, parts_before + tl.cumsum(parts, 0) - parts, requests < batch
        )
        items_before += tl.sum(items)
        parts_before += tl.sum(parts)


@triton.jit
def score_tile(q: tl.tensor, k: tl.tensor, scale: float, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Returns the scores in powers of two."""
    # "ieee" keeps fp32 inputs out of tf32; half-precision inputs use tensor cores all the same.
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if SOFTCAP is None:
        return scores * (scale * LOG2_E)
    else:
        return SOFTCAP * LOG2_E * (2 * tl.sigmoid(2 * scale / SOFTCAP * scores) - 1)  # tanh


@triton.jit
def accumulate(
    scores: tl.tensor, v: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, accumulator: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes one step of the online softmax."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights = tl.exp2(scores - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    accumulator = tl.dot(weights.to(v.dtype), v, accumulator * decay[:, None], input_precision="ieee")
    return new_max, row_sum * decay + tl.sum(weights, 1), accumulator


@step_kernel(aligned=["queries", "keys", "values", "out", "parts"])
def attend_split(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    context_lens: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    bitmask: tl.tensor,
    plan: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    batch: int,
    table_width: int,
    max_tree_size: int,
    earlier_nodes: int,
    scale: float,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    CONVERTS_FP8: tl.constexpr,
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
    item = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    request = tl.zeros([], tl.int32)
    for first in range(0, batch, BLOCK_REQUESTS):
        requests = first + tl.arange(0, BLOCK_REQUESTS)
        items_ends = tl.load(plan + requests * PLAN_WIDTH + ITEMS_END, requests < batch, item + 1)
        request += tl.sum((items_ends <= item).to(tl.int32))
    if request == batch:
        return
    # A request's items are counted from its last, so that a chunk's tiles with the most entries start first.
    item = tl.load(plan + request * PLAN_WIDTH + ITEMS_END) - 1 - item
    splits = tl.load(plan + request * PLAN_WIDTH + SPLITS)
    first_token = tl.load(query_starts + request)
    num_new = (tl.load(query_starts + request + 1) - first_token).to(tl.int32)
    context_len = tl.load(context_lens + request).to(tl.int32)
    page_table += request.to(tl.int64) * table_width

    # A row is one head of one token. Rows past the end repeat the last token and are not stored.
    rows = item // splits * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    tokens = tl.minimum(rows // GROUP, num_new - 1)
    first_vector = (first_token * KV_HEADS + kv_head) * GROUP
    vectors = (tokens * KV_HEADS * GROUP + rows % GROUP)[:, None]
    key_dims = tl.arange(0, BLOCK_KEY)[None, :]
    value_dims = tl.arange(0, BLOCK_VALUE)[None, :]
    q = tl.load(queries + (first_vector + vectors) * KEY_WIDTH + key_dims, key_dims < KEY_WIDTH, 0.0)

    # Every row sees the entries up to `newest`. Those of a tree also see their ancestors.
    is_tree = earlier_nodes + num_new <= max_tree_size
    newest = context_len + tl.where(is_tree, -1, earlier_nodes + tokens)
    start = 0
    end = tl.where(is_tree, context_len + earlier_nodes + num_new, tl.max(newest) + 1)
    if WINDOW is not None:
        oldest = tl.load(positions + first_token + tokens).to(tl.int32) - WINDOW + 1
        start = tl.minimum(tl.maximum(tl.min(oldest), 0), tl.min(newest) + 1)
    split_len = tl.cdiv(tl.cdiv(end - start, splits), BLOCK_ENTRIES) * BLOCK_ENTRIES
    start += item % splits * split_len
    end = tl.minimum(end, start + split_len)
    # The whole tiles of entries that every row sees need no mask.
    plain_start = start
    if WINDOW is not None:
        plain_start += tl.cdiv(tl.maximum(tl.max(oldest) - start, 0), BLOCK_ENTRIES) * BLOCK_ENTRIES
    plain_len = tl.maximum(tl.minimum(end, tl.min(newest) + 1) - plain_start, 0) // BLOCK_ENTRIES * BLOCK_ENTRIES

    row_max = tl.full([BLOCK_ROWS], INITIAL_MAX, tl.float32)
    row_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    accumulator = tl.zeros([BLOCK_ROWS, BLOCK_VALUE], tl.float32)
    for first_entry in range(plain_start, plain_start + plain_len, BLOCK_ENTRIES):
        entries = first_entry + tl.arange(0, BLOCK_ENTRIES)
        pages = tl.load(page_table + entries // PAGE_SIZE)
        slots = ((pages * PAGE_SIZE + entries % PAGE_SIZE) * KV_HEADS + kv_head)[:, None]
        k = tl.load(keys + slots * KEY_WIDTH + key_dims, key_dims < KEY_WIDTH, 0.0)
        scores = score_tile(q, from_cache(k, q.dtype, CONVERTS_FP8), scale, SOFTCAP)
        v = tl.load(values + slots * VALUE_WIDTH + value_dims, value_dims < VALUE_WIDTH, 0.0)
        v = from_cache(v, q.dtype, CONVERTS_FP8)
        row_max, row_sum, accumulator = accumulate(scores, v, row_max, row_sum, accumulator)

    words = tl.cdiv(max_tree_size, 32)
    for index in tl.range(start, end - plain_len, BLOCK_MASKED, num_stages=1):
        first_entry = tl.where(index < plain_start, index, index + plain_len)
        entries = first_entry + tl.arange(0, BLOCK_MASKED)
        in_bounds = entries < end
        pages = tl.load(page_table + entries // PAGE_SIZE, in_bounds, 0)
        slots = ((pages * PAGE_SIZE + entries % PAGE_SIZE) * KV_HEADS + kv_head)[:, None]
        k = tl.load(keys + slots * KEY_WIDTH + key_dims, in_bounds[:, None] & (key_dims < KEY_WIDTH), 0.0)
        scores = score_tile(q, from_cache(k, q.dtype, CONVERTS_FP8), scale, SOFTCAP)
        visible = entries[None, :] <= newest[:, None]
        if WINDOW is not None:
            visible &= entries[None, :] >= oldest[:, None]
        if is_tree:
            offsets = (entries - context_len)[None, :]
            # A tile touches at most two words of a row's bitmask.
            for step in tl.static_range(2):
                word = tl.minimum(tl.maximum(first_entry - context_len, 0) // 32 + step, words - 1)
                bits = tl.load(bitmask + first_token * words + tokens * words + word)[:, None]
                visible |= (offsets >> 5 == word) & ((bits >> (offsets & 31)) & 1 == 1)
        scores = tl.where(visible & in_bounds[None, :], scores, float("-inf"))
        v = tl.load(values + slots * VALUE_WIDTH + value_dims, in_bounds[:, None] & (value_dims < VALUE_WIDTH), 0.0)
        v = from_cache(v, q.dtype, CONVERTS_FP8)
        row_max, row_sum, accumulator = accumulate(scores, v, row_max, row_sum, accumulator)

    if sinks is not None:  # It is counted once, as an entry of the first split.
        sink = tl.load(sinks + kv_head * GROUP + rows % GROUP).to(tl.float32) * LOG2_E
        sink = tl.where(item % splits == 0, sink, float("-inf"))
        new_max = tl.maximum(row_max, sink)
        decay = tl.exp2(row_max - new_max)
        accumulator *= decay[:, None]
        row_sum = row_sum * decay + tl.exp2(sink - new_max)
        row_max = new_max
    row_sum = tl.maximum(row_sum, 1e-30)
    accumulator /= row_sum[:, None]
    is_real = rows < num_new * GROUP
    stored = is_real[:, None] & (value_dims < VALUE_WIDTH)
    if splits == 1:
        tl.store(out + (first_vector + vectors) * VALUE_WIDTH + value_dims, accumulator, stored)
    else:
        part = tl.load(plan + request * PLAN_WIDTH + FIRST_PART) + item
        part_rows = (part * KV_HEADS + kv_head) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        tl.store(log_sums + part_rows, row_max + tl.log2(row_sum), is_real)
        tl.store(parts + part_rows[:, None] * VALUE_WIDTH + value_dims, accumulator, stored)


@step_kernel(aligned=["parts", "out"])
def merge_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    owners: tl.tensor,
    query_starts: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    block_rows: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Averages the splits' outputs for one token and KV head, each weighted by its softmax denominator."""
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    request = tl.load(owners + token)
    splits = tl.load(plan + request * PLAN_WIDTH + SPLITS)
    dims = tl.arange(0, BLOCK_WIDTH)
    out += (token * KV_HEADS + kv_head) * GROUP * WIDTH
    if token >= tl.load(query_starts + request + 1):  # padding
        for head in range(GROUP):
            tl.store(out + head * WIDTH + dims, tl.zeros([BLOCK_WIDTH], tl.float32), dims < WIDTH)
    elif splits > 1:
        split = tl.arange(0, MAX_SPLITS)
        first_row = (token - tl.load(query_starts + request)) * GROUP
        first_part = tl.load(plan + request * PLAN_WIDTH + FIRST_PART)
        in_bounds = (split < splits)[:, None] & (dims < WIDTH)[None, :]
        for head in range(GROUP):
            row = first_row + head
            part = first_part + row // block_rows * splits + split
            part_rows = (part * KV_HEADS + kv_head) * block_rows + row % block_rows
            sums = tl.load(log_sums + part_rows, split < splits, float("-inf"))
            weights = tl.exp2(sums - tl.max(sums))
            mixed = tl.load(parts + part_rows[:, None] * WIDTH + dims[None, :], in_bounds, 0.0)
            tl.store(out + head * WIDTH + dims, tl.sum(mixed * weights[:, None], 0) / tl.sum(weights), dims < WIDTH)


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
    rows, heads, key_width = queries.shape
    _, page_size, kv_heads, value_width = values.shape
    batch, table_width = metadata.page_table.shape
    group = heads // kv_heads
    block_key = max(MIN_DOT_SIZE, triton.next_power_of_2(key_width))
    block_value = max(MIN_DOT_SIZE, triton.next_power_of_2(value_width))
    # Wide heads and fp32 need smaller tiles to stay in registers and shared memory.
    tile = 64 if max(block_key, block_value) * queries.element_size() <= 256 else 32
    # There are two variants. A pass of one row reaches the first, however loose its `max_query_len` is.
    max_query_len = min(metadata.max_query_len, rows)
    block_rows = MIN_DOT_SIZE if max_query_len * group <= MIN_DOT_SIZE else tile
    converts_fp8 = keys.dtype == FP8 and cache_dtype_triton.converts_fp8(keys.device)
    # Widening FP8 by its bits takes registers too.
    block_entries = 32 if keys.dtype == FP8 and not converts_fp8 and block_rows > MIN_DOT_SIZE else tile

    max_tiles = min(rows * group // block_rows + batch, batch * triton.cdiv(max_query_len * group, block_rows))
    wanted_items = triton.cdiv(PROGRAMS_PER_MULTIPROCESSOR[block_rows] * _num_multiprocessors(keys.device), kv_heads)
    max_splits = min(MAX_SPLITS.value, triton.cdiv(table_width * page_size, MIN_SPLIT_LEN.value))
    max_items = min(max_tiles + wanted_items, max_tiles * max_splits)
    max_parts = min(2 * wanted_items, max_items)
    context_lens = metadata.context_lens.contiguous()
    query_starts = metadata.query_starts.contiguous()

    def make_plan() -> Tensor:
        plan = context_lens.new_empty((batch, PLAN_WIDTH.value), dtype=torch.int32)
        window = options.window or table_width * page_size
        sizes = batch, metadata.num_earlier_nodes, window, group, block_rows, wanted_items
        launch_triton(plan_splits, (1,), context_lens, query_starts, plan, *sizes)
        return plan

    plan = metadata.cached(("plan", options.window, group, block_rows, wanted_items), make_plan)
    # Without a tree the bitmask is never read, and a stand-in of its type saves a variant of the kernel.
    bitmask = plan if metadata.ancestors is None else metadata.bitmask(options.window)
    out = queries.new_empty(rows, heads, value_width)
    log_sums = queries.new_empty((max_parts, kv_heads, block_rows), dtype=torch.float32)
    parts = log_sums.new_empty(*log_sums.shape, value_width)
    if metadata.num_earlier_nodes + max_query_len > 1:  # a single new token has no other to hide from
        launch_triton(
            isolate_nonfinite_values,
            (triton.cdiv(rows * kv_heads, BLOCK_VECTORS),),
            *(keys, values, metadata.slots, rows),
            KV_HEADS=kv_heads,
            KEY_WIDTH=key_width,
            VALUE_WIDTH=value_width,
            BLOCK_VECTORS=BLOCK_VECTORS,
            BLOCK_VALUE=block_value,
        )
    launch_triton(
        attend_split,
        (max_items * kv_heads,),
        *(queries.contiguous(), keys, values),
        *(metadata.page_table.contiguous(), context_lens, query_starts, metadata.positions.contiguous(), bitmask, plan),
        None if options.sinks is None else options.sinks.contiguous(),
        *(out, parts, log_sums),
        *(batch, table_width, metadata.max_tree_size, metadata.num_earlier_nodes, float(options.scale)),
        WINDOW=options.window,
        SOFTCAP=options.softcap,
        CONVERTS_FP8=converts_fp8,
        KV_HEADS=kv_heads,
        GROUP=group,
        PAGE_SIZE=page_size,
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        BLOCK_ROWS=block_rows,
        BLOCK_ENTRIES=block_entries,
        BLOCK_KEY=block_key,
        BLOCK_VALUE=block_value,
        num_warps=4 if block_value <= 256 else 8,
        num_stages=2,
    )
    launch_triton(
        merge_splits,
        (rows, kv_heads),
        *(parts, log_sums, metadata.owners, query_starts, plan, out, block_rows),
        KV_HEADS=kv_heads,
        GROUP=group,
        WIDTH=value_width,
        BLOCK_WIDTH=block_value,
    )
    return out
