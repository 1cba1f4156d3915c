"""Paths for the rules that accept more than the target's one choice at each node."""

from dataclasses import replace

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.tree import Tree
from decode.verify.base import VerifyOutput, follow
from spec_kernels.inference.tree.tree_ops import PADDING


def at_parents(tree: Tree, values: Tensor) -> Tensor:
    """[B, N]: from values [B, N, V], what each node's parent gives to its token."""
    rows = torch.arange(len(values), device=values.device)[:, None]
    return values[rows, tree.parents, tree.tokens]


def follow_to(batch: Batch, tree: Tree, last: Tensor, bonus: Tensor) -> VerifyOutput:
    """Emits the path down to node `last` [B, 1] and then `bonus` [B, 1], as far as stop ids and budgets let it."""
    on_path = tree.ancestors.take_along_dim(last[:, :, None], dim=1)[:, 0]
    # The nodes off the path land on depth 0, which is never read.
    by_depth = bonus.repeat(1, tree.max_depth + 2).scatter_(1, tree.depths * on_path, tree.tokens)
    path = replace(tree, cum_logprobs=tree.cum_logprobs.masked_fill(~on_path, PADDING))
    return follow(batch, path, by_depth.gather(1, tree.depths + 1))


def follow_longest(batch: Batch, tree: Tree, passed: Tensor, merits: Tensor, choices: Tensor) -> VerifyOutput:
    """The longest path of nodes that `passed`, and the choice at its end. All three are [B, N].

    Of equally long paths, the one with the highest sum of `merits` wins.
    """
    drafted = tree.depths > 0
    # What was drafted after a stop id must not make that path look longer.
    stops = drafted & (tree.tokens[:, :, None] == batch.stop_ids[:, None]).any(dim=2)
    failed = ~tree.valid | (drafted & (~passed | stops.gather(1, tree.parents)))
    depths = tree.depths.masked_fill((tree.ancestors & failed[:, None]).any(dim=2), -1)
    sums = torch.where(tree.ancestors & drafted[:, None], merits[:, None], 0).sum(dim=2)
    sums = torch.where(depths == depths.amax(dim=1, keepdim=True), sums.nan_to_num(), -torch.inf)
    last = sums.argmax(dim=1, keepdim=True)
    return follow_to(batch, tree, last, choices.gather(1, last))
