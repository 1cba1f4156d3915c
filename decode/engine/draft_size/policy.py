"""How large a tree to draft: the size that gives the most tokens a second now, which may be the root alone."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import median_low

from decode.core.tree import Tree

TRIAL_SHARE = 0.01  # of the time may be lost to trying sizes that look worse
MARGIN = 1.03  # a draft must gain this much, since the drafter also has to read each prompt
MEMORY = 0.97  # what is left of an old acceptance's weight after a step
LONG_MEMORY = 0.99  # the same for the long run, in which only steps that drafted count
MIN_TRIAL_COST_RATIO = 0.7  # a trial counts as no cheaper than this share of what its size was thought to cost
DRAFT_COST = 0.07  # a first guess at what each doubling of the tree costs the drafter, in plain steps


class DraftSizePolicy:
    """This base class drafts as much as `limit` allows for the batch size."""

    def __init__(self, size: int, limit: Callable[[int], int] | None = None) -> None:
        self.size, self.limit = size, limit

    def choose(self, batch_size: int) -> int:
        """The most nodes in the next step's trees, the root included."""
        return self.size if self.limit is None else min(self.size, 1 + self.limit(batch_size))

    def min_node_probability(self, batch_size: int) -> float:
        """What a node needs, to be worth a further pass of the drafter. At 0, no drafter looks at its scores."""
        return 0.0

    def prune(self, tree: Tree) -> Tree:
        """What to verify of a draft. It runs inside the step."""
        return tree

    def record(self, size: int, seconds: float, ranks: Sequence[Sequence[int]]) -> None:
        """A step's time, and for each request the ranks in its tree, likeliest first, of the accepted nodes."""

    def record_catch_up(self, seconds: float) -> None:
        """The time that the drafter took to catch up."""


@dataclass
class BatchBucketStats:
    """What is known of steps over batches of about one size. Each list has an entry for each size of tree."""

    timings: list[deque[float]]  # the latest costs, relative to each other, of which the first is a guess
    used_at: list[float]  # on the clock below
    clock: float = 0.0  # the seconds spent at this load

    def cost(self, level: int) -> float:
        """A hiccup must not count: a size that looks dear is seldom timed again."""
        return median_low(self.timings[level])

    @property
    def costs(self) -> list[float]:
        return [self.cost(level) for level in range(len(self.timings))]


@dataclass
class BaselineTimer:
    """The steps of the size in use, which other sizes are timed against. So a machine that drifts misleads none."""

    load: BatchBucketStats
    level: int
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=8))

    @property
    def unit(self) -> float:
        """The seconds of a cost of 1."""
        return median_low(self.seconds) / self.load.cost(self.level)


@dataclass
class AcceptanceEMA:
    """The tokens that a level accepts beyond the one below it: of late, and in the long run."""

    recent: float = 0.35
    usual: float = 0.35
    recent_weight: float = 8.0
    usual_weight: float = 8.0
    seen: int = 8

    @property
    def hoped(self) -> float:
        """With the benefit of the doubt. Drafting in vain shows in a few steps, and resting in vain only in trials."""
        return self.recent + 1 / math.sqrt(self.seen)

    def learn(self, accepted: int, requests: int) -> None:
        self.seen += requests
        self.recent_weight = max(3.0, self.recent_weight * MEMORY) + requests
        self.recent += (accepted - requests * self.recent) / self.recent_weight
        self.usual_weight = self.usual_weight * LONG_MEMORY + requests
        self.usual += (accepted - requests * self.usual) / self.usual_weight

    def fade(self) -> None:
        """For a step without this level. Hard text comes in spells, and trials are too rare to notice one end."""
        self.recent_weight *= MEMORY
        self.recent += max(0.0, self.usual - self.recent) * (1 - MEMORY)


class AdaptiveDraftSize(DraftSizePolicy):
    """Chooses among sizes 1, 2, 4 and so on, called levels. Costs depend on the load, and acceptance does not."""

    def __init__(
        self,
        size: int,
        pass_cost: Callable[[int], float],
        limit: Callable[[int], int] | None = None,
        sizes: Sequence[int] = (),
    ) -> None:
        """The first guesses come from `pass_cost`, the time of the target's pass over so many rows."""
        super().__init__(size, limit)
        self.pass_cost = pass_cost
        self.sizes = sizes or [2**n for n in range(size.bit_length()) if 2**n * 1.2 < size] + [size]
        self.gains = [AcceptanceEMA() for _ in self.sizes[1:]]
        self.loads: dict[int, BatchBucketStats] = {}
        self.streak: BaselineTimer | None = None
        self.last_levels: deque[int] = deque(maxlen=3)
        self.resting, self.debt = False, 0.0

    def choose(self, batch_size: int) -> int:
        load, most = self._load(batch_size), super().choose(batch_size)
        # A larger tree is never cheaper, whatever a noisy clock says.
        costs = list(accumulate(self._costs(batch_size), max))[: self._level(most) + 1]
        lengths = accumulate((gain.hoped for gain in self.gains), initial=1.0)
        rates = [length / cost for length, cost in zip(lengths, costs, strict=False)]
        rates[0] *= MARGIN
        best = rates.index(max(rates))
        self.resting = best == 0
        load.used_at[best] = load.clock
        streak = self.streak
        if streak and streak.load is load and len(streak.seconds) > 1 and not (self.resting and self.debt > 0):
            unit = streak.unit
            for level, (cost, rate) in enumerate(zip(costs, rates, strict=True)):
                loss = unit * cost * max(1 - rate / rates[best], 0.05)
                if loss * (len(costs) - 1) < TRIAL_SHARE * (load.clock - load.used_at[level]):
                    load.used_at[level] = load.clock
                    return min(self.sizes[level], most)
        return min(self.sizes[best], most)

    def record(self, size: int, seconds: float, ranks: Sequence[Sequence[int]]) -> None:
        load, level = self._load(len(ranks)), self._level(size)
        load.clock += seconds
        self.debt = max(0.0, self.debt - seconds * TRIAL_SHARE)
        self._time(load, level, seconds)
        # A tree holds every smaller one, so one step tells the acceptance of them all.
        for gain, (below, top) in zip(self.gains[:level], pairwise(self.sizes), strict=False):
            gain.learn(sum(below <= rank < top for path in ranks for rank in path), len(ranks))
        for gain in self.gains[level:]:
            gain.fade()

    def record_catch_up(self, seconds: float) -> None:
        self.debt += seconds * self.resting

    def _time(self, load: BatchBucketStats, level: int, seconds: float) -> None:
        streak = self.streak
        self.last_levels.append(level)
        if streak is None or streak.load is not load:
            streak = self.streak = BaselineTimer(load, level)
        if level != streak.level:
            # A trial at the end of a slow spell seems nearly free, and would make every other size look dear.
            load.timings[level].append(max(seconds / streak.unit, MIN_TRIAL_COST_RATIO * load.cost(level)))
            if self.last_levels.count(level) < 3:
                return
            streak = self.streak = BaselineTimer(load, level)
        streak.seconds.append(seconds)

    def _level(self, size: int) -> int:
        return next(level for level, largest in enumerate(self.sizes) if size <= largest)

    def _costs(self, batch_size: int) -> list[float]:
        return self._load(batch_size).costs

    def _guesses(self, batch_size: int) -> list[float]:
        plain = self.pass_cost(batch_size)
        return [self.pass_cost(batch_size * size) / plain + DRAFT_COST * math.log2(size) for size in self.sizes]

    def _key(self, batch_size: int) -> int:
        return round(2 * math.log2(batch_size))

    def _load(self, batch_size: int) -> BatchBucketStats:
        key = self._key(batch_size)
        if key not in self.loads:
            guesses = self._guesses(batch_size)
            self.loads[key] = BatchBucketStats([deque([guess], maxlen=7) for guess in guesses], [0.0] * len(guesses))
        return self.loads[key]
