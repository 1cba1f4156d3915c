"""Measures how the time of the target's forward pass grows with its rows. The draft-size policies start from this."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from weakref import WeakKeyDictionary

import torch

from decode.core.hardware import seconds
from decode.core.tree import Tree
from decode.model.single_sequence import SingleSequenceRunner
from decode.model.target import Target
from decode.parallel.group import RankGroup
from decode.parallel.leader import leader_of

# A pass is timed at these numbers of rows, until it takes `COMPUTE_BOUND_RATIO` times as long as the fastest.
ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512)
COMPUTE_BOUND_RATIO = 3
NUM_ROUNDS = 2  # The first may have to build a kernel, or meet a busy moment.

_measured: WeakKeyDictionary[Target, "PassCost"] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class PassCost:
    """Estimates the seconds of the target's pass over any number of rows (tokens), from a few measured points."""

    rows: list[int]
    seconds: list[float]

    def __call__(self, rows: int) -> float:
        """Interpolates linearly. Past the last point, each row adds what it did over the last doubling."""
        last = self.rows[-1]
        if rows > last:
            return self.seconds[-1] + (rows - last) * (self.seconds[-1] - self(last // 2)) / (last - last // 2)
        above = max(1, bisect_left(self.rows, rows))
        share = (rows - self.rows[above - 1]) / (self.rows[above] - self.rows[above - 1])
        return self.seconds[above - 1] + share * (self.seconds[above] - self.seconds[above - 1])

    @classmethod
    def of(cls, target: Target) -> "PassCost":
        """Returns the target's cost model, which is measured only once."""
        if target not in _measured:
            leader = leader_of(target)
            _measured[target] = leader.run_on_all(cls.measure) if leader else cls.measure(target)
        return _measured[target]

    @classmethod
    @torch.inference_mode()
    def measure(cls, target: Target, ranks: RankGroup | None = None) -> "PassCost":
        """Times the sizes in turn, and in several rounds, so that a slow moment does not spoil one of them."""
        runner = SingleSequenceRunner(target, [0], room=ROWS[-1])

        def timed(rows: int) -> float:
            """The ranks of a sharded target must agree on each time, since it decides which pass comes next."""
            own = _seconds(runner, rows)
            return ranks.gather(own)[0] if ranks else own

        timed(1)
        times: list[float] = []
        for rows in ROWS:
            times.append(timed(rows))
            if times[-1] >= COMPUTE_BOUND_RATIO * min(times):  # This ends the search only if it is no accident.
                times[-1] = min(times[-1], timed(rows))
                if times[-1] >= COMPUTE_BOUND_RATIO * min(times):
                    break
        for _ in range(NUM_ROUNDS - 1):
            times = [min(time, timed(rows)) for time, rows in zip(times, ROWS, strict=False)]
        # Noise only adds time, and fewer rows never take longer, so each time is capped by those after it.
        capped_in_reverse = list(accumulate(reversed(times), min))
        return cls(list(ROWS[: len(times)]), capped_in_reverse[::-1])


def _seconds(runner: SingleSequenceRunner, rows: int) -> float:
    """Times the target on a tree of `rows` nodes, all of which are children of the root."""
    # The tokens differ, so that a mixture of experts routes them to different experts.
    tokens = torch.arange(rows, device=runner.target.device)[None] % runner.target.vocab_size
    parents = torch.zeros_like(tokens)
    depths = tokens.sign()
    tree = Tree(tokens, parents, depths, torch.zeros(tokens.shape, device=tokens.device), 1)
    return seconds(lambda: runner.score(tree), tokens.device)
