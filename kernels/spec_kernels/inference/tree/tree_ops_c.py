"""Launches tree_ops.c. Each function returns None for what its kernel does not cover."""

import torch
from torch import Tensor

from spec_kernels import cpu_build
from spec_kernels.inference.tree.tree_ops import Nodes

MAX_NODES = 1024  # the kernels compare every pair


def mark_ancestors(parents: Tensor, max_depth: int) -> Tensor | None:
    batch, nodes = parents.shape
    marks = parents.new_empty((batch, nodes, nodes), dtype=torch.bool)
    return marks if cpu_build.launch("mark_ancestors", (parents, marks), batch, nodes) else None


def rank_nodes(scores: Tensor) -> Tensor | None:
    ranks = scores.new_empty(scores.shape, dtype=torch.int64)
    return ranks if _covers(scores) and cpu_build.launch("rank_nodes", (scores, ranks), *scores.shape) else None


def best_nodes(tokens: Tensor, parents: Tensor, depths: Tensor, scores: Tensor, size: int) -> Nodes | None:
    assert size <= tokens.shape[1]
    old, shape = (tokens, parents, depths, scores), (len(tokens), size)
    new = tokens.new_empty(shape), parents.new_empty(shape), depths.new_empty(shape), scores.new_empty(shape)
    return new if _covers(scores) and cpu_build.launch("best_nodes", old + new, *tokens.shape, size) else None


def merge_trees(
    tokens: Tensor, parents: Tensor, depths: Tensor, scores: Tensor, other: Nodes, max_depth: int
) -> Nodes | None:
    (batch, first), pairs = tokens.shape, zip((tokens, parents, depths, scores), other, strict=True)
    tokens, parents, depths, scores = (torch.cat(pair, dim=1) for pair in pairs)
    if _covers(scores) and cpu_build.launch("merge_trees", (tokens, parents, scores), batch, first, tokens.shape[1]):
        return tokens, parents, depths, scores
    return None


def _covers(scores: Tensor) -> bool:
    return scores.dtype == torch.float32 and scores.shape[1] <= MAX_NODES
