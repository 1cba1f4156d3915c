"""Measures the acceptance length of any number of drafters from one pass of the target, with no timing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from decode.core.sampling_params import SamplingParams
from decode.core.stats import SpecDecodeStats, acceptance_by_context
from decode.drafters.base import Drafter
from decode.eval.bootstrap import middle_95_percent, resampled_ratios
from decode.eval.prompts import Question, batches_by_turn
from decode.eval.replay import BATCH_SIZE, Replay, Step
from decode.model.target import Target
from spec_common.console import progress


def evaluate(
    target: Target, drafters: Mapping[str, Drafter], questions: Sequence[Question], params: SamplingParams
) -> list[dict[str, Any]]:
    """Returns a row of figures for each drafter. Its acceptance length is the one that `bench` would measure."""
    taps = [tap for drafter in drafters.values() for tap in drafter.taps]
    steps: dict[str, list[Step]] = {name: [] for name in drafters}
    with progress("Evaluating", sum(len(question.turns) for question in questions)) as advance:
        for indices, replay in _replays(target, questions, params, taps):
            for name, drafter in drafters.items():
                for step in replay.steps(drafter, batch_size=1):
                    steps[name].append(Step(indices[step.prompt], step.context, step.emitted))
            advance(len(indices))
    return [{"name": name, **summarise(steps[name], questions)} for name in drafters]


def _replays(
    target: Target, questions: Sequence[Question], params: SamplingParams, taps: Sequence[int]
) -> Iterator[tuple[list[int], Replay]]:
    """Records a batch of questions at a time, which bounds the memory of their hidden states."""
    replies: list[list[str]] = [[] for _ in questions]
    for _, indices in batches_by_turn(questions, BATCH_SIZE):
        prompts = [questions[index].prompt(target.source, replies[index]) for index in indices]
        replay = Replay.generate(target, prompts, params, taps)
        for index, request in zip(indices, replay.recorded, strict=True):
            replies[index].append(request.text)
        yield indices, replay


def summarise(steps: Sequence[Step], questions: Sequence[Question]) -> dict[str, Any]:
    """Returns the acceptance length of these steps with its interval, and by category, depth and context."""
    overall = SpecDecodeStats.of(step.emitted for step in steps)
    by_category = defaultdict(list)
    for step in steps:
        by_category[questions[step.prompt].category].append(step.emitted)
    by_context = acceptance_by_context((step.context, step.emitted) for step in steps)
    return {
        "acceptance_length": overall.length,
        "acceptance_interval": middle_95_percent(_resampled_lengths(steps)),
        "steps": len(steps),
        "acceptance_by_category": {name: SpecDecodeStats.of(by_category[name]).length for name in sorted(by_category)},
        "acceptance_by_depth": overall.by_depth(max(overall.steps, default=1) - 1),
        "acceptance_by_context": {bound: stats.length for bound, stats in by_context.items()},
    }


class Gain(NamedTuple):
    """Compares the acceptance lengths of two drafters on the same replies."""

    before: float
    after: float
    interval: list[float] | None  # of `after - before`, at 95%; None if there are too few questions

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and self.interval[0] > 0


def paired_gain(before: Sequence[Step], after: Sequence[Step]) -> Gain:
    """Compares two drafters' steps. Both get the same resamples, so that a question's own difficulty cancels out."""
    shared = {step.prompt for step in before} & {step.prompt for step in after}
    before_lengths, after_lengths = (
        _resampled_lengths([step for step in steps if step.prompt in shared]) for steps in (before, after)
    )
    interval = None
    if before_lengths is not None and after_lengths is not None:
        interval = middle_95_percent(after_lengths - before_lengths)
    return Gain(
        SpecDecodeStats.of(step.emitted for step in before).length,
        SpecDecodeStats.of(step.emitted for step in after).length,
        interval,
    )


def _resampled_lengths(steps: Sequence[Step]) -> np.ndarray | None:
    """Returns a bootstrap's acceptance lengths. Whole questions are resampled, since a reply's steps are alike."""
    prompts = [step.prompt for step in steps]
    _, questions, step_counts = np.unique(prompts, return_inverse=True, return_counts=True)
    token_counts = np.bincount(questions, weights=[step.emitted for step in steps])
    return resampled_ratios(token_counts, step_counts)
