"""Computes the gradients of variable-length attention.

One kernel goes by rows and another by keys, and each recomputes the weights. That takes two more products than a single
kernel would, but every gradient has one writer: there are no atomics, and a step gives the same bits every time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.dispatch import launch_triton
from spec_kernels.training.varlen_attention_tiles_triton import (
    JIT_OPTIONS,
    LOG2_E,
    dot,
    load_run,
    load_tile,
    shape_constants,
    span_bias,
    store_tile,
    strides,
    tile_config,
    tokens_and_heads,
)


@triton.jit
def add_query_grad(
    q_grad: tl.tensor,
    row_values: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    key_stride: int,
    value_stride: int,
    first: tl.tensor,
    last: tl.tensor,
    scale: float,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tensor:
    """Adds one sequence of keys' contribution to the queries' gradient, not yet scaled."""
    q, out_grad, log_sum, mean = row_values
    end = tl.max(last) + 1
    common_start = tl.max(first)
    common_end = tl.min(last) + 1
    for start in range(tl.min(first), end, BLOCK_KEYS):
        bias = tl.zeros([q.shape[0], BLOCK_KEYS], tl.float32)
        if (start < common_start) | (start + BLOCK_KEYS > common_end):
            bias = span_bias(start + tl.arange(0, BLOCK_KEYS)[None, :], first[:, None], last[:, None])
        k = load_run(keys, key_stride, start, end, BLOCK_KEYS, KEY_WIDTH)
        weights = tl.exp2(dot(q, tl.trans(k), bias) * (scale * LOG2_E) - log_sum[:, None])
        v = load_run(values, value_stride, start, end, BLOCK_KEYS, VALUE_WIDTH)
        q_grad = dot(weights * (dot(out_grad, tl.trans(v)) - mean[:, None]), k, q_grad)
    return q_grad


@triton.jit(**JIT_OPTIONS)
def grad_by_rows(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    own_keys: tl.tensor,
    own_values: tl.tensor,
    starts: tl.tensor,
    anchors: tl.tensor,
    out: tl.tensor,
    out_grads: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    query_grads: tl.tensor,
    query_head_stride: int,
    query_stride: int,
    key_head_stride: int,
    key_stride: int,
    value_head_stride: int,
    value_stride: int,
    own_key_head_stride: int,
    own_key_stride: int,
    own_value_head_stride: int,
    own_value_stride: int,
    row_count: int,
    own_count: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    CHAIN_ROWS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Computes the gradient of one tile of queries."""
    block = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = tl.program_id(1).to(tl.int64)
    rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    in_bounds = rows < row_count
    chains = tl.minimum(rows, row_count - 1) // CHAIN_ROWS
    tokens, heads = tokens_and_heads(rows, kv_head, GROUP)
    slots = tokens * KV_HEADS * GROUP + heads
    q = load_tile(queries, heads * query_head_stride + tokens * query_stride, in_bounds, KEY_WIDTH)
    out_grad = load_tile(out_grads, slots * VALUE_WIDTH, in_bounds, VALUE_WIDTH)
    # Softmax takes from the gradient of each weight their weighted mean, which `grad_by_keys` needs too.
    mean = tl.sum(
        load_tile(out, slots * VALUE_WIDTH, in_bounds, VALUE_WIDTH).to(tl.float32) * out_grad.to(tl.float32), 1
    )
    tl.store(means + kv_head * row_count + rows, mean, in_bounds)
    row_values = q, out_grad, tl.load(log_sums + kv_head * row_count + rows, in_bounds, 0.0), mean

    grad = tl.zeros(q.shape, tl.float32)
    k = keys + kv_head * key_head_stride
    v = values + kv_head * value_head_stride
    first = tl.load(starts + chains).to(tl.int32)
    last = tl.load(anchors + chains).to(tl.int32)
    grad = add_query_grad(
        grad, row_values, k, v, key_stride, value_stride, first, last, scale, KEY_WIDTH, VALUE_WIDTH, BLOCK_KEYS
    )
    if own_keys is not None:
        k = own_keys + kv_head * own_key_head_stride
        v = own_values + kv_head * own_value_head_stride
        first = chains * own_count
        last = (chains + 1) * own_count - 1
        grad = add_query_grad(
            grad,
            row_values,
            k,
            v,
            own_key_stride,
            own_value_stride,
            first,
            last,
            scale,
            KEY_WIDTH,
            VALUE_WIDTH,
            BLOCK_KEYS,
        )
    store_tile(query_grads, slots * KEY_WIDTH, in_bounds, grad * scale, KEY_WIDTH)


@triton.jit(do_not_specialize=["row_count", "key_count"], do_not_specialize_on_alignment=["firsts", "lasts"])
def grad_by_keys(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    firsts: tl.tensor,
    lasts: tl.tensor,
    seen_from: tl.tensor,
    seen_until: tl.tensor,
    out_grads: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    key_grads: tl.tensor,
    value_grads: tl.tensor,
    query_head_stride: int,
    query_stride: int,
    key_head_stride: int,
    key_stride: int,
    value_head_stride: int,
    value_stride: int,
    row_count: int,
    key_count: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    CHAIN_ROWS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Computes the gradients of one tile of keys and values."""
    # There are only a few waves of programs, so the early keys of all heads, which most rows see, start together.
    block = tl.program_id(0) // KV_HEADS
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    entries = block * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
    stored = entries < key_count
    keys = keys + kv_head * key_head_stride
    values = values + kv_head * value_head_stride
    k = load_run(keys, key_stride, block * BLOCK_KEYS, key_count, BLOCK_KEYS, KEY_WIDTH)
    v = load_run(values, value_stride, block * BLOCK_KEYS, key_count, BLOCK_KEYS, VALUE_WIDTH)
    # Rows from `begin` to `end` see some key of the tile, and those in the common range see them all.
    begin = tl.load(seen_from + 2 * block) * CHAIN_ROWS
    end = tl.load(seen_until + 2 * block + 1) * CHAIN_ROWS
    common_start = tl.load(seen_from + 2 * block + 1) * CHAIN_ROWS
    common_end = tl.load(seen_until + 2 * block) * CHAIN_ROWS

    k_grad = tl.zeros(k.shape, tl.float32)
    v_grad = tl.zeros(v.shape, tl.float32)
    for start in range(begin, end, BLOCK_ROWS):
        rows = start + tl.arange(0, BLOCK_ROWS)
        in_bounds = rows < end  # the others load zeros, and so add nothing
        # The tile is [keys, rows], so that the weights go into the next products from registers, untransposed.
        bias = tl.zeros([BLOCK_KEYS, BLOCK_ROWS], tl.float32)
        if (start < common_start) | (start + BLOCK_ROWS > common_end):
            chains = tl.minimum(rows, end - 1) // CHAIN_ROWS
            first = tl.load(firsts + chains).to(tl.int32)
            last = tl.load(lasts + chains).to(tl.int32)
            bias = span_bias(entries[:, None], first[None, :], last[None, :])
        tokens, heads = tokens_and_heads(rows, kv_head, GROUP)
        q = load_tile(queries, heads * query_head_stride + tokens * query_stride, in_bounds, KEY_WIDTH)
        log_sum = tl.load(log_sums + kv_head * row_count + rows, in_bounds, 0.0)
        weights = tl.exp2(dot(k, tl.trans(q), bias) * (scale * LOG2_E) - log_sum[None, :])
        out_grad = load_tile(out_grads, (tokens * (KV_HEADS * GROUP) + heads) * VALUE_WIDTH, in_bounds, VALUE_WIDTH)
        v_grad = dot(weights, out_grad, v_grad)
        mean = tl.load(means + kv_head * row_count + rows, in_bounds, 0.0)
        k_grad = dot(weights * (dot(v, tl.trans(out_grad)) - mean[None, :]), q, k_grad)

    slots = entries.to(tl.int64) * KV_HEADS + kv_head
    store_tile(key_grads, slots * KEY_WIDTH, stored, k_grad * scale, KEY_WIDTH)
    store_tile(value_grads, slots * VALUE_WIDTH, stored, v_grad, VALUE_WIDTH)


def _new_grad(tensor: Tensor) -> Tensor:
    """Allocates a gradient that is token-major in memory, as the projection that made the tensor needs it."""
    return tensor.new_empty(tensor.shape[1], tensor.shape[0], tensor.shape[2]).transpose(0, 1)


def _sink_grads(sinks: Tensor, log_sums: Tensor, means: Tensor) -> Tensor:
    """A sink has no value, so its gradient is only what softmax takes away: its weight times each row's mean."""
    by_head = sinks.float().view(len(log_sums), 1, -1)
    weights = torch.exp2(by_head * LOG2_E.value - log_sums.unflatten(1, (-1, by_head.shape[2])))
    return -(weights * means.view_as(weights)).sum(1).flatten().to(sinks.dtype)


def gradients(
    out_grads: Tensor,
    scale: float,
    starts: Tensor,
    anchors: Tensor,
    out: Tensor,
    log_sums: Tensor,
    sinks: Tensor | None,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    own_keys: Tensor | None,  # [Hkv, C * S, E]
    own_values: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of the last six arguments."""
    inputs = queries, keys, values, own_keys, own_values
    kv_heads, row_count = log_sums.shape
    chains = len(anchors)
    own_count = 0 if own_keys is None else own_keys.shape[1] // chains
    sizes = shape_constants(queries, values, chains)
    tiles = tile_config("grad_by_rows", queries, values)
    query_grads = _new_grad(queries)
    means = torch.empty_like(log_sums)
    launch_triton(
        grad_by_rows,
        (triton.cdiv(row_count, tiles["BLOCK_ROWS"]), kv_heads),
        *inputs,
        starts,
        anchors,
        out,
        out_grads,
        log_sums,
        means,
        query_grads,
        *strides(*inputs),
        row_count,
        own_count,
        scale,
        **sizes,
        **tiles,
    )

    def key_value_grads(keys: Tensor, values: Tensor, firsts: Tensor, lasts: Tensor) -> tuple[Tensor, Tensor]:
        tiles = tile_config("grad_by_keys", queries, values)
        key_count = keys.shape[1]
        edges = torch.arange(0, key_count, tiles["BLOCK_KEYS"], device=keys.device)
        edges = torch.stack([edges, edges + tiles["BLOCK_KEYS"] - 1], dim=1)
        # Spans never move back, so the chains that see a key form a range. It is found for both ends of each tile.
        seen_from = torch.searchsorted(lasts, edges, out_int32=True)
        seen_until = torch.searchsorted(firsts, edges, out_int32=True, right=True)
        grads = _new_grad(keys), _new_grad(values)
        launch_triton(
            grad_by_keys,
            (len(edges) * kv_heads,),
            queries,
            keys,
            values,
            firsts,
            lasts,
            seen_from,
            seen_until,
            out_grads,
            log_sums,
            means,
            *grads,
            *strides(queries, keys, values),
            row_count,
            key_count,
            scale,
            **sizes,
            **tiles,
        )
        return grads

    sink_grads = None if sinks is None else _sink_grads(sinks, log_sums, means)
    grads = sink_grads, query_grads, *key_value_grads(keys, values, starts, anchors)
    if own_keys is None or own_values is None:
        return *grads, None, None
    firsts = torch.arange(chains, device=keys.device) * own_count
    return *grads, *key_value_grads(own_keys, own_values, firsts, firsts + (own_count - 1))
