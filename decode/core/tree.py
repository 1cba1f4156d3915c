"""A batch of draft trees, as tensors whose shapes never depend on their contents."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from spec_common.errors import require, require_positive
from spec_kernels.dispatch import can_read
from spec_kernels.inference.tree.tree_ops import PADDING, Nodes, best_nodes, mark_ancestors, merge_trees, rank_nodes

MAX_DEPTH = 64
MAX_NODES = 256


@dataclass(frozen=True)
class TreeShape:
    """How much is drafted in a step.

    Args:
        depth: The most draft tokens that one step can accept.
        top_k: The most children of a node. 1 gives a chain. A head that must run again for each node that it
            expands also expands only this many at each depth.
        tokens: How many draft tokens the target verifies in a step.
    """

    depth: int = 6
    top_k: int = 8
    tokens: int = 47

    def __post_init__(self) -> None:
        require_positive(self, "depth", "top_k", "tokens", prefix="The tree's ")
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
        """How deep to draft when only `size` nodes will be verified. The deepest levels would be cut away."""
        return min(self.depth, size - 1, math.ceil(self.depth * math.sqrt((size - 1) / self.tokens)))


@dataclass(frozen=True)
class Tree:
    """Node 0 is the root, a request's last emitted token, and is its own parent. Parents precede children."""

    tokens: Tensor  # [B, N] int64
    parents: Tensor  # [B, N] int64
    depths: Tensor  # [B, N] int64
    cum_logprobs: Tensor  # [B, N] float32: log of the estimated chance of being accepted; PADDING marks no node
    max_depth: int
    # [B, N, V] float32: the distribution from which each node's children were sampled, in their order and without
    # replacement. None if they were chosen in any other way, or pruned since.
    draft_probs: Tensor | None = None

    @classmethod
    def root(cls, tokens: Tensor) -> "Tree":
        """The tree of plain decoding, from tokens [B]."""
        zeros = tokens.new_zeros((len(tokens), 1))
        return cls(tokens[:, None], zeros, zeros, zeros.float(), 0)

    @classmethod
    def chain(cls, tokens: Tensor, scores: Tensor) -> "Tree":
        """From tokens and scores [B, N] that begin with the root."""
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
        """[B, N, N] bool: row n marks node n and the nodes above it."""
        return mark_ancestors(self.parents, self.max_depth)

    @property
    def ranks(self) -> Tensor:
        """[B, N]: `best(size)` keeps the nodes that rank below `size`."""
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
        """The `size` likeliest nodes. Pruning drops `draft_probs`: the samples that survive it no longer follow them."""
        return self if size >= self.size else Tree(*best_nodes(*self.nodes, size), min(self.max_depth, size - 1))

    def merge(self, other: "Tree") -> "Tree":
        """Every path of both trees, once. A path that both propose counts as two independent chances. No proposals."""
        max_depth = max(self.max_depth, other.max_depth)
        return Tree(*merge_trees(*self.nodes, other.nodes, max_depth), max_depth)


def at_nodes(values: Tensor, nodes: Tensor) -> Tensor:
    """[B, F, W], from `values` [B, N, W] and `nodes` [B, F]. `take_along_dim` would take three operations."""
    return values.gather(1, nodes[:, :, None].expand(-1, -1, values.shape[2]))
