"""Builds accepted paths for the verifiers that accept more than the target's one choice at each node."""

from dataclasses import replace

import torch
from torch import Tensor

from decode.batch import VerifyBatch
from decode.core.tree import Tree
from decode.verify.base import VerifyOutput, follow
from spec_kernels.inference.tree.tree_ops import PADDING


def at_parents(tree: Tree, values: Tensor) -> Tensor:
    """Returns [B, N]: for each node, the entry of its token in its parent's row of `values` [B, N, V]."""
    rows = torch.arange(len(values), device=values.device)[:, None]
    return values[rows, tree.parents, tree.tokens]


def follow_to(batch: VerifyBatch, tree: Tree, last: Tensor, bonus: Tensor) -> VerifyOutput:
    """Emits the path down to node `last` [B, 1] and then `bonus` [B, 1], up to a stop token or the length limit."""
    on_path = tree.ancestors.take_along_dim(last[:, :, None], dim=1)[:, 0]
    # The nodes off the path land on depth 0, which is never read.
    by_depth = bonus.repeat(1, tree.max_depth + 2).scatter_(1, tree.depths * on_path, tree.tokens)
    path = replace(tree, cum_logprobs=tree.cum_logprobs.masked_fill(~on_path, PADDING))
    return follow(batch, path, by_depth.gather(1, tree.depths + 1))


def follow_longest(batch: VerifyBatch, tree: Tree, passed: Tensor, scores: Tensor, choices: Tensor) -> VerifyOutput:
    """Emits the longest path of nodes that `passed`, and the token in `choices` at its end.

    Of equally long paths, the one with the highest sum of `scores` wins. All three tensors are [B, N].
    """
    is_draft = tree.depths > 0
    # Tokens that were drafted after a stop token must not make that path look longer.
    is_stop = is_draft & (tree.tokens[:, :, None] == batch.stop_ids[:, None]).any(dim=2)
    failed = ~tree.valid | (is_draft & (~passed | is_stop.gather(1, tree.parents)))
    path_failed = (tree.ancestors & failed[:, None]).any(dim=2)
    depths = tree.depths.masked_fill(path_failed, -1)
    path_scores = torch.where(tree.ancestors & is_draft[:, None], scores[:, None], 0).sum(dim=2)
    is_deepest = depths == depths.amax(dim=1, keepdim=True)
    last = torch.where(is_deepest, path_scores.nan_to_num(), -torch.inf).argmax(dim=1, keepdim=True)
    return follow_to(batch, tree, last, choices.gather(1, last))
