"""Packs the paths in one program for the batch, and moves the KV cache entries in one per request and layer."""

import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.dispatch import launch_triton
from spec_kernels.inference.jit_triton import step_kernel

BLOCK_REQUESTS = tl.constexpr(128)
BLOCK_WIDTH = 1024


@step_kernel()
def pack_batch(
    paths: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    batch: int,
    max_depth: int,
) -> None:
    accepted_before = tl.zeros([], tl.int64)
    for first in range(0, batch + 1, BLOCK_REQUESTS):
        request = first + tl.arange(0, BLOCK_REQUESTS)
        accepted = tl.load(lengths + request, request < batch, 1) - 1
        start = accepted_before + tl.cumsum(accepted, 0) - accepted
        tl.store(starts + request, start, request <= batch)
        for level in range(max_depth):
            node = tl.load(paths + request * (max_depth + 1) + level + 1, level < accepted)
            tl.store(offsets + start + level, node - 1, level < accepted)
        accepted_before += tl.sum(accepted)


@step_kernel(aligned=["cache"])
def move_entries(
    cache: tl.tensor,
    page_table: tl.tensor,
    context_lens: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    num_slots: tl.int64,
    table_width: int,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    layer = cache + tl.program_id(1).to(tl.int64) * num_slots * WIDTH + dims
    pages = page_table + request * table_width
    after_root = tl.load(context_lens + request) + 1
    start = tl.load(starts + request)
    # A source never lies before its destination, so going up overwrites nothing that is still needed.
    for level in range(tl.load(starts + request + 1) - start):
        source = after_root + tl.load(offsets + start + level)
        destination = after_root + level
        if source != destination:
            source_slot = tl.load(pages + source // PAGE_SIZE) * PAGE_SIZE + source % PAGE_SIZE
            slot = tl.load(pages + destination // PAGE_SIZE) * PAGE_SIZE + destination % PAGE_SIZE
            tl.store(layer + slot * WIDTH, tl.load(layer + source_slot * WIDTH, dims < WIDTH), dims < WIDTH)


def pack_paths(paths: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    batch = len(paths)
    max_depth = paths.shape[1] - 1
    starts = paths.new_empty(batch + 1)
    offsets = paths.new_full((batch * max_depth,), -1)
    launch_triton(pack_batch, (1,), paths.contiguous(), lengths.contiguous(), starts, offsets, batch, max_depth)
    return starts, offsets


def move_kv(cache: Tensor, page_table: Tensor, context_lens: Tensor, starts: Tensor, offsets: Tensor) -> Tensor:
    assert cache.is_contiguous()
    layers, pages, page_size, kv_heads, width = cache.shape
    launch_triton(
        move_entries,
        (len(context_lens), layers, triton.cdiv(kv_heads * width, BLOCK_WIDTH)),
        cache,
        page_table.contiguous(),
        context_lens.contiguous(),
        starts,
        offsets,
        pages * page_size,
        page_table.shape[1],
        PAGE_SIZE=page_size,
        WIDTH=kv_heads * width,
        BLOCK=BLOCK_WIDTH,
    )
    return cache
