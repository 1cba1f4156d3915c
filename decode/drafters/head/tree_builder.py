"""Which of a head's guesses become nodes of the tree. A tree grows a depth at a time.

The children of a depth come as [B, F * top_k]: for each of the F nodes that were expanded, its best
guesses in order. A growth keeps some of them, with those to expand next in front.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from decode.core.tree import TreeShape
from spec_common.errors import require

RankPath = Sequence[int]  # (0, 2) is the best first token, and after it the third best


class TreeBuilder(Protocol):
    shape: TreeShape
    widths: list[int]  # F for each depth from 2
    keeps_order: bool  # whether a node's children are always its first guesses, in order, whatever their scores

    def to(self, device: torch.device) -> None: ...

    def keep(self, scores: Tensor, depth: int) -> Tensor:
        """Indices [B, N] among the children, from their scores."""


class DynamicTreeBuilder:
    """EAGLE-2's: expands the `width` likeliest nodes of each depth.

    With a width of `shape.tokens` no node of the best tree is missed. That is DDTree's best-first
    search, in fixed shapes.
    """

    def __init__(self, shape: TreeShape, width: int) -> None:
        self.shape, self.widths = shape, [min(width, shape.top_k**depth) for depth in range(1, shape.depth)]
        self.keeps_order = shape.top_k == 1

    def to(self, device: torch.device) -> None:
        pass

    def keep(self, scores: Tensor, depth: int) -> Tensor:
        return scores.topk(min(self.shape.tokens, scores.shape[1]), dim=1).indices


class StaticTreeBuilder:
    """Medusa's: the same ranks in every step."""

    def __init__(self, rank_paths: Sequence[RankPath]) -> None:
        paths = set(map(tuple, rank_paths))
        parents = {path[:-1] for path in paths}
        require(
            paths and all(path and min(path) >= 0 for path in paths) and parents <= paths | {()},
            "A static tree needs ranks from 0, and every path's parent. Mend the choices, or copy the head again.",
        )
        depth, top_k = max(map(len, paths)), 1 + max(map(max, paths))
        self.shape = TreeShape(depth, top_k, max(len(paths), top_k))
        self.widths, self.kept, self.keeps_order = [], [], True
        expanded: list[tuple[int, ...]] = [()]
        for _ in range(depth):
            level = sorted((path for path in paths if path[:-1] in expanded), key=lambda p: (p not in parents, p))
            self.kept.append(torch.tensor([expanded.index(path[:-1]) * top_k + path[-1] for path in level]))
            self.keeps_order &= all(p[-1] == 0 or (*p[:-1], p[-1] - 1) in level[:n] for n, p in enumerate(level))
            if expanded := [path for path in level if path in parents]:
                self.widths.append(len(expanded))

    def to(self, device: torch.device) -> None:
        self.kept = [indices.to(device) for indices in self.kept]

    def keep(self, scores: Tensor, depth: int) -> Tensor:
        return self.kept[depth - 1].expand(len(scores), -1)
