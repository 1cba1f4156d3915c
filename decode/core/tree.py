"""Holds a batch of draft trees as tensors whose shapes never depend on their contents."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.core.plain_data import map_tensors
from spec_common.errors import require
from spec_common.typed_config import Positive, config
from spec_kernels.dispatch import can_read
from spec_kernels.inference.tree.budget import likeliest_first
from spec_kernels.inference.tree.tree_ops import PADDING, Nodes, best_nodes, mark_ancestors, merge_trees, rank_nodes

MAX_DEPTH = 64
MAX_NODES = 256


@config(frozen=True, prefix="The tree's ")
class TreeShape:
    """Limits the size of the tree that is drafted in each step.

    Args:
        depth: The maximum number of draft tokens that one step can accept.
        top_k: The maximum number of children of a node. 1 gives a chain. A head that must run again for each node
            that it expands also expands only this many nodes at each depth.
        tokens: How many draft tokens the target verifies in a step.
    """

    depth: Positive[int] = 6
    top_k: Positive[int] = 8
    tokens: Positive[int] = 47

    def __post_init__(self) -> None:
        require(
            self.depth <= MAX_DEPTH,
            f"A draft of depth {self.depth} is longer than the {MAX_DEPTH} that the engine allows. "
            "Lower max_draft_len (tree.depth in a recipe).",
        )
        require(
            self.depth <= self.tokens < MAX_NODES,
            f"A tree of depth {self.depth} can have {self.depth} to {MAX_NODES - 1} draft tokens, not "
            f"{self.tokens}. Change max_total_draft_tokens (tree.tokens in a recipe).",
        )
        require(
            self.top_k <= self.tokens,
            f"A node cannot have {self.top_k} children in a tree of {self.tokens} draft tokens. "
            "Lower dynamic_tree_max_topK (tree.top_k in a recipe).",
        )

    def depth_for(self, size: int) -> int:
        """Returns how deep to draft when only `size` nodes will be verified. The best of them may be one chain."""
        return min(self.depth, size - 1)


@dataclass(frozen=True)
class Tree:
    """Holds one draft tree for each request.

    Node 0 is the root, which is the request's last emitted token, and is its own parent. Parents precede children.
    """

    tokens: Tensor  # [B, N] int64
    parents: Tensor  # [B, N] int64
    depths: Tensor  # [B, N] int64
    cum_logprobs: Tensor  # [B, N] float32: the estimated logprob of being accepted; PADDING marks a padding node
    max_depth: int
    # [B, N, V] float32: the distribution from which each node's children were sampled, in their order and without
    # replacement. None if they were chosen in any other way, or pruned since.
    draft_probs: Tensor | None = None

    @classmethod
    def root(cls, tokens: Tensor) -> "Tree":
        """Returns the tree of plain decoding, which has only the roots `tokens` [B]."""
        zeros = tokens.new_zeros((len(tokens), 1))
        return cls(tokens[:, None], zeros, zeros, zeros.float(), 0)

    @classmethod
    def chain(cls, tokens: Tensor, scores: Tensor) -> "Tree":
        """Returns a chain, from tokens and cumulative logprobs [B, N] that begin with the root."""
        depths = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return cls(tokens, (depths - 1).clamp(min=0), depths, scores, tokens.shape[1] - 1)

    @property
    def size(self) -> int:
        return self.tokens.shape[1]

    @property
    def valid(self) -> Tensor:
        return self.cum_logprobs > PADDING

    @property
    def nodes(self) -> Nodes:
        return self.tokens, self.parents, self.depths, self.cum_logprobs

    @cached_property
    def ancestors(self) -> Tensor:
        """Returns a mask [B, N, N] whose row n marks node n and its ancestors."""
        return mark_ancestors(self.parents, self.max_depth)

    @property
    def ranks(self) -> Tensor:
        """Returns each node's rank [B, N]. `best(size)` keeps the nodes that rank below `size`."""
        return rank_nodes(self.cum_logprobs)

    def without_broken_scores(self) -> "Tree":
        """Turns the first node whose score is NaN or +inf into padding, along with the nodes that follow it.

        Such a score cannot be ranked, so pruning could keep a child without its parent. The root always stays.
        """
        if can_read(self.cum_logprobs) and self.cum_logprobs.max().item() < math.inf:
            return self
        usable = (self.cum_logprobs < math.inf).cumprod(dim=1).bool()
        scores = torch.where(usable, self.cum_logprobs, PADDING)
        scores[:, 0].zero_()
        return replace(self, cum_logprobs=scores)

    def best(self, size: int) -> "Tree":
        """Keeps the `size` likeliest nodes. Pruning drops `draft_probs`, which the survivors no longer follow."""
        if size >= self.size:
            return self
        return Tree(*best_nodes(*self.nodes, size), min(self.max_depth, size - 1))

    def likeliest_first(self, counts: Tensor) -> "Tree":
        """Keeps each request's `counts` [B] likeliest nodes, in that order. A CPU's trees also get narrower."""
        size = max(counts.tolist()) if can_read(counts) else self.size
        return Tree(*likeliest_first(*self.nodes, counts, size), min(self.max_depth, size - 1))

    def of_first(self, batch_size: int) -> "Tree":
        """Returns the trees of the first requests."""
        return map_tensors(lambda field: field[:batch_size], self)

    def below_roots(self, roots: Tensor) -> "Tree":
        """Returns a larger batch, which begins with a tree of only the root for each of `roots` [P]."""
        above = (0, 0, len(roots), 0)
        tokens, parents, depths = (F.pad(field, above) for field in (self.tokens, self.parents, self.depths))
        tokens[: len(roots), 0] = roots
        depths[: len(roots), 1:].fill_(1)
        scores = F.pad(self.cum_logprobs, above)
        scores[: len(roots), 1:].fill_(PADDING)
        draft_probs = None if self.draft_probs is None else F.pad(self.draft_probs, (0, 0, *above))
        return Tree(tokens, parents, depths, scores, self.max_depth, draft_probs)

    def merge(self, other: "Tree") -> "Tree":
        """Returns a tree with every path of both trees once, and without `draft_probs`.

        A path that is in both gets the probability 1 - (1 - p) * (1 - q), as if the two were independent.
        """
        max_depth = max(self.max_depth, other.max_depth)
        return Tree(*merge_trees(*self.nodes, other.nodes, max_depth), max_depth)


def at_nodes(values: Tensor, nodes: Tensor) -> Tensor:
    """Gathers [B, F, W] from `values` [B, N, W] at `nodes` [B, F]. `take_along_dim` would take three operations."""
    return values.gather(1, nodes[:, :, None].expand(-1, -1, values.shape[2]))
