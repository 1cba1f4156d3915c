"""Runs each operation in one launch, in fp32. A norm rounds where its reference implementation does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.dispatch import launch_triton
from spec_kernels.inference.attention.cache_dtype_triton import to_cache
from spec_kernels.inference.jit_triton import step_kernel

BLOCK_GATES = 1024


@triton.jit
def rms_norm(x: tl.tensor, mean_square: tl.tensor, weight: tl.tensor, eps: float) -> tl.tensor:
    scaled = (x * tl.rsqrt(mean_square + eps)).to(weight.dtype)
    return (weight.to(tl.float32) * scaled.to(tl.float32)).to(weight.dtype)


@step_kernel(aligned=["states", "update", "weight", "sums", "normed"])
def add_norm_row(
    states: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,
    normed: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds the update to one row, if there is an update, and normalises the sum."""
    dims = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + dims
    in_bounds = dims < WIDTH
    x = tl.load(states + offsets, in_bounds, 0.0).to(tl.float32)
    scales = tl.load(weight + dims, in_bounds, 0.0)
    if update is not None:
        rounded = (x + tl.load(update + offsets, in_bounds, 0.0).to(tl.float32)).to(scales.dtype)
        tl.store(sums + offsets, rounded, in_bounds)
        x = rounded.to(tl.float32)
    tl.store(normed + offsets, rms_norm(x, tl.sum(x * x) / WIDTH, scales, eps), in_bounds)


@triton.jit
def rotate(
    source: tl.tensor,
    destination: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Applies the optional RMS norm, and then RoPE, to `HEADS` consecutive heads."""
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    offsets = heads * 2 * HALF + dims
    in_bounds = (heads < HEADS) & (dims < HALF)
    first = tl.load(source + offsets, in_bounds, 0.0).to(tl.float32)
    second = tl.load(source + HALF + offsets, in_bounds, 0.0).to(tl.float32)
    if weight is not None:
        mean_square = tl.sum(first * first + second * second, 1)[:, None] / (2 * HALF)
        first = rms_norm(first, mean_square, tl.load(weight + dims, dims < HALF, 0.0), eps).to(tl.float32)
        second = rms_norm(second, mean_square, tl.load(weight + HALF + dims, dims < HALF, 0.0), eps).to(tl.float32)
    cosines = tl.load(cos + dims, dims < HALF, 0.0).to(tl.float32)
    sines = tl.load(sin + dims, dims < HALF, 0.0).to(tl.float32)
    dtype: tl.constexpr = destination.dtype.element_ty
    tl.store(destination + offsets, to_cache(first * cosines - second * sines, dtype), in_bounds)
    tl.store(destination + HALF + offsets, to_cache(second * cosines + first * sines, dtype), in_bounds)


@step_kernel(aligned=["qkv", "cos", "sin", "key_slots", "value_slots", "query_norm", "key_norm", "queries"])
def rotate_group(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    key_slots: tl.tensor,
    value_slots: tl.tensor,
    slots: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    queries: tl.tensor,
    eps: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Handles one token's key and value of one KV head, and the queries that share them."""
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    source = qkv + row * (GROUP + 2) * KV_HEADS * WIDTH
    cos = cos + row * WIDTH
    sin = sin + row * WIDTH
    group = source + kv_head * GROUP * WIDTH
    rotated = queries + (row * KV_HEADS + kv_head) * GROUP * WIDTH
    rotate(group, rotated, cos, sin, query_norm, eps, GROUP, WIDTH // 2, BLOCK_GROUP, BLOCK_HALF)
    key = source + (GROUP * KV_HEADS + kv_head) * WIDTH
    slot = (tl.load(slots + row) * KV_HEADS + kv_head) * WIDTH
    rotate(key, key_slots + slot, cos, sin, key_norm, eps, 1, WIDTH // 2, 1, BLOCK_HALF)
    dims = tl.arange(0, 2 * BLOCK_HALF)
    value = tl.load(key + KV_HEADS * WIDTH + dims, dims < WIDTH)
    tl.store(value_slots + slot + dims, to_cache(value, value_slots.dtype.element_ty), dims < WIDTH)


@step_kernel(aligned=["gate_up", "out"])
def silu_and_mul_block(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + row * 2 * WIDTH + dims, dims < WIDTH, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + dims, dims < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + dims, gate * tl.sigmoid(gate) * up, dims < WIDTH)


def fused_add_rms_norm(states: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    assert weight.dtype == states.dtype and (update is None or update.shape == states.shape)
    states = states.contiguous()
    if update is not None:
        update = update.contiguous()
    sums = states if update is None else torch.empty_like(states)
    normed = torch.empty_like(states)
    rows, width = states.shape
    block = triton.next_power_of_2(width)
    # A step has few rows, so each takes as many threads as can load 16 bytes at once.
    warps = min(max(block // 256, 1), 16)
    launch_triton(
        add_norm_row,
        (rows,),
        states,
        update,
        weight.contiguous(),
        sums,
        normed,
        float(eps),
        WIDTH=width,
        BLOCK=block,
        num_warps=warps,
    )
    return sums, normed


def rope_and_cache(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    key_slots: Tensor,
    value_slots: Tensor,
    slots: Tensor,
    head_norms: Tensor | None,
    eps: float,
) -> Tensor:
    assert qkv.is_contiguous() and key_slots.is_contiguous() and value_slots.is_contiguous()
    rows, all_heads, width = qkv.shape
    kv_heads = key_slots.shape[1]
    assert cos.shape == sin.shape == (rows, width) and key_slots.shape[1:] == value_slots.shape[1:] == (kv_heads, width)
    group = all_heads // kv_heads - 2
    query_norm, key_norm = (None, None) if head_norms is None else head_norms.contiguous()
    queries = qkv.new_empty(rows, group * kv_heads, width)
    launch_triton(
        rotate_group,
        (rows, kv_heads),
        qkv,
        cos.contiguous(),
        sin.contiguous(),
        key_slots,
        value_slots,
        slots.contiguous(),
        query_norm,
        key_norm,
        queries,
        float(eps),
        KV_HEADS=kv_heads,
        GROUP=group,
        WIDTH=width,
        BLOCK_GROUP=triton.next_power_of_2(group),
        BLOCK_HALF=triton.next_power_of_2(width // 2),
        num_warps=1,  # so that a head's norm needs no shared memory
    )
    return queries


def silu_and_mul(gate_up: Tensor) -> Tensor:
    assert gate_up.is_contiguous()
    rows = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    launch_triton(
        silu_and_mul_block, (rows, triton.cdiv(width, BLOCK_GATES)), gate_up, out, WIDTH=width, BLOCK=BLOCK_GATES
    )
    return out
