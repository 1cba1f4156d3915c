"""Launches the `locate_rows` kernel of csrc/tree_ops.c."""

from torch import Tensor

from spec_kernels import cpu_build


def locate_rows(
    page_table: Tensor, page_size: int, context_lens: Tensor, query_starts: Tensor, num_earlier_nodes: int, rows: int
) -> tuple[Tensor, Tensor] | None:
    owners = context_lens.new_empty(rows)
    slots = context_lens.new_empty(rows)
    tensors = page_table, context_lens, query_starts, owners, slots
    sizes = *page_table.shape, page_size, num_earlier_nodes, rows
    return (owners, slots) if cpu_build.launch("locate_rows", tensors, *sizes) else None
