"""Launches the `slots_after` kernel of csrc/tree_ops.c."""

from torch import Tensor

from spec_kernels import cpu_build


def slots_after(page_table: Tensor, page_size: int, context_lens: Tensor, start: int, end: int) -> Tensor | None:
    slots = context_lens.new_empty(len(context_lens) * (end - start))
    sizes = (*page_table.shape, page_size, start, end)
    return slots if cpu_build.launch("slots_after", (page_table, context_lens, slots), *sizes) else None
