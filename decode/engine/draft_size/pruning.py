"""Prunes the draft nodes whose expected gain is below their verification cost. This is the draft-size policy on a CPU.

A CPU pays for every row of a pass, and can read a draft at no cost before it verifies it. So a confident draft is
verified deeply, and a doubtful one hardly at all. Costs are in units of a plain decode step of the same batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from decode.core.tree import Tree
from decode.engine.draft_size.policy import DRAFT_COST, RECENT_DECAY, AdaptiveDraftSize, BatchBucketStats

CALIBRATION_DECAY = 0.99  # the share of its weight that a past step keeps in the calibration after each step
CALIBRATION_PRIOR = 8.0  # The calibration starts as if this many tokens had been both predicted and accepted.
MIN_CALIBRATION_TOKENS = 1.0  # Neither count decays below this, so their ratio stays finite and positive.
DRAFTING_COST = 2 * DRAFT_COST  # the assumed cost of making the draft, however much of it is verified


@dataclass
class PrunedStep:
    """Holds what `prune` predicted about the step under way, until `record` compares it with the outcome."""

    cost: float
    predicted_tokens: float  # the draft tokens that the whole batch should accept, by the drafter's probabilities


class CostAwarePruning(AdaptiveDraftSize):
    """Either pauses speculation, or makes the whole draft and verifies only its most likely nodes.

    The bandit of the base class makes the first choice, between two arms. `prune` then chooses the number of nodes.
    """

    def __init__(self, size: int, pass_cost: Callable[[int], float], limit: Callable[[int], int] | None = None) -> None:
        super().__init__(size, pass_cost, limit, sizes=[1, size])
        self.costs_by_size = cache(self._costs_by_size)
        self.pruned_step: PrunedStep | None = None
        self.mean_costs: dict[int, float] = {}  # a moving average over pruned steps, for each bucket of batch sizes
        # The calibration is accepted_tokens / predicted_tokens. It corrects a drafter that is over- or underconfident.
        self.accepted_tokens = CALIBRATION_PRIOR
        self.predicted_tokens = CALIBRATION_PRIOR

    def min_node_probability(self, batch_size: int) -> float:
        """Returns the p at which a node breaks even: p * calibration = rate * (cost of a node + DRAFT_COST)."""
        costs = self.costs_by_size(batch_size)
        node_cost = (costs[-1] - costs[0]) / (self.size - 1)
        return self._rate(batch_size) * (node_cost + DRAFT_COST) * self.predicted_tokens / self.accepted_tokens

    def prune(self, tree: Tree) -> Tree:
        """Keeps the n most likely nodes of each tree, for the n that maximises gain(n) - rate * cost(n).

        gain(n) is the sum of min(p * calibration, 1) over those nodes, averaged over the batch, where p is the draft
        probability of a node's path. rate * cost(n) is the tokens that later steps would give in the same time.
        """
        sorted_logprobs = -np.sort(-tree.cum_logprobs.numpy(), axis=1)
        probs = np.exp(sorted_logprobs)
        batch_size = len(probs)
        calibration = self.accepted_tokens / self.predicted_tokens
        gains = np.minimum(probs * calibration, 1).mean(0).cumsum()
        costs = self.costs_by_size(batch_size)[: tree.size]
        size = 1 + int((gains - self._rate(batch_size) * costs).argmax())
        if tree.draft_probs is not None:  # Keeping samples only when they are likely would bias rejection sampling.
            size = tree.size
        self.pruned_step = PrunedStep(float(costs[size - 1]), float(probs[:, 1:size].sum()))
        return tree.best(size)

    def record(self, size: int, seconds: float, ranks: Sequence[Sequence[int]]) -> None:
        super().record(size, seconds, ranks)
        step = self.pruned_step
        if step is None:
            return
        self.pruned_step = None
        batch_size = len(ranks)
        mean_cost = self._mean_cost(batch_size)
        self.mean_costs[self._bucket_key(batch_size)] = mean_cost + (step.cost - mean_cost) * (1 - RECENT_DECAY)
        accepted = sum(len(path) - 1 for path in ranks)
        self.accepted_tokens = _decayed_sum(self.accepted_tokens, accepted)
        self.predicted_tokens = _decayed_sum(self.predicted_tokens, step.predicted_tokens)

    # Pruned steps differ in size, so the bandit times the ratio of a step's real cost to its modelled cost.

    def _initial_costs(self, batch_size: int) -> list[float]:
        return [1.0, 1.0]

    def _record_time(self, bucket: BatchBucketStats, index: int, seconds: float) -> None:
        modelled_cost = self.pruned_step.cost if self.pruned_step else 1
        super()._record_time(bucket, index, seconds / modelled_cost)

    def _costs(self, batch_size: int) -> list[float]:
        plain_cost, drafting_ratio = self._bucket(batch_size).costs
        return [plain_cost, drafting_ratio * self._mean_cost(batch_size)]

    def _mean_cost(self, batch_size: int) -> float:
        """Returns the modelled cost of recent pruned steps. Before the first, it is that of a tree of two nodes."""
        return self.mean_costs.get(self._bucket_key(batch_size)) or float(self.costs_by_size(batch_size)[1])

    def _rate(self, batch_size: int) -> float:
        """Returns the tokens per request and unit of cost: (1 + recent gain) / mean cost, or plain decoding's 1."""
        return max(1.0, (1 + self.gains[0].recent) / self._mean_cost(batch_size))

    def _costs_by_size(self, batch_size: int) -> np.ndarray:
        """Returns cost(n) = pass_cost(batch_size * n) / pass_cost(batch_size) + DRAFTING_COST, for n from 1."""
        passes = np.array([self.pass_cost(batch_size * size) for size in range(1, self.size + 1)])
        return passes / passes[0] + DRAFTING_COST


def _decayed_sum(total: float, tokens: float) -> float:
    return max(MIN_CALIBRATION_TOKENS, total * CALIBRATION_DECAY + tokens)
