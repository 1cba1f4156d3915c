"""Chooses the draft size that gives the most tokens per second. Size 1, the root alone, pauses speculation."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import median_low

from decode.engine.draft_size.budget import Calibration, DraftOutcome, VerifyBudget
from decode.engine.token_budget import ScheduledStep

# These set the objective.
PLAIN_DECODING_MARGIN = 1.03  # A draft must beat plain decoding by this factor, since the drafter also prefills.
MIN_SIZE_RATIO = 1.2  # A power of two is a candidate only if the full size is more than this many times as large.
DRAFT_COST = 0.07  # a first guess at what each doubling of the tree costs the drafter, in plain steps
SMALL_TREE = 4  # Where the batch verifies at most half this size on average, no request drafts more than this.

# These set the estimates of acceptance.
RECENT_DECAY = 0.97  # the share of its weight that a past step keeps after each step
LONG_RUN_DECAY = 0.99  # the same for the long-run average, in which only the steps that drafted count
PRIOR_GAIN = 0.35  # the tokens that each larger size is assumed to add, before any are counted
PRIOR_WEIGHT = 8  # how many observations that assumption counts as
MIN_RECENT_WEIGHT = 3.0  # After a long pause, one observation still does not replace the recent average.

# These set the estimates of cost.
COST_WINDOW = 7  # the latest timings of a size, whose median is its cost
BASELINE_WINDOW = 8  # the latest timings of the size in use, whose median is the baseline
MIN_BASELINE_STEPS = 2  # No trial is run until the baseline has this many timings.
STEPS_TO_BECOME_BASELINE = 3  # A size becomes the baseline once it has run this many steps in a row.
BUCKETS_PER_DOUBLING = 2  # Batch sizes share their timings in buckets that are a factor of sqrt(2) apart.
MIN_TRIAL_COST_RATIO = 0.7  # A trial counts as no cheaper than this share of its size's estimated cost.

# These set the exploration.
TRIAL_TIME_SHARE = 0.01  # the share of the time that may be lost to trials of sizes that look worse
MIN_TRIAL_LOSS = 0.05  # A trial is assumed to waste at least this share of its time, so that near ties are not free.


class DraftSizePolicy:
    """Decides how much is drafted. This base class drafts as much as `limit` allows for the batch size."""

    has_budget = False  # whether the nodes are shared out over the batch, so that the token budget may cut their number

    def __init__(self, size: int, limit: Callable[[int], int] | None = None) -> None:
        """`size` is the drafter's full tree, and `limit` gives the max draft tokens for a batch size."""
        self.size = size
        self.limit = limit

    def max_size(self, batch_size: int) -> int:
        """Returns the most nodes that a request's tree may have, the root included."""
        return self.size if self.limit is None else min(self.size, 1 + self.limit(batch_size))

    def choose(self, batch_size: int) -> int:
        """Returns how many nodes the next step verifies for a request on average, the root included."""
        return self.max_size(batch_size)

    def sizes_for(self, batch_size: int) -> list[int]:
        """Lists all that `choose` may return, in ascending order, for the warm-up."""
        return [self.max_size(batch_size)]

    def tree_size(self, batch_size: int, size: int) -> int:
        """Returns how many nodes each request drafts, for a step that verifies `size` on average."""
        return size

    def min_node_probability(self, batch_size: int) -> float:
        """Returns the probability below which a node is not worth another pass of the drafter. 0 turns this off."""
        return 0.0

    def budget(self, step: ScheduledStep) -> VerifyBudget | None:
        """Returns what chooses among a step's drafted nodes, or None if all are verified."""
        return None

    def record(self, size: int, seconds: float | None, outcomes: Sequence[DraftOutcome]) -> None:
        """Learns from a step. `seconds` is None if it also did other work."""

    def record_catch_up(self, seconds: float) -> None:
        """Learns how long the drafter took to process the tokens that it missed while speculation was paused."""


@dataclass
class BatchBucketStats:
    """Holds the timings of steps over batches of about one size. Each list has an entry for each draft size."""

    timings: list[deque[float]]  # the latest costs, relative to each other; the first one is a guess
    last_used: list[float]  # when each size was last chosen, on `clock`
    clock: float = 0.0  # the seconds spent on batches in this bucket

    def cost(self, index: int) -> float:
        """Returns the median timing. One slow step must not count, as a size that looks expensive is seldom retimed."""
        return median_low(self.timings[index])

    @property
    def costs(self) -> list[float]:
        return [self.cost(index) for index in range(len(self.timings))]


@dataclass
class BaselineTimer:
    """Times the draft size in use. Other sizes are timed relative to it, so drift in the machine's speed cancels."""

    bucket: BatchBucketStats
    index: int  # of the size in use
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=BASELINE_WINDOW))

    @property
    def seconds_per_cost(self) -> float:
        """Returns the seconds that a relative cost of 1 takes at present."""
        return median_low(self.seconds) / self.bucket.cost(self.index)


@dataclass
class AcceptanceEMA:
    """Estimates a size's gain: the tokens per request and step that it accepts beyond the next smaller size."""

    recent: float = PRIOR_GAIN
    long_run: float = PRIOR_GAIN
    recent_weight: float = PRIOR_WEIGHT
    long_run_weight: float = PRIOR_WEIGHT
    num_observations: int = PRIOR_WEIGHT

    @property
    def optimistic(self) -> float:
        """Returns recent + 1 / sqrt(observations), which adds an exploration bonus in the style of UCB.

        Optimism is the cheaper error: a useless draft shows within a few steps, and a needless pause only in trials.
        """
        return self.recent + 1 / math.sqrt(self.num_observations)

    def update(self, accepted: int, batch_size: int) -> None:
        """Adds a step in which the whole batch accepted `accepted` of this size's extra nodes.

        For each average: weight = decay * weight + batch_size, and mean += (accepted - batch_size * mean) / weight.
        """
        self.num_observations += batch_size
        self.recent_weight = max(MIN_RECENT_WEIGHT, self.recent_weight * RECENT_DECAY) + batch_size
        self.recent += (accepted - batch_size * self.recent) / self.recent_weight
        self.long_run_weight = self.long_run_weight * LONG_RUN_DECAY + batch_size
        self.long_run += (accepted - batch_size * self.long_run) / self.long_run_weight

    def decay(self) -> None:
        """Lets a low recent average drift back up to the long-run one, after a step that did not use this size.

        Hard text comes in stretches, and trials are too rare to notice when one ends.
        """
        self.recent_weight *= RECENT_DECAY
        self.recent += max(0.0, self.long_run - self.recent) * (1 - RECENT_DECAY)


class AdaptiveDraftSize(DraftSizePolicy):
    """Treats the draft sizes 1, 2, 4, ... as the arms of a bandit, and chooses the one with the highest rate:

        rate[i] = (1 + gain[1] + ... + gain[i]) / cost[i]

    The numerator is the tokens that a request is expected to emit in a step of size i (`AcceptanceEMA.optimistic`).
    cost[i] is that step's relative time (`BatchBucketStats.cost`). Costs depend on the batch size, and gains do not.
    Now and then a step is a trial of another size, which keeps that size's estimates fresh (`_due_trial`).

    A size is the batch's mean. A `VerifyBudget` gives that many nodes to the requests whose drafts are likeliest.
    """

    has_budget = True

    def __init__(
        self,
        size: int,
        pass_cost: Callable[[int], float],
        limit: Callable[[int], int] | None = None,
        sizes: Sequence[int] = (),
    ) -> None:
        """`pass_cost` gives the time of the target's pass over a number of rows. The first estimates come from it."""
        super().__init__(size, limit)
        self.pass_cost = pass_cost
        self.sizes = sizes or _candidate_sizes(size)
        self.calibration = Calibration()
        self.gains = [AcceptanceEMA() for _ in self.sizes[1:]]
        self.buckets: dict[int, BatchBucketStats] = {}
        self.baseline: BaselineTimer | None = None
        self.latest_indices: deque[int] = deque(maxlen=STEPS_TO_BECOME_BASELINE)
        self.is_paused = False  # whether plain decoding had the best rate in the latest choice
        self.catch_up_debt = 0.0  # the seconds of catching up for trials that the trial budget has yet to cover

    def choose(self, batch_size: int) -> int:
        bucket = self._bucket(batch_size)
        max_size = self.max_size(batch_size)
        # A larger tree is never cheaper, whatever a noisy clock says.
        costs = list(accumulate(self._costs(batch_size), max))[: self._size_index(max_size) + 1]
        expected_tokens = accumulate((gain.optimistic for gain in self.gains), initial=1.0)
        rates = [tokens / cost for tokens, cost in zip(expected_tokens, costs, strict=False)]
        rates[0] *= PLAIN_DECODING_MARGIN
        best = rates.index(max(rates))
        self.is_paused = best == 0
        bucket.last_used[best] = bucket.clock

        trial = self._due_trial(bucket, costs, rates)
        if trial is None:
            return min(self.sizes[best], max_size)
        bucket.last_used[trial] = bucket.clock
        return min(self.sizes[trial], max_size)

    def sizes_for(self, batch_size: int) -> list[int]:
        return sorted({min(size, self.max_size(batch_size)) for size in self.sizes})

    def tree_size(self, batch_size: int, size: int) -> int:
        """There are only two, since each needs a CUDA graph for each batch size."""
        max_size = self.max_size(batch_size)
        return min(SMALL_TREE, max_size) if 2 * size <= SMALL_TREE else max_size

    def budget(self, step: ScheduledStep) -> VerifyBudget:
        return VerifyBudget(step.num_draft_tokens, self.calibration.log_ratios(step.decoding))

    def record(self, size: int, seconds: float | None, outcomes: Sequence[DraftOutcome]) -> None:
        batch_size = len(outcomes)
        index = self._size_index(size)
        if seconds is not None:
            bucket = self._bucket(batch_size)
            bucket.clock += seconds
            self.catch_up_debt = max(0.0, self.catch_up_debt - seconds * TRIAL_TIME_SHARE)
            self._record_time(bucket, index, self._comparable(seconds, size, outcomes))
        if index:
            self.calibration.update(outcomes)
        # A budget contains every smaller one, so one step measures the acceptance of them all.
        for gain, (smaller, larger) in zip(self.gains[:index], pairwise(self.sizes), strict=False):
            accepted = sum(smaller <= rank < larger for outcome in outcomes for rank in outcome.accepted_ranks)
            gain.update(accepted, batch_size)
        for gain in self.gains[index:]:
            gain.decay()

    def record_catch_up(self, seconds: float) -> None:
        if self.is_paused:  # Then the drafter caught up only for a trial, so the trial budget pays for it.
            self.catch_up_debt += seconds

    def _due_trial(self, bucket: BatchBucketStats, costs: list[float], rates: list[float]) -> int | None:
        """Returns the index of the first size whose trial the budget now covers, if there is one.

        A trial of size i loses, against a step of the best size:

            loss[i] = seconds[i] * max(1 - rate[i] / best rate, MIN_TRIAL_LOSS)

        The other sizes split the budget evenly, so the trial is due when:

            loss[i] * (number of sizes - 1) < TRIAL_TIME_SHARE * (seconds since size i was last used)
        """
        baseline = self.baseline
        if baseline is None or baseline.bucket is not bucket or len(baseline.seconds) < MIN_BASELINE_STEPS:
            return None
        if self.is_paused and self.catch_up_debt > 0:
            return None
        seconds_per_cost = baseline.seconds_per_cost
        best_rate = max(rates)
        for index, (cost, rate) in enumerate(zip(costs, rates, strict=True)):
            loss = seconds_per_cost * cost * max(1 - rate / best_rate, MIN_TRIAL_LOSS)
            if loss * (len(costs) - 1) < TRIAL_TIME_SHARE * (bucket.clock - bucket.last_used[index]):
                return index
        return None

    def _comparable(self, seconds: float, size: int, outcomes: Sequence[DraftOutcome]) -> float:
        """Returns a step's time in a form that can be compared with that of other steps of the same size."""
        return seconds

    def _record_time(self, bucket: BatchBucketStats, index: int, seconds: float) -> None:
        """Adds a step's time to the baseline. For another size, it records cost = seconds / `seconds_per_cost`."""
        self.latest_indices.append(index)
        if self.baseline is None or self.baseline.bucket is not bucket:
            self.baseline = BaselineTimer(bucket, index)
        if index != self.baseline.index:
            # A trial just after the machine was slow seems nearly free, and would make all other sizes look expensive.
            min_cost = MIN_TRIAL_COST_RATIO * bucket.cost(index)
            bucket.timings[index].append(max(seconds / self.baseline.seconds_per_cost, min_cost))
            if self.latest_indices.count(index) < STEPS_TO_BECOME_BASELINE:
                return
            self.baseline = BaselineTimer(bucket, index)
        self.baseline.seconds.append(seconds)

    def _size_index(self, size: int) -> int:
        """Returns the index of the smallest candidate that is at least `size`."""
        return next(index for index, candidate in enumerate(self.sizes) if size <= candidate)

    def _costs(self, batch_size: int) -> list[float]:
        return self._bucket(batch_size).costs

    def _initial_costs(self, batch_size: int) -> list[float]:
        """Guesses cost = pass_cost(batch_size * size) / pass_cost(batch_size) + DRAFT_COST * log2(size)."""
        plain = self.pass_cost(batch_size)
        return [self.pass_cost(batch_size * size) / plain + DRAFT_COST * math.log2(size) for size in self.sizes]

    def _bucket_key(self, batch_size: int) -> int:
        return round(BUCKETS_PER_DOUBLING * math.log2(batch_size))

    def _bucket(self, batch_size: int) -> BatchBucketStats:
        key = self._bucket_key(batch_size)
        if key not in self.buckets:
            timings = [deque([cost], maxlen=COST_WINDOW) for cost in self._initial_costs(batch_size)]
            self.buckets[key] = BatchBucketStats(timings, last_used=[0.0] * len(timings))
        return self.buckets[key]


def _candidate_sizes(full_size: int) -> list[int]:
    """Returns the powers of two that are well below the full size, and then the full size."""
    powers = [2**exponent for exponent in range(full_size.bit_length())]
    return [size for size in powers if size * MIN_SIZE_RATIO < full_size] + [full_size]
