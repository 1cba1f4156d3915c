"""Prunes the draft nodes whose expected gain is below their verification cost. This is the draft-size policy on a CPU.

A CPU pays for every row of a pass, and can read a draft at no cost before it verifies it. So a confident draft is
verified deeply, and a doubtful one hardly at all. Costs are in units of a plain decode step of the same batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from torch import Tensor

from decode.core.staging import float_vector
from decode.engine.draft_size.budget import DraftOutcome, VerifyBudget
from decode.engine.draft_size.policy import DRAFT_COST, RECENT_DECAY, AdaptiveDraftSize
from decode.engine.token_budget import ScheduledStep

DRAFTING_COST = 2 * DRAFT_COST  # the assumed cost of making the draft, however much of it is verified
MIN_PERFECT_SPEED_UP = 1.15  # Where even drafts that are always right would gain less, none are tried.


class CostAwarePruning(AdaptiveDraftSize):
    """Either pauses speculation, or makes whole drafts and verifies only the nodes that repay their rows.

    The bandit of the base class makes the first choice, between two arms. The budget's costs make the second.
    """

    def __init__(self, size: int, pass_cost: Callable[[int], float], limit: Callable[[int], int] | None = None) -> None:
        super().__init__(size, pass_cost, limit, sizes=[1, size])
        self.mean_costs: dict[int, float] = {}  # a moving average over pruned steps, for each bucket of batch sizes

    def choose(self, batch_size: int) -> int:
        """A trial is expensive in a large batch, since the drafter must first catch up on every request."""
        perfect_speed_up = self.size / self._step_cost(batch_size, batch_size * (self.size - 1))
        return super().choose(batch_size) if perfect_speed_up >= MIN_PERFECT_SPEED_UP else 1

    def tree_size(self, batch_size: int, size: int) -> int:
        return self.max_size(batch_size)

    def min_node_probability(self, batch_size: int) -> float:
        """Returns the p at which a node breaks even: p * calibration = rate * (cost of a node + DRAFT_COST)."""
        full_cost = self._step_cost(batch_size, batch_size * (self.size - 1))
        node_cost = (full_cost - self._step_cost(batch_size, 0)) / (self.size - 1)
        return self._rate(batch_size) * (node_cost + DRAFT_COST) / self.calibration.shared_ratio

    def budget(self, step: ScheduledStep) -> VerifyBudget:
        """Prices n nodes at the tokens that the whole batch would get from later steps in the time that they take."""
        batch_size = len(step.decoding)
        seconds = _seconds_from(self.pass_cost, step.num_prompt_tokens + batch_size, step.num_draft_tokens + 1)
        tokens_per_second = batch_size * self._rate(batch_size) / self.pass_cost(batch_size)
        return replace(super().budget(step), costs=seconds * tokens_per_second)

    def record(self, size: int, seconds: float | None, outcomes: Sequence[DraftOutcome]) -> None:
        super().record(size, seconds, outcomes)
        if size > 1:
            batch_size = len(outcomes)
            mean_cost = self._mean_cost(batch_size)
            change = (self._modelled_cost(outcomes) - mean_cost) * (1 - RECENT_DECAY)
            self.mean_costs[self._bucket_key(batch_size)] = mean_cost + change

    # Pruned steps differ in size, so the bandit times the ratio of a step's real cost to its modelled cost.

    def _initial_costs(self, batch_size: int) -> list[float]:
        return [1.0, 1.0]

    def _comparable(self, seconds: float, size: int, outcomes: Sequence[DraftOutcome]) -> float:
        return seconds / self._modelled_cost(outcomes) if size > 1 else seconds

    def _costs(self, batch_size: int) -> list[float]:
        plain_cost, drafting_ratio = self._bucket(batch_size).costs
        return [plain_cost, drafting_ratio * self._mean_cost(batch_size)]

    def _mean_cost(self, batch_size: int) -> float:
        """Returns the modelled cost of recent pruned steps. Before the first, it is that of trees of two nodes."""
        return self.mean_costs.get(self._bucket_key(batch_size)) or self._step_cost(batch_size, batch_size)

    def _rate(self, batch_size: int) -> float:
        """Returns the tokens per request and unit of cost: (1 + recent gain) / mean cost, or plain decoding's 1."""
        return max(1.0, (1 + self.gains[0].recent) / self._mean_cost(batch_size))

    def _modelled_cost(self, outcomes: Sequence[DraftOutcome]) -> float:
        return self._step_cost(len(outcomes), sum(outcome.num_verified for outcome in outcomes))

    def _step_cost(self, batch_size: int, num_draft_tokens: int) -> float:
        return self.pass_cost(batch_size + num_draft_tokens) / self.pass_cost(batch_size) + DRAFTING_COST


@lru_cache(maxsize=64)
def _seconds_from(pass_cost: Callable[[int], float], first_rows: int, count: int) -> Tensor:
    """Returns the time of a pass at each of `count` numbers of rows."""
    return float_vector(map(pass_cost, range(first_rows, first_rows + count)))
