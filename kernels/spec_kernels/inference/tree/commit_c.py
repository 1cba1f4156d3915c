"""Launches the last two kernels of tree_ops.c."""

from torch import Tensor

from spec_kernels import cpu_build


def pack_paths(paths: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor] | None:
    batch, depth = len(paths), paths.shape[1] - 1
    packed = paths.new_empty(batch + 1), paths.new_empty(batch * depth)
    return packed if cpu_build.launch("pack_paths", (paths, lengths, *packed), batch, depth) else None


def move_kv(cache: Tensor, page_table: Tensor, context: Tensor, starts: Tensor, offsets: Tensor) -> Tensor | None:
    assert cache.is_contiguous()
    sizes = *cache.shape[:3], cache.shape[3] * cache.shape[4] * cache.itemsize, *page_table.shape
    return cache if cpu_build.launch("move_kv", (cache, page_table, context, starts, offsets), *sizes) else None
