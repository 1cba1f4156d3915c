"""The pace of a CPU, which pays for every row of a pass, and can look at a draft before it verifies it.

A sure draft is verified far, and a doubtful one hardly at all. Costs are counted in plain steps of the same batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from decode.core.tree import Tree
from decode.engine.draft_size.policy import DRAFT_COST, MEMORY, AdaptiveDraftSize, BatchBucketStats

TRUST_MEMORY = 0.99


@dataclass
class PrunedStep:
    cost: float
    expected: float  # the draft tokens that the whole batch should accept, by the drafter's own scores


class CostAwarePruning(AdaptiveDraftSize):
    """Either rests, or takes the whole draft and keeps the nodes that pay for their rows."""

    def __init__(self, size: int, pass_cost: Callable[[int], float], limit: Callable[[int], int] | None = None) -> None:
        super().__init__(size, pass_cost, limit, sizes=[1, size])
        self.costs_by_size = cache(self._costs_by_size)
        self.latest: PrunedStep | None = None
        self.usual_cost: dict[int, float] = {}  # of recent trimmed steps, by the key of their load
        self.accepted = self.expected = 8.0  # their ratio corrects a drafter that is too sure, or too modest

    def min_node_probability(self, batch_size: int) -> float:
        costs = self.costs_by_size(batch_size)
        node = (costs[-1] - costs[0]) / (self.size - 1)
        return self._rate(batch_size) * (node + DRAFT_COST) * self.expected / self.accepted

    def prune(self, tree: Tree) -> Tree:
        chances = np.exp(-np.sort(-tree.cum_logprobs.numpy(), axis=1))
        gains = np.minimum(chances * (self.accepted / self.expected), 1).mean(0).cumsum()
        costs = self.costs_by_size(len(chances))[: tree.size]
        # The time of a node could have gone to later steps, which give tokens at the usual rate.
        size = 1 + int((gains - self._rate(len(chances)) * costs).argmax())
        if tree.draft_probs is not None:  # to keep samples only when they are likely would bias rejection sampling
            size = tree.size
        self.latest = PrunedStep(float(costs[size - 1]), float(chances[:, 1:size].sum()))
        return tree.best(size)

    def record(self, size: int, seconds: float, ranks: Sequence[Sequence[int]]) -> None:
        super().record(size, seconds, ranks)
        if step := self.latest:
            usual = self._usual_cost(len(ranks))
            self.usual_cost[self._key(len(ranks))] = usual + (step.cost - usual) * (1 - MEMORY)
            self.accepted = max(1.0, self.accepted * TRUST_MEMORY + sum(len(path) - 1 for path in ranks))
            self.expected = max(1.0, self.expected * TRUST_MEMORY + step.expected)
        self.latest = None

    # Drafting steps differ in size, so what is timed is how far they are from their modelled cost.
    def _guesses(self, batch_size: int) -> list[float]:
        return [1.0, 1.0]

    def _time(self, load: BatchBucketStats, level: int, seconds: float) -> None:
        super()._time(load, level, seconds / (self.latest.cost if self.latest else 1))

    def _costs(self, batch_size: int) -> list[float]:
        resting, drafting = self._load(batch_size).costs
        return [resting, drafting * self._usual_cost(batch_size)]

    def _usual_cost(self, batch_size: int) -> float:
        return self.usual_cost.get(self._key(batch_size)) or float(self.costs_by_size(batch_size)[1])

    def _rate(self, batch_size: int) -> float:
        """Tokens for each request in the time of a plain step. Resting gives one."""
        return max(1.0, (1 + self.gains[0].recent) / self._usual_cost(batch_size))

    def _costs_by_size(self, batch_size: int) -> np.ndarray:
        passes = np.array([self.pass_cost(batch_size * size) for size in range(1, self.size + 1)])
        return passes / passes[0] + 2 * DRAFT_COST
