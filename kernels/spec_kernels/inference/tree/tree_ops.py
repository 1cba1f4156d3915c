"""Operates on a batch of draft trees. Node 0 is the root and its own parent, and parents precede children."""

import torch
from torch import Tensor

from spec_kernels.dispatch import has_kernel

PADDING = -torch.inf  # the cumulative logprob of a padding node
Nodes = tuple[Tensor, Tensor, Tensor, Tensor]  # tokens, parents, depths and cumulative logprobs, each [B, N]


@has_kernel
def mark_ancestors(parents: Tensor, max_depth: int) -> Tensor:
    """Returns [B, N, N] bool, in which row n marks node n and its ancestors."""
    lineage = [torch.arange(parents.shape[1], device=parents.device).expand_as(parents)]
    for _ in range(max_depth):
        lineage.append(parents.gather(1, lineage[-1]))
    marks = parents.new_zeros((*parents.shape, parents.shape[1]), dtype=torch.bool)
    return marks.scatter_(2, torch.stack(lineage, dim=2), True)


@has_kernel
def rank_nodes(cum_logprobs: Tensor) -> Tensor:
    """Returns each node's rank [B, N] int64, from 0 for the likeliest. Ties go to the earlier node."""
    return cum_logprobs.argsort(dim=1, descending=True, stable=True).argsort(dim=1)


@has_kernel
def best_nodes(tokens: Tensor, parents: Tensor, depths: Tensor, cum_logprobs: Tensor, size: int) -> Nodes:
    """Keeps the `size` likeliest nodes, in their order. No child is likelier than its parent, so they form a tree."""
    kept = cum_logprobs.argsort(dim=1, descending=True, stable=True)[:, :size].sort(dim=1).values
    tokens, parents, depths, cum_logprobs = (
        tensor.gather(1, kept) for tensor in (tokens, parents, depths, cum_logprobs)
    )
    return tokens, torch.searchsorted(kept, parents), depths, cum_logprobs


@has_kernel
def merge_trees(
    tokens: Tensor, parents: Tensor, depths: Tensor, cum_logprobs: Tensor, other: Nodes, max_depth: int
) -> Nodes:
    """Returns the nodes of both trees.

    Where both have the same path, with probabilities p and q, the first tree's node gets p + q * (1 - p), and the
    second tree's node becomes padding.
    """
    other_tokens, other_parents, other_depths, other_logprobs = other
    alike = (
        (tokens[:, :, None] == other_tokens[:, None])
        & (depths[:, :, None] == other_depths[:, None])
        & ((cum_logprobs > PADDING)[:, :, None] & (other_logprobs > PADDING)[:, None])
    )
    # Two nodes are the same path when their ancestors are alike at every depth.
    ancestors = mark_ancestors(parents, max_depth).float()
    other_ancestors = mark_ancestors(other_parents, max_depth).float()
    same = alike & (ancestors @ alike.float() @ other_ancestors.mT > depths[:, :, None])
    shared, match = same.max(dim=1)
    # Each node of `other` maps to its match in this tree, or else to a new index after this tree's nodes.
    new_indices = torch.where(shared, match, tokens.shape[1] + torch.arange(match.shape[1], device=match.device))

    other_probs = (same * other_logprobs.exp()[:, None]).amax(dim=2)
    cum_logprobs = torch.logaddexp(cum_logprobs, (other_probs * -cum_logprobs.expm1()).log())
    cum_logprobs = torch.cat([cum_logprobs, other_logprobs.masked_fill(shared, PADDING)], dim=1)
    parents = torch.cat([parents, new_indices.gather(1, other_parents)], dim=1)
    # Rounding may put a child slightly above its parent, and `best_nodes` could then keep it without that parent.
    cum_logprobs = torch.where(mark_ancestors(parents, max_depth), cum_logprobs[:, None], 0.0).amin(dim=2)
    tokens = torch.cat([tokens, other_tokens], dim=1)
    depths = torch.cat([depths, other_depths], dim=1)
    return tokens, parents, depths, cum_logprobs
