"""`python -m decode tune`: for each batch size, climbs to the tree that gives a head the most tokens a second.

Acceptance is replayed, which needs no pass of the target. Steps are timed live.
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

TOKENS = (1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63, 95, 127, 191, 255)  # with the root, sizes that fill kernels' tiles
TOP_KS = (1, 2, 3, 4, 6, 8, 12, 16)
GAIN = 1.01  # a smaller one would be noise


@dataclass(frozen=True)
class Trial:
    shape: TreeShape
    acceptance_length: float
    cost: float  # in plain steps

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
    best: dict[int, Trial] = {}
    with progress("Tuning", len(set(batch_sizes))) as advance:
        replay = Replay(target, prompts, params, head.taps)

        @cache
        def accepts(shape: TreeShape) -> float:
            return SpecDecodeStats.of(step.emitted for step in replay.steps(HeadDrafter(head, shape))).length

        def trials(batch: list[list[int]], shapes: list[TreeShape]) -> list[Trial]:
            return list(map(Trial, shapes, map(accepts, shapes), step_costs(target, head, shapes, batch, params)))

        for size in sorted(set(batch_sizes)):
            best[size] = climb(start, partial(trials, list(islice(cycle(prompts), size))), head)
            start = best[size].shape  # a larger batch wants a smaller tree
            advance()
    return best


def climb(shape: TreeShape, trials: Callable[[list[TreeShape]], list[Trial]], head: Head) -> Trial:
    left: set[TreeShape] = set()
    while True:
        here, *around = trials([shape, *(other for other in neighbours(shape, head) if other not in left)])
        best = max(around, key=lambda trial: trial.speedup, default=here)
        if best.speedup < GAIN * here.speedup:
            return here
        left.add(shape)
        shape = best.shape


def neighbours(shape: TreeShape, head: Head) -> list[TreeShape]:
    """One notch away in one of the three numbers. The others give way where they must."""

    def beside(value: int, ladder: Sequence[int]) -> list[int]:
        return [n for n in ladder if n < value][-1:] + [n for n in ladder if n > value][:1]

    def sound(depth: int, top_k: int, tokens: int) -> TreeShape:
        depth, top_k = min(depth, tokens), min(top_k, tokens, len(head.d2t))
        return TreeShape(depth, top_k, depth if top_k == 1 else tokens)

    depth, top_k, tokens = shape.depth, shape.top_k, shape.tokens
    deepest = min(head.config.max_depth or MAX_DEPTH, MAX_DEPTH)
    found = [sound(n, top_k, max(tokens, n)) for n in beside(depth, range(1, deepest + 1))]
    found += [sound(depth, n, max(tokens, n, depth + 1)) for n in beside(top_k, TOP_KS)]
    for n in beside(tokens, TOKENS):
        children = max(top_k, 1 + (n > tokens))
        is_full = sum(children**level for level in range(1, depth + 1)) < n
        found.append(sound(min(depth + is_full, deepest), children, n))
    return [other for other in dict.fromkeys(found) if other != shape]
