"""Launches the last two kernels of trees.c."""

from torch import Tensor

from spec_kernels import native


def pack_paths(paths: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor] | None:
    batch, depth = len(paths), paths.shape[1] - 1
    packed = paths.new_empty(batch + 1), paths.new_empty(batch * depth)
    return packed if native.launch("pack_paths", (paths, lengths, *packed), batch, depth) else None


def move_kv(cache: Tensor, page_table: Tensor, context: Tensor, starts: Tensor, offsets: Tensor) -> Tensor | None:
    assert cache.is_contiguous()
    sizes = *cache.shape[:3], cache.shape[3] * cache.shape[4] * cache.itemsize, *page_table.shape
    return cache if native.launch("move_kv", (cache, page_table, context, starts, offsets), *sizes) else None
