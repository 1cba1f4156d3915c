"""Launches the search of tree_ops.c."""

from torch import Tensor

from spec_kernels import cpu_build


def longest_path(
    tokens: Tensor, parents: Tensor, depths: Tensor, choices: Tensor, stop_ids: Tensor, budgets: Tensor, max_depth: int
) -> tuple[Tensor, Tensor] | None:
    found = tokens.new_empty(len(tokens), max_depth + 1), tokens.new_empty(len(tokens))
    tensors = tokens, parents, depths, choices, stop_ids, budgets, *found
    return found if cpu_build.launch("longest_path", tensors, *tokens.shape, stop_ids.shape[1], max_depth) else None
