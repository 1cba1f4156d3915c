"""Computes flash attention over packed sequences. `varlen_attention_tiles_triton.py` says how the work is divided."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from spec_kernels.attention_options import AttentionOptions
from spec_kernels.dispatch import launch_triton
from spec_kernels.training.varlen_attention import VarlenMetadata
from spec_kernels.training.varlen_attention_bwd_triton import gradients
from spec_kernels.training.varlen_attention_tiles_triton import (
    JIT_OPTIONS,
    LOG2_E,
    dot,
    load_run,
    load_tile,
    padded_width,
    shape_constants,
    span_bias,
    store_tile,
    strides,
    tile_config,
    tokens_and_heads,
)

# The running maximum starts finite, so that a tile in which a row sees nothing gives no inf - inf.
INITIAL_MAX = tl.constexpr(-1e30)


@triton.jit
def accumulate_keys(
    state: tl.tuple,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_stride: int,
    value_stride: int,
    first: tl.tensor,
    last: tl.tensor,
    scale: float,
    SOFTCAP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds one sequence of keys to the rows' online softmax, which is in base 2."""
    row_max, row_sum, accumulator = state
    end = tl.max(last) + 1
    common_start = tl.max(first)
    common_end = tl.min(last) + 1
    factor = (scale if SOFTCAP is None else SOFTCAP) * LOG2_E
    for start in range(tl.min(first), end, BLOCK_KEYS):
        bias = tl.zeros([q.shape[0], BLOCK_KEYS], tl.float32)
        if (start < common_start) | (start + BLOCK_KEYS > common_end):
            bias = span_bias(start + tl.arange(0, BLOCK_KEYS)[None, :], first[:, None], last[:, None])
        k = load_run(keys, key_stride, start, end, BLOCK_KEYS, KEY_WIDTH)
        if SOFTCAP is None:
            scores = dot(q, tl.trans(k), bias)
        else:
            scores = 2 * tl.sigmoid(dot(q, tl.trans(k)) * (2 * scale / SOFTCAP)) - 1 + bias  # tanh
        # Scaled this late, a score takes one fused multiply-add.
        new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
        weights = tl.exp2(scores * factor - new_max[:, None])
        decay = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * decay + tl.sum(weights, 1)
        v = load_run(values, value_stride, start, end, BLOCK_KEYS, VALUE_WIDTH)
        accumulator = dot(weights, v, accumulator * decay[:, None])
    return row_max, row_sum, accumulator


@triton.jit(**JIT_OPTIONS)
def attend_spans(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    own_keys: tl.tensor,
    own_values: tl.tensor,
    starts: tl.tensor,
    anchors: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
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
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    CHAIN_ROWS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Computes the output of one tile of rows, and their base-2 logsumexp for the backward pass."""
    # A sequence's last rows see the most keys. They go first, so that short programs fill the last wave.
    block = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = tl.program_id(1).to(tl.int64)
    rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    in_bounds = rows < row_count
    chains = tl.minimum(rows, row_count - 1) // CHAIN_ROWS
    tokens, heads = tokens_and_heads(rows, kv_head, GROUP)
    q = load_tile(queries, heads * query_head_stride + tokens * query_stride, in_bounds, KEY_WIDTH)

    first = tl.load(starts + chains).to(tl.int32)
    last = tl.load(anchors + chains).to(tl.int32)
    row_max = tl.full([BLOCK_ROWS], INITIAL_MAX, tl.float32)
    row_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    if sinks is not None:  # It is the softmax's first entry, so the logsumexp carries it into the backward pass.
        row_max = tl.maximum(tl.load(sinks + heads).to(tl.float32) * LOG2_E, row_max)
        row_sum += 1.0
    state = row_max, row_sum, tl.zeros([BLOCK_ROWS, padded_width(VALUE_WIDTH)], tl.float32)
    k = keys + kv_head * key_head_stride
    v = values + kv_head * value_head_stride
    state = accumulate_keys(
        state, q, k, v, key_stride, value_stride, first, last, scale, SOFTCAP, KEY_WIDTH, VALUE_WIDTH, BLOCK_KEYS
    )
    if own_keys is not None:
        k = own_keys + kv_head * own_key_head_stride
        v = own_values + kv_head * own_value_head_stride
        key_stride = own_key_stride
        value_stride = own_value_stride
        first = chains * own_count
        last = (chains + 1) * own_count - 1
        state = accumulate_keys(
            state, q, k, v, key_stride, value_stride, first, last, scale, SOFTCAP, KEY_WIDTH, VALUE_WIDTH, BLOCK_KEYS
        )

    row_max, row_sum, accumulator = state
    tl.store(log_sums + kv_head * row_count + rows, row_max + tl.log2(row_sum), in_bounds)
    store_tile(
        out, (tokens * KV_HEADS * GROUP + heads) * VALUE_WIDTH, in_bounds, accumulator / row_sum[:, None], VALUE_WIDTH
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        metadata: VarlenMetadata,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
        *inputs: Any,
    ) -> Tensor:
        queries, _, values, own_keys, _ = inputs
        starts = metadata.starts.contiguous()
        anchors = metadata.anchors.contiguous()
        if window:  # A window only shortens the spans.
            starts = torch.maximum(starts, anchors - (window - 1))
        heads, tokens, _ = queries.shape
        kv_heads, _, value_width = values.shape
        row_count = tokens * heads // kv_heads
        tiles = tile_config("attend_spans", queries, values)
        out = queries.new_empty(tokens, heads, value_width)
        log_sums = queries.new_empty((kv_heads, row_count), dtype=torch.float32)
        launch_triton(
            attend_spans,
            (triton.cdiv(row_count, tiles["BLOCK_ROWS"]), kv_heads),
            *inputs,
            starts,
            anchors,
            sinks,
            out,
            log_sums,
            *strides(*inputs),
            row_count,
            0 if own_keys is None else own_keys.shape[1] // len(anchors),
            scale,
            SOFTCAP=softcap,
            **shape_constants(queries, values, len(anchors)),
            **tiles,
        )
        ctx.save_for_backward(starts, anchors, out, log_sums, sinks, *inputs)
        ctx.scale = scale
        ctx.lacks_gradient = bool(softcap)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.lacks_gradient:
            raise NotImplementedError("Variable-length attention has no gradient with a soft cap.")
        return None, None, None, None, *gradients(out_grad.contiguous(), ctx.scale, *ctx.saved_tensors)


def varlen_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    metadata: VarlenMetadata,
    options: AttentionOptions,
    own: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    assert options.scale > 0, "scores are masked, and their maximum is taken, before they are scaled"
    own_keys, own_values = (tensor.flatten(1, 2) for tensor in own) if own else (None, None)
    inputs = [
        tensor if tensor is None or tensor.stride(2) == 1 else tensor.contiguous()
        for tensor in (queries, keys, values, own_keys, own_values)
    ]
    sinks = None if options.sinks is None else options.sinks.contiguous()
    return _Attention.apply(
        metadata, float(options.scale), options.window or None, options.softcap or None, sinks, *inputs
    )
