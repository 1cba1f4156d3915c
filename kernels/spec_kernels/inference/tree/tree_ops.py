"""Operations on a batch of draft trees. Node 0 is the root and its own parent, and parents precede children."""

import torch
from torch import Tensor

from spec_kernels.dispatch import has_kernel

PADDING = -torch.inf  # the score that marks no node
Nodes = tuple[Tensor, Tensor, Tensor, Tensor]  # tokens, parents, depths and scores, each [B, N]


@has_kernel
def mark_ancestors(parents: Tensor, max_depth: int) -> Tensor:
    """[B, N, N] bool: row n marks node n and the nodes above it."""
    lineage = [torch.arange(parents.shape[1], device=parents.device).expand_as(parents)]
    for _ in range(max_depth):
        lineage.append(parents.gather(1, lineage[-1]))
    marks = parents.new_zeros((*parents.shape, parents.shape[1]), dtype=torch.bool)
    return marks.scatter_(2, torch.stack(lineage, dim=2), True)


@has_kernel
def rank_nodes(scores: Tensor) -> Tensor:
    """[B, N] int64, from 0 for the likeliest. Ties go to the earlier."""
    return scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1)


@has_kernel
def best_nodes(tokens: Tensor, parents: Tensor, depths: Tensor, scores: Tensor, size: int) -> Nodes:
    """Those that rank below `size`, in their order. No child outscores its parent, so they form a tree."""
    kept = scores.argsort(dim=1, descending=True, stable=True)[:, :size].sort(dim=1).values
    tokens, parents, depths, scores = (x.gather(1, kept) for x in (tokens, parents, depths, scores))
    return tokens, torch.searchsorted(kept, parents), depths, scores


@has_kernel
def merge_trees(tokens: Tensor, parents: Tensor, depths: Tensor, scores: Tensor, other: Nodes, max_depth: int) -> Nodes:
    """The nodes of both. Of a path that both have, the first gets the two chances, and the second becomes padding."""
    other_tokens, other_parents, other_depths, other_scores = other
    alike = (
        (tokens[:, :, None] == other_tokens[:, None])
        & (depths[:, :, None] == other_depths[:, None])
        & ((scores > PADDING)[:, :, None] & (other_scores > PADDING)[:, None])
    )
    # Two nodes are the same path when their ancestors are alike at every depth.
    above, other_above = (mark_ancestors(x, max_depth).float() for x in (parents, other_parents))
    same = alike & (above @ alike.float() @ other_above.mT > depths[:, :, None])
    shared, twin = same.max(dim=1)
    # Where each node of `other` ends up: on its twin, or after this tree's nodes.
    homes = torch.where(shared, twin, tokens.shape[1] + torch.arange(twin.shape[1], device=twin.device))

    second_chance = (same * other_scores.exp()[:, None]).amax(dim=2)
    scores = torch.logaddexp(scores, (second_chance * -scores.expm1()).log())
    scores = torch.cat([scores, other_scores.masked_fill(shared, PADDING)], dim=1)
    parents = torch.cat([parents, homes.gather(1, other_parents)], dim=1)
    # Rounding may lift a child a hair above its parent, and `best_nodes` would then cut it loose.
    scores = torch.where(mark_ancestors(parents, max_depth), scores[:, None], 0.0).amin(dim=2)
    return torch.cat([tokens, other_tokens], dim=1), parents, torch.cat([depths, other_depths], dim=1), scores
