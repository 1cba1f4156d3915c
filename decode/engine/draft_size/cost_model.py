"""A quick measurement of how the target's pass slows with its rows, from which the first trees are chosen."""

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
STEEP = 2.5  # a pass that takes this many times a single row's time is bound by arithmetic

_measured: WeakKeyDictionary[Target, "PassCost"] = WeakKeyDictionary()


@dataclass(frozen=True)
class PassCost:
    rows: list[int]
    seconds: list[float]

    def __call__(self, rows: int) -> float:
        return float(np.interp(rows, self.rows, self.seconds)) * max(1, rows / self.rows[-1])

    @classmethod
    def of(cls, target: Target) -> "PassCost":
        if target not in _measured:
            _measured[target] = cls.measure(target)
        return _measured[target]

    @classmethod
    @torch.inference_mode()
    def measure(cls, target: Target) -> "PassCost":
        solo = SingleSequenceRunner(target, [0], room=MAX_ROWS)
        rows, times = [1], [_seconds(solo, 1)]
        while times[-1] < STEEP * min(times) and rows[-1] < MAX_ROWS:
            rows.append(2 * rows[-1])
            times.append(_seconds(solo, rows[-1]))
        # Noise only adds time, and fewer rows never take longer.
        return cls(rows, list(accumulate(reversed(times), min))[::-1])


def _seconds(solo: SingleSequenceRunner, rows: int) -> float:
    """The first of two passes may have to build a kernel."""
    tokens = torch.arange(rows, device=solo.target.device)[None] % solo.target.vocab_size  # a mixture routes them apart
    below_the_root = Tree(tokens, tokens * 0, tokens.sign(), tokens * 0.0, 1)
    return min(seconds(lambda: solo.score(below_the_root), tokens.device) for _ in range(2))
