"""Launches the first kernel of tree_ops.c."""

from torch import Tensor

from spec_kernels import cpu_build


def slots_after(page_table: Tensor, page_size: int, context: Tensor, start: int, end: int) -> Tensor | None:
    slots, sizes = context.new_empty(len(context) * (end - start)), (*page_table.shape, page_size, start, end)
    return slots if cpu_build.launch("slots_after", (page_table, context, slots), *sizes) else None
