"""Chooses the fixed ranks that `tree.static` drafts."""

from collections import Counter
from dataclasses import replace

from decode.batch import Batch
from decode.core.tree import Tree, TreeShape
from decode.drafters.base import Committed
from decode.drafters.head.drafter import HeadDrafter
from decode.eval.replay import Replay
from heads import Head


def accepted_paths(replay: Replay, head: Head, shape: TreeShape) -> Counter[tuple[int, ...]]:
    """How often each path of ranks is accepted, in a tree some times wider than `shape`."""
    counter = _RankCounter(head, replace(shape, tokens=max(shape.tokens, min(4 * shape.tokens, 128))))
    replay.steps(counter)
    return counter.paths


def static_tree(accepted: Counter[tuple[int, ...]], size: int) -> list[list[int]]:
    """The paths that are accepted most often, as Medusa chooses its tree."""
    # A path is counted with all its beginnings, and those win ties, so the choice is a tree.
    paths = sorted(accepted, key=lambda path: (-accepted[path], len(path), path))
    return [list(path) for path in paths[:size]] or [[0]]


class _RankCounter(HeadDrafter):
    def __init__(self, head: Head, shape: TreeShape) -> None:
        super().__init__(head, shape)
        self.paths: Counter[tuple[int, ...]] = Counter()
        self.tree: Tree | None = None

    def propose(self, batch: Batch) -> Tree:
        self.tree = super().propose(batch)
        return self.tree

    def extend(self, batch: Batch, committed: Committed) -> None:
        super().extend(batch, committed)
        tree, self.tree = self.tree, None
        if tree is None:  # a prompt
            return
        fields = (tree.tokens, tree.parents, committed.next_tokens, committed.lengths)
        for tokens, parents, emitted, length in zip(*(field.tolist() for field in fields), strict=True):
            node, ranks = 0, []
            for token in emitted[: length - 1]:
                children = [child for child in range(1, tree.size) if parents[child] == node]  # best first
                ranks.append([tokens[child] for child in children].index(token))
                node = children[ranks[-1]]
                self.paths[tuple(ranks)] += 1
