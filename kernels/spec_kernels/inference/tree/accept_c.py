"""Launches the `longest_path` kernel of csrc/tree_ops.c."""

from torch import Tensor

from spec_kernels import cpu_build


def longest_path(
    tokens: Tensor,
    parents: Tensor,
    depths: Tensor,
    choices: Tensor,
    stop_ids: Tensor,
    remaining_tokens: Tensor,
    max_depth: int,
) -> tuple[Tensor, Tensor] | None:
    paths = tokens.new_empty(len(tokens), max_depth + 1)
    lengths = tokens.new_empty(len(tokens))
    tensors = tokens, parents, depths, choices, stop_ids, remaining_tokens, paths, lengths
    launched = cpu_build.launch("longest_path", tensors, *tokens.shape, stop_ids.shape[1], max_depth)
    return (paths, lengths) if launched else None
