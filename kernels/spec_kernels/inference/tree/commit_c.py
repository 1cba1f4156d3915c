"""Launches the `pack_paths` and `move_kv` kernels of csrc/tree_ops.c."""

from torch import Tensor

from spec_kernels import cpu_build


def pack_paths(paths: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor] | None:
    batch = len(paths)
    depth = paths.shape[1] - 1
    packed = paths.new_empty(batch + 1), paths.new_empty(batch * depth)
    return packed if cpu_build.launch("pack_paths", (paths, lengths, *packed), batch, depth) else None


def move_kv(cache: Tensor, page_table: Tensor, context_lens: Tensor, starts: Tensor, offsets: Tensor) -> Tensor | None:
    assert cache.is_contiguous()
    layers, pages, page_size, kv_heads, width = cache.shape
    slot_bytes = kv_heads * width * cache.itemsize
    sizes = layers, pages, page_size, slot_bytes, *page_table.shape
    return cache if cpu_build.launch("move_kv", (cache, page_table, context_lens, starts, offsets), *sizes) else None
