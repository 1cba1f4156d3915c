"""Grows a draft tree a depth at a time, and chooses which children become its nodes.

The children of a depth come as [B, F * top_k]: for each of the F nodes that were expanded, its likeliest tokens in
order. A builder keeps some of them, with those to expand next in front.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor

from decode.batch import DraftBatch
from decode.core.tree import Tree, TreeShape, at_nodes
from spec_common.errors import require
from spec_kernels import Noise
from spec_kernels.inference.layers.draft_network import DraftPlan, NativeDrafter
from spec_kernels.inference.tree.tree_ops import PADDING

RankPath = Sequence[int]  # (0, 2) is the likeliest first token, and after it the third likeliest.


class TreeBuilder(Protocol):
    shape: TreeShape
    widths: list[int]  # F for each depth from 2
    keeps_order: bool  # whether a node's children are always its likeliest tokens, in order, whatever their logprobs

    def to(self, device: torch.device) -> None: ...

    def keep(self, cum_logprobs: Tensor, depth: int) -> Tensor:
        """Returns the indices [B, N] of the children that become nodes."""


class DynamicTreeBuilder:
    """Expands the `width` likeliest nodes of each depth, as EAGLE-2 does.

    With a width of `shape.tokens`, no node of the best tree is missed. That is DDTree's best-first search, in fixed
    shapes.
    """

    def __init__(self, shape: TreeShape, width: int) -> None:
        self.shape = shape
        self.widths = [min(width, shape.top_k**depth) for depth in range(1, shape.depth)]
        self.keeps_order = shape.top_k == 1

    def to(self, device: torch.device) -> None:
        pass

    def keep(self, cum_logprobs: Tensor, depth: int) -> Tensor:
        return cum_logprobs.topk(min(self.shape.tokens, cum_logprobs.shape[1]), dim=1).indices


class StaticTreeBuilder:
    """Keeps the same paths of ranks in every step, as Medusa does."""

    def __init__(self, rank_paths: Sequence[RankPath]) -> None:
        paths = set(map(tuple, rank_paths))
        parents = {path[:-1] for path in paths}
        require(
            paths and all(path and min(path) >= 0 for path in paths) and parents <= paths | {()},
            "A static tree needs ranks from 0, and every path's parent. Correct the choices, or copy the head again.",
        )
        depth = max(map(len, paths))
        top_k = 1 + max(map(max, paths))
        self.shape = TreeShape(depth, top_k, max(len(paths), top_k))
        self.widths: list[int] = []
        self.kept: list[Tensor] = []
        self.keeps_order = True
        expanded: list[tuple[int, ...]] = [()]
        for _ in range(depth):
            children = (path for path in paths if path[:-1] in expanded)
            level = sorted(children, key=lambda path: (path not in parents, path))
            self.kept.append(torch.tensor([expanded.index(path[:-1]) * top_k + path[-1] for path in level]))
            for place, path in enumerate(level):
                follows_its_elder = path[-1] == 0 or (*path[:-1], path[-1] - 1) in level[:place]
                self.keeps_order = self.keeps_order and follows_its_elder
            expanded = [path for path in level if path in parents]
            if expanded:
                self.widths.append(len(expanded))

    def to(self, device: torch.device) -> None:
        self.kept = [indices.to(device) for indices in self.kept]

    def keep(self, cum_logprobs: Tensor, depth: int) -> Tensor:
        return self.kept[depth - 1].expand(len(cum_logprobs), -1)


class DraftSteps(Protocol):
    """Runs a drafter on the frontier: the nodes that are expanded next. It begins as the root alone."""

    def logits(self, depth: int) -> Tensor:
        """Returns logits [B, F, Vd] for the frontier's children, or [B, 1, Vd] if they are alike for all its nodes."""

    def top_drafts(self, logits: Tensor, top_k: int, noise: Noise | None) -> tuple[Tensor, Tensor]:
        """Returns the logprobs and the draft ids [B, F, top_k] of the likeliest children, from the latest logits."""

    def advance(self, parents: Tensor, tokens: Tensor, depth: int) -> None:
        """Makes `tokens` [B, F] of that depth the frontier. Their `parents` [B, F] index the one before."""


def frontier_ancestors(ancestors: Tensor, parents: Tensor) -> Tensor:
    """Returns what a new frontier sees of all nodes expanded so far, [B, F, M + F], from the old one's [B, any, M]."""
    itself = torch.eye(parents.shape[1], dtype=torch.bool, device=parents.device).expand(len(parents), -1, -1)
    return torch.cat([at_nodes(ancestors, parents), itself], dim=2)


def plan_for(builder: TreeBuilder, batch: DraftBatch, **thresholds: float) -> DraftPlan:
    """Plans a tree for one step. What could not be among the verified nodes is left out."""
    shape = builder.shape
    widths = builder.widths[: shape.depth_for(batch.draft_size) - 1]
    if isinstance(builder, DynamicTreeBuilder):
        # A node at this depth that has a verified child leaves room for only so many others like it.
        widths = [min(width, batch.draft_size - 1 - depth) for depth, width in enumerate(widths, start=1)]
    return DraftPlan(top_k=shape.top_k, level_nodes=shape.tokens, widths=widths, **thresholds)


def grow_tree(
    steps: DraftSteps,
    builder: TreeBuilder,
    plan: DraftPlan,
    batch: DraftBatch,
    token_ids: Tensor,  # [Vd]: the target's id of each draft token
    sampled_vocab_size: int | None = None,  # If given, the tree gets `draft_probs` over a vocabulary of this size.
) -> Tree:
    """Drafts a tree for each request. This is the reference implementation of `grow_tree_natively`."""
    root = Tree.root(batch.last_token_ids)
    levels = [root.nodes]
    level_probs = []
    num_nodes = 1
    frontier_start = 0  # The frontier's nodes lie together, from this one on.
    frontier_logprobs = root.cum_logprobs
    # A verifier that wants draft probabilities does not share the noise. Without them, the likeliest tokens do best.
    is_noisy = sampled_vocab_size is not None or not batch.needs_draft_probs
    for depth, width in enumerate([*plan.widths, 0], start=1):
        logits = steps.logits(depth)
        if sampled_vocab_size:
            probs = batch.sampler.probs(logits.float()).expand(*frontier_logprobs.shape, -1)
            level_probs.append((frontier_start, probs))
        noise = batch.sampler.noise(batch.context_lens + depth, token_ids) if is_noisy else None
        logprobs, draft_ids = steps.top_drafts(logits, plan.top_k, noise)

        children = frontier_logprobs[:, :, None] + logprobs
        kept = builder.keep(children.flatten(1), depth)
        tokens = token_ids[draft_ids.expand_as(children).flatten(1).gather(1, kept)]
        parents = kept // plan.top_k
        cum_logprobs = children.flatten(1).gather(1, kept)
        if plan.min_total_probability:
            cum_logprobs[_has_ended(frontier_logprobs, plan)] = PADDING
        levels.append((tokens, frontier_start + parents, torch.full_like(tokens, depth), cum_logprobs))
        if not width or _is_too_unlikely(cum_logprobs, width, plan):
            break

        steps.advance(parents[:, :width], tokens[:, :width], depth)
        frontier_start = num_nodes
        frontier_logprobs = cum_logprobs[:, :width]
        num_nodes += tokens.shape[1]

    tokens, parents, depths, cum_logprobs = (torch.cat(field, dim=1) for field in zip(*levels, strict=True))
    draft_probs = None
    if sampled_vocab_size:
        draft_probs = cum_logprobs.new_zeros(*tokens.shape, sampled_vocab_size)
        for start, probs in level_probs:
            draft_probs[:, start : start + probs.shape[1]].scatter_add_(2, token_ids.expand_as(probs), probs)
    return Tree(tokens, parents, depths, cum_logprobs, len(levels) - 1, draft_probs)


def grow_tree_natively(native: NativeDrafter, plan: DraftPlan, batch: DraftBatch) -> Tree:
    """Drafts a dynamic tree without draft probabilities, in one call into C."""
    sampler = batch.sampler
    is_noisy = not sampler.greedy and not batch.needs_draft_probs
    temperatures = sampler.temperatures if is_noisy else None
    seeds = sampler.seeds if is_noisy else None
    requests = batch.page_table, batch.context_lens, batch.rows
    return Tree(*native.draft(*requests, batch.last_token_ids, plan, temperatures, seeds))


def _has_ended(frontier_logprobs: Tensor, plan: DraftPlan) -> Tensor:
    """Tells for each request whether its frontier [B, F] is too unlikely to have children."""
    return frontier_logprobs.exp().sum(dim=1) < plan.min_total_probability


def _is_too_unlikely(cum_logprobs: Tensor, width: int, plan: DraftPlan) -> bool:
    """Reads a depth's nodes [B, N] on the host, which is why only a CPU's plans have thresholds."""
    if plan.min_total_probability and _has_ended(cum_logprobs[:, :width], plan).all():
        return True
    if not plan.min_best_probability:
        return False
    return fmean(math.exp(max(row)) for row in cum_logprobs.tolist()) < plan.min_best_probability
