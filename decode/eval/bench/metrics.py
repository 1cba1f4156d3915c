"""One contender's replies, and the figures that are made of them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from decode.core.stats import SpecDecodeStats
from decode.eval.bench.backend import Backend, Reply
from decode.eval.prompts import Question

RESAMPLES = 4000
MIN_BATCHES = 5  # a bootstrap over fewer would claim far too much


class Record:
    def __init__(self, contender: Backend, compared: bool) -> None:
        """Its text is `compared` if it should be plain decoding's."""
        self.contender, self.compared = contender, compared
        # By question.
        self.replies = defaultdict[int, list[Reply]](list)
        self.differences: dict[int, dict[str, Any]] = {}
        self.seconds = 0.0

    def add(self, numbers: Sequence[int], replies: Sequence[Reply]) -> None:
        for number, reply in zip(numbers, replies, strict=True):
            self.replies[number].append(reply)
        self.seconds += max(reply.seconds for reply in replies)

    def speeds(self) -> np.ndarray:
        """Tokens a second on each question, the prompt's time included. Its turns count together."""
        chats = [self.replies[number] for number in range(len(self.replies))]
        return np.array([sum(r.length for r in chat) / sum(r.seconds for r in chat) for chat in chats])

    def summary(self, plain: "Record", questions: Sequence[Question], batch_size: int) -> dict[str, Any]:
        speeds, base, replies = self.speeds(), plain.speeds(), self._replies(range(len(questions)))
        categories = defaultdict(list)
        for number, question in enumerate(questions):
            categories[question.category].append(number)
        later_tokens = sum(max(reply.length - 1, 0) for reply in replies)
        later_seconds = sum(reply.seconds - reply.first_token_seconds for reply in replies)
        return {
            "name": self.contender.name,
            "acceptance_length": _acceptance_length(replies),
            "tokens_per_second": float(speeds.mean()),
            "speedup": float(speeds.mean() / base.mean()),
            "speedup_interval": interval(speeds, base, batch_size),
            "identical": 1 - len(self.differences) / len(questions) if self.compared else None,
            "first_token_seconds": fmean(reply.first_token_seconds for reply in replies),
            "decode_tokens_per_second": later_tokens / later_seconds if later_seconds else None,
            "throughput": sum(reply.length for reply in replies) / self.seconds,
            "cached_prompt_tokens": sum(reply.cached_tokens for reply in replies),
            "speedup_by_category": {name: float(speeds[ns].sum() / base[ns].sum()) for name, ns in categories.items()},
            "acceptance_by_category": {name: _acceptance_length(self._replies(ns)) for name, ns in categories.items()},
            "tokens_per_second_by_question": speeds.tolist(),
            "differences": [{"question": n + 1, **where} for n, where in sorted(self.differences.items())],
        }

    def _replies(self, numbers: Iterable[int]) -> list[Reply]:
        return [reply for number in numbers for reply in self.replies[number]]


def interval(speeds: np.ndarray, base: np.ndarray, batch_size: int) -> list[float] | None:
    """A 95% bootstrap interval for the speed-up. It covers the choice of questions and the noise in their times.

    Repeating a question would cover only the noise, and flatter a drafter that learns. Questions that ran in one
    batch share their noise, so they are drawn together.
    """
    sums = np.add.reduceat(np.stack([speeds, base]), range(0, len(speeds), batch_size), axis=1)
    if (batches := sums.shape[1]) < MIN_BATCHES:
        return None
    ours, theirs = sums[:, np.random.default_rng(0).integers(batches, size=(RESAMPLES, batches))].sum(axis=2)
    return np.quantile(ours / theirs, [0.025, 0.975]).tolist()


def _acceptance_length(replies: Sequence[Reply]) -> float | None:
    steps = [reply.acceptance.steps for reply in replies if reply.acceptance]
    return SpecDecodeStats(sum(steps, Counter[int]())).length if steps else None
