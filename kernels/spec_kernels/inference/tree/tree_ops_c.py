"""Launches the kernels of csrc/tree_ops.c. Each function returns None for inputs that its kernel does not support."""

import torch
from torch import Tensor

from spec_kernels import cpu_build
from spec_kernels.inference.tree.tree_ops import Nodes

MAX_NODES = 1024  # The kernels compare every pair of nodes.


def mark_ancestors(parents: Tensor, max_depth: int) -> Tensor | None:
    batch, nodes = parents.shape
    marks = parents.new_empty((batch, nodes, nodes), dtype=torch.bool)
    return marks if cpu_build.launch("mark_ancestors", (parents, marks), batch, nodes) else None


def rank_nodes(cum_logprobs: Tensor) -> Tensor | None:
    if not is_supported(cum_logprobs):
        return None
    ranks = cum_logprobs.new_empty(cum_logprobs.shape, dtype=torch.int64)
    return ranks if cpu_build.launch("rank_nodes", (cum_logprobs, ranks), *cum_logprobs.shape) else None


def best_nodes(tokens: Tensor, parents: Tensor, depths: Tensor, cum_logprobs: Tensor, size: int) -> Nodes | None:
    assert size <= tokens.shape[1]
    if not is_supported(cum_logprobs):
        return None
    nodes = tokens, parents, depths, cum_logprobs
    shape = len(tokens), size
    kept = tokens.new_empty(shape), parents.new_empty(shape), depths.new_empty(shape), cum_logprobs.new_empty(shape)
    return kept if cpu_build.launch("best_nodes", nodes + kept, *tokens.shape, size) else None


def merge_trees(
    tokens: Tensor, parents: Tensor, depths: Tensor, cum_logprobs: Tensor, other: Nodes, max_depth: int
) -> Nodes | None:
    batch, first_size = tokens.shape
    pairs = zip((tokens, parents, depths, cum_logprobs), other, strict=True)
    tokens, parents, depths, cum_logprobs = (torch.cat(pair, dim=1) for pair in pairs)
    if not is_supported(cum_logprobs):
        return None
    launched = cpu_build.launch("merge_trees", (tokens, parents, cum_logprobs), batch, first_size, tokens.shape[1])
    return (tokens, parents, depths, cum_logprobs) if launched else None


def is_supported(cum_logprobs: Tensor) -> bool:
    return cum_logprobs.dtype == torch.float32 and cum_logprobs.shape[1] <= MAX_NODES
