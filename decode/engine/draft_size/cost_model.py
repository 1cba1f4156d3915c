"""Measures how the time of the target's forward pass grows with its rows. The draft-size policies start from this."""

from dataclasses import dataclass
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
import torch

from decode.core.hardware import seconds
from decode.core.tree import Tree
from decode.model.single_sequence import SingleSequenceRunner
from decode.model.target import Target

MAX_ROWS = 512
# A pass that takes this many times as long as the fastest is compute-bound, so from there time is linear in rows.
COMPUTE_BOUND_RATIO = 2.5
TIMINGS_PER_SIZE = 2  # The first pass may have to build a kernel.

_measured: WeakKeyDictionary[Target, "PassCost"] = WeakKeyDictionary()


@dataclass(frozen=True)
class PassCost:
    """Estimates the seconds of the target's pass over any number of rows (tokens), from a few measured points."""

    rows: list[int]
    seconds: list[float]

    def __call__(self, rows: int) -> float:
        return float(self.of_each(np.array(rows)))

    def of_each(self, rows: np.ndarray) -> np.ndarray:
        """Interpolates linearly. Past the last point (R, S), the estimate is S * rows / R."""
        return np.interp(rows, self.rows, self.seconds) * np.maximum(1, rows / self.rows[-1])

    @classmethod
    def of(cls, target: Target) -> "PassCost":
        """Returns the target's cost model, which is measured only once."""
        if target not in _measured:
            _measured[target] = cls.measure(target)
        return _measured[target]

    @classmethod
    @torch.inference_mode()
    def measure(cls, target: Target) -> "PassCost":
        """Times passes of 1, 2, 4, ... rows, until they are compute-bound or reach `MAX_ROWS`."""
        runner = SingleSequenceRunner(target, [0], room=MAX_ROWS)
        rows = [1]
        times = [_seconds(runner, 1)]
        while times[-1] < COMPUTE_BOUND_RATIO * min(times) and rows[-1] < MAX_ROWS:
            rows.append(2 * rows[-1])
            times.append(_seconds(runner, rows[-1]))
        # Noise only adds time, and fewer rows never take longer, so each time is capped by those after it.
        capped_in_reverse = list(accumulate(reversed(times), min))
        return cls(rows, capped_in_reverse[::-1])


def _seconds(runner: SingleSequenceRunner, rows: int) -> float:
    """Times the target on a tree of `rows` nodes, all of which are children of the root."""
    # The tokens differ, so that a mixture of experts routes them to different experts.
    tokens = torch.arange(rows, device=runner.target.device)[None] % runner.target.vocab_size
    parents = torch.zeros_like(tokens)
    depths = tokens.sign()
    tree = Tree(tokens, parents, depths, torch.zeros(tokens.shape, device=tokens.device), 1)
    return min(seconds(lambda: runner.score(tree), tokens.device) for _ in range(TIMINGS_PER_SIZE))
