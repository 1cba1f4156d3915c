"""Chooses the paths that `tree.static` drafts. They list top-k ranks: [0, 2] is the best token's third child."""

from collections import Counter
from dataclasses import replace

from decode.batch import Batch, DraftBatch
from decode.core.tree import Tree, TreeShape
from decode.drafters.base import Committed
from decode.drafters.head.drafter import HeadDrafter
from decode.eval.replay import Replay
from heads import Head

# Paths are counted in a tree that has this many times the tokens of the wanted one, up to a limit.
SEARCH_FACTOR = 4
MAX_SEARCH_TOKENS = 128


def accepted_paths(replay: Replay, head: Head, shape: TreeShape) -> Counter[tuple[int, ...]]:
    """Counts how often each path is accepted, in a dynamic tree that is larger than `shape`."""
    search_tokens = max(shape.tokens, min(SEARCH_FACTOR * shape.tokens, MAX_SEARCH_TOKENS))
    counter = _RankCounter(head, replace(shape, tokens=search_tokens))
    replay.steps(counter)
    return counter.paths


def static_tree(accepted: Counter[tuple[int, ...]], size: int) -> list[list[int]]:
    """Returns the `size` paths that are accepted most often, which is how Medusa chooses its tree."""
    # A prefix is accepted at least as often as its path and wins ties, so the chosen paths form a tree.
    paths = sorted(accepted, key=lambda path: (-accepted[path], len(path), path))
    return [list(path) for path in paths[:size]] or [[0]]


class _RankCounter(HeadDrafter):
    """Drafts as usual, and counts the path to every accepted node."""

    def __init__(self, head: Head, shape: TreeShape) -> None:
        super().__init__(head, shape)
        self.paths: Counter[tuple[int, ...]] = Counter()
        self.tree: Tree | None = None

    def propose(self, batch: DraftBatch) -> Tree:
        self.tree = super().propose(batch)
        return self.tree

    def extend(self, batch: Batch, committed: Committed) -> None:
        super().extend(batch, committed)
        tree = self.tree
        self.tree = None
        if tree is None:  # a prefill
            return
        packing = committed.packing
        decoding = slice(-len(tree.tokens), None)  # The prompts of a step come first.
        fields = (tree.tokens, tree.parents, packing.unpack(committed.next_tokens)[decoding], packing.counts[decoding])
        for tokens, parents, emitted, length in zip(*(field.tolist() for field in fields), strict=True):
            node = 0
            ranks = []
            for token in emitted[: length - 1]:
                children = [child for child in range(1, tree.size) if parents[child] == node]  # best first
                ranks.append([tokens[child] for child in children].index(token))
                node = children[ranks[-1]]
                self.paths[tuple(ranks)] += 1
