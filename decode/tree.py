"""A batch of draft trees, as tensors whose shapes never depend on their contents."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from heads.errors import require, require_positive

MAX_DEPTH = 64
MAX_NODES = 256
PADDING = -torch.inf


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
    scores: Tensor  # [B, N] float32: log of the estimated chance of being accepted; PADDING marks no node
    max_depth: int
    # [B, N, V] float32: the distribution from which each node's children were sampled, in their order and without
    # replacement. None if they were chosen in any other way, or pruned since.
    proposals: Tensor | None = None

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
        return self.scores > PADDING

    @cached_property
    def ancestors(self) -> Tensor:
        """[B, N, N] bool: row n marks node n and the nodes above it."""
        lineage = [torch.arange(self.size, device=self.tokens.device).expand_as(self.tokens)]
        for _ in range(self.max_depth):
            lineage.append(self.parents.gather(1, lineage[-1]))
        marks = self.tokens.new_zeros((*self.tokens.shape, self.size), dtype=torch.bool)
        return marks.scatter_(2, torch.stack(lineage, dim=2), True)

    @property
    def ranks(self) -> Tensor:
        """[B, N]: `best(size)` keeps the nodes that rank below `size`."""
        return self.scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1)

    def best(self, size: int) -> "Tree":
        """The `size` likeliest nodes. No child outscores its parent and ties go to the earlier: a tree.

        Pruning drops `proposals`: the samples that survive it no longer follow them.
        """
        if size >= self.size:
            return self
        kept = self.scores.argsort(dim=1, descending=True, stable=True)[:, :size].sort(dim=1).values
        tokens, parents, depths, scores = (
            x.gather(1, kept) for x in (self.tokens, self.parents, self.depths, self.scores)
        )
        return Tree(tokens, torch.searchsorted(kept, parents), depths, scores, min(self.max_depth, size - 1))

    def merge(self, other: "Tree") -> "Tree":
        """Every path of both trees, once. A path that both propose counts as two independent chances. No proposals."""
        alike = (
            (self.tokens[:, :, None] == other.tokens[:, None])
            & (self.depths[:, :, None] == other.depths[:, None])
            & (self.valid[:, :, None] & other.valid[:, None])
        )
        # Two nodes are the same path when their ancestors are alike at every depth.
        alike_depths = self.ancestors.float() @ alike.float() @ other.ancestors.float().mT
        same = alike & (alike_depths > self.depths[:, :, None])
        shared, twin = same.max(dim=1)
        # Where each node of `other` ends up: on its twin, or after this tree's nodes.
        homes = torch.where(shared, twin, self.size + torch.arange(other.size, device=twin.device))

        second_chance = (same * other.scores.exp()[:, None]).amax(dim=2)
        scores = torch.logaddexp(self.scores, (second_chance * -self.scores.expm1()).log())
        merged = Tree(
            torch.cat([self.tokens, other.tokens], dim=1),
            torch.cat([self.parents, homes.gather(1, other.parents)], dim=1),
            torch.cat([self.depths, other.depths], dim=1),
            torch.cat([scores, other.scores.masked_fill(shared, PADDING)], dim=1),
            max(self.max_depth, other.max_depth),
        )
        # Rounding may lift a child a hair above its parent, and `best` would then cut it loose.
        merged.scores.copy_(torch.where(merged.ancestors, merged.scores[:, None], 0.0).amin(dim=2))
        return merged
