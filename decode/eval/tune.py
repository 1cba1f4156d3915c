"""Finds, by hill climbing, the tree that gives a head the most tokens per second at each batch size.

A tree's speed-up is its acceptance length divided by the cost of its step. The acceptance length comes from replay,
which does not run the target. Steps are timed live.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle, islice

from decode.core.sampling_params import SamplingParams
from decode.core.stats import SpecDecodeStats
from decode.core.tree import MAX_DEPTH, TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.eval.replay import Replay
from decode.eval.step_timing import step_costs
from decode.model.target import Target
from heads import Head
from spec_common.console import progress

# With the root added, these sizes fill the kernels' tiles.
TOKEN_COUNTS = (1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63, 95, 127, 191, 255)
TOP_KS = (1, 2, 3, 4, 6, 8, 12, 16)
MIN_GAIN = 1.01  # A smaller ratio between two speed-ups would be noise.


@dataclass(frozen=True)
class Trial:
    """Holds the measurements of one tree."""

    shape: TreeShape
    acceptance_length: float
    cost: float  # the time of a step, as a multiple of a plain decode step's

    @property
    def speedup(self) -> float:
        return self.acceptance_length / self.cost


def tune(
    target: Target,
    head: Head,
    start: TreeShape,
    prompts: Sequence[list[int]],
    params: SamplingParams,
    batch_sizes: Sequence[int],
) -> dict[int, Trial]:
    """Returns the best trial for each batch size."""
    best: dict[int, Trial] = {}
    with progress("Tuning", len(set(batch_sizes))) as advance:
        replay = Replay.generate(target, prompts, params, head.taps)

        @cache
        def acceptance_length(shape: TreeShape) -> float:
            return SpecDecodeStats.of(step.emitted for step in replay.steps(HeadDrafter(head, shape))).length

        def run_trials(batch: list[list[int]], shapes: list[TreeShape]) -> list[Trial]:
            costs = step_costs(target, head, shapes, batch, params)
            return [Trial(shape, acceptance_length(shape), cost) for shape, cost in zip(shapes, costs, strict=True)]

        for size in sorted(set(batch_sizes)):
            batch = list(islice(cycle(prompts), size))
            best[size] = climb(start, partial(run_trials, batch), head)
            start = best[size].shape  # The best tree shrinks as the batch grows, so the next search starts here.
            advance()
    return best


def climb(shape: TreeShape, run_trials: Callable[[list[TreeShape]], list[Trial]], head: Head) -> Trial:
    """Moves to the best neighbouring tree until none is MIN_GAIN times as fast as the current one."""
    visited: set[TreeShape] = set()
    while True:
        candidates = [other for other in neighbours(shape, head) if other not in visited]
        current, *others = run_trials([shape, *candidates])
        best = max(others, key=lambda trial: trial.speedup, default=current)
        if best.speedup < MIN_GAIN * current.speedup:
            return current
        visited.add(shape)
        shape = best.shape


def neighbours(shape: TreeShape, head: Head) -> list[TreeShape]:
    """Returns the trees that are one step away in depth, top-k or tokens. The other two are adjusted to fit."""
    max_depth = min(head.config.max_depth or MAX_DEPTH, MAX_DEPTH)
    found = []
    for depth in _adjacent(shape.depth, range(1, max_depth + 1)):
        found.append(_valid_shape(head, depth, shape.top_k, max(shape.tokens, depth)))
    for top_k in _adjacent(shape.top_k, TOP_KS):
        found.append(_valid_shape(head, shape.depth, top_k, max(shape.tokens, top_k, shape.depth + 1)))
    for tokens in _adjacent(shape.tokens, TOKEN_COUNTS):
        # To hold more tokens, a chain must branch and a full tree must get deeper.
        top_k = max(shape.top_k, 2) if tokens > shape.tokens else shape.top_k
        capacity = sum(top_k**level for level in range(1, shape.depth + 1))
        depth = shape.depth + 1 if capacity < tokens else shape.depth
        found.append(_valid_shape(head, min(depth, max_depth), top_k, tokens))
    return [other for other in dict.fromkeys(found) if other != shape]


def _adjacent(value: int, choices: Sequence[int]) -> list[int]:
    """Returns the nearest choice below `value` and the nearest above it, where they exist."""
    below = [choice for choice in choices if choice < value]
    above = [choice for choice in choices if choice > value]
    return below[-1:] + above[:1]


def _valid_shape(head: Head, depth: int, top_k: int, tokens: int) -> TreeShape:
    """Lowers the numbers until they describe a tree that the head can draft."""
    depth = min(depth, tokens)
    top_k = min(top_k, tokens, len(head.d2t))
    return TreeShape(depth, top_k, depth if top_k == 1 else tokens)
