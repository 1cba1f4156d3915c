"""Flash attention over packed texts. `packed_tiles_triton.py` says how the work is laid out."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from spec_kernels.attention_options import AttentionOptions
from spec_kernels.training.varlen_attention import VarlenMetadata
from spec_kernels.training.varlen_attention_bwd_triton import gradients
from spec_kernels.training.varlen_attention_tiles_triton import (
    LOG2_E,
    VARYING,
    load_run,
    load_tile,
    locate,
    padded,
    product,
    shapes,
    span_bias,
    store_tile,
    strides,
    tiling,
)

# Finite, so that a tile in which a row sees nothing gives no inf - inf.
NOTHING = tl.constexpr(-1e30)


@triton.jit
def absorb(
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
    """Takes one sequence of keys into the rows' online softmax, which is in base 2."""
    top, total, mixed = state
    end, common_start, common_end = tl.max(last) + 1, tl.max(first), tl.min(last) + 1
    factor = (scale if SOFTCAP is None else SOFTCAP) * LOG2_E
    for start in range(tl.min(first), end, BLOCK_KEYS):
        bias = tl.zeros([q.shape[0], BLOCK_KEYS], tl.float32)
        if (start < common_start) | (start + BLOCK_KEYS > common_end):
            bias = span_bias(start + tl.arange(0, BLOCK_KEYS)[None, :], first[:, None], last[:, None])
        k = load_run(keys, key_stride, start, end, BLOCK_KEYS, KEY_WIDTH)
        if SOFTCAP is None:
            scores = product(q, tl.trans(k), bias)
        else:
            scores = 2 * tl.sigmoid(product(q, tl.trans(k)) * (2 * scale / SOFTCAP)) - 1 + bias  # tanh
        # Scaled this late, a score takes one fused multiply-add.
        new_top = tl.maximum(top, tl.max(scores, 1) * factor)
        weights, decay = tl.exp2(scores * factor - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        v = load_run(values, value_stride, start, end, BLOCK_KEYS, VALUE_WIDTH)
        mixed = product(weights, v, mixed * decay[:, None])
    return top, total, mixed


@triton.jit(**VARYING)
def attend_spans(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    own_keys: tl.tensor,
    own_values: tl.tensor,
    starts: tl.tensor,
    anchors: tl.tensor,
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
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    CHAIN_ROWS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    # A text's last rows see the most. They go first, so that short programs fill the last wave.
    block, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1).to(tl.int64)
    rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    inside, chains = rows < row_count, tl.minimum(rows, row_count - 1) // CHAIN_ROWS
    tokens, heads = locate(rows, kv_head, GROUP)
    q = load_tile(queries, heads * query_head_stride + tokens * query_stride, inside, KEY_WIDTH)

    first, last = tl.load(starts + chains).to(tl.int32), tl.load(anchors + chains).to(tl.int32)
    if WINDOW is not None:
        first = tl.maximum(first, last - WINDOW + 1)
    state = (
        tl.full([BLOCK_ROWS], NOTHING, tl.float32),
        tl.zeros([BLOCK_ROWS], tl.float32),
        tl.zeros([BLOCK_ROWS, padded(VALUE_WIDTH)], tl.float32),
    )
    k, v = keys + kv_head * key_head_stride, values + kv_head * value_head_stride
    state = absorb(
        state, q, k, v, key_stride, value_stride, first, last, scale, SOFTCAP, KEY_WIDTH, VALUE_WIDTH, BLOCK_KEYS
    )
    if own_keys is not None:
        k, v = own_keys + kv_head * own_key_head_stride, own_values + kv_head * own_value_head_stride
        key_stride, value_stride = own_key_stride, own_value_stride
        first, last = chains * own_count, (chains + 1) * own_count - 1
        state = absorb(
            state, q, k, v, key_stride, value_stride, first, last, scale, SOFTCAP, KEY_WIDTH, VALUE_WIDTH, BLOCK_KEYS
        )

    top, total, mixed = state
    tl.store(log_sums + kv_head * row_count + rows, top + tl.log2(total), inside)
    store_tile(out, (tokens * KV_HEADS * GROUP + heads) * VALUE_WIDTH, inside, mixed / total[:, None], VALUE_WIDTH)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, spans: VarlenMetadata, scale: float, window: int | None, softcap: float | None, *inputs: Any
    ) -> Tensor:
        queries, _, values, own_keys, _ = inputs
        starts, anchors = spans.starts.contiguous(), spans.anchors.contiguous()
        (heads, tokens, _), (kv_heads, _, value_width) = queries.shape, values.shape
        row_count, tiles = tokens * heads // kv_heads, tiling("attend_spans", queries, values)
        out = queries.new_empty(tokens, heads, value_width)
        log_sums = queries.new_empty((kv_heads, row_count), dtype=torch.float32)
        attend_spans[triton.cdiv(row_count, tiles["BLOCK_ROWS"]), kv_heads](
            *inputs,
            starts,
            anchors,
            out,
            log_sums,
            *strides(*inputs),
            row_count,
            0 if own_keys is None else own_keys.shape[1] // len(anchors),
            scale,
            WINDOW=window,
            SOFTCAP=softcap,
            **shapes(queries, values, len(anchors)),
            **tiles,
        )
        ctx.save_for_backward(starts, anchors, out, log_sums, *inputs)
        ctx.scale, ctx.frozen = scale, bool(window or softcap)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.frozen:
            raise NotImplementedError("packed attention has no gradient with a window or a soft cap")
        return None, None, None, None, *gradients(out_grad.contiguous(), ctx.scale, *ctx.saved_tensors)


def varlen_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    spans: VarlenMetadata,
    options: AttentionOptions,
    own: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    assert options.scale > 0, "scores are masked, and their maximum is taken, before they are scaled"
    own_keys, own_values = (x.flatten(1, 2) for x in own) if own else (None, None)
    inputs = [
        x if x is None or x.stride(2) == 1 else x.contiguous() for x in (queries, keys, values, own_keys, own_values)
    ]
    return _Attention.apply(spans, float(options.scale), options.window or None, options.softcap or None, *inputs)
