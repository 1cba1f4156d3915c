"""Collects one backend's replies, and computes its row of the report."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from decode.core.stats import SpecDecodeStats
from decode.eval.bench.backend import Backend, Reply
from decode.eval.bootstrap import middle_95_percent, resampled_ratios
from decode.eval.prompts import Question


class BackendResults:
    """Holds a backend's replies, and where they differ from plain decoding's."""

    def __init__(self, backend: Backend, should_match_plain: bool) -> None:
        self.backend = backend
        self.should_match_plain = should_match_plain
        # The keys of these two are the questions' indices.
        self.replies = defaultdict[int, list[Reply]](list)
        self.differences: dict[int, dict[str, Any]] = {}
        self.seconds = 0.0

    def add(self, indices: Sequence[int], replies: Sequence[Reply]) -> None:
        """Adds one batch's replies to the questions with these indices."""
        for index, reply in zip(indices, replies, strict=True):
            self.replies[index].append(reply)
        self.seconds += max(reply.seconds for reply in replies)

    def speeds(self) -> np.ndarray:
        """Returns the tokens per second on each question, over all its turns and with the prefill included."""
        speeds = []
        for index in range(len(self.replies)):
            replies = self.replies[index]
            speeds.append(sum(reply.length for reply in replies) / sum(reply.seconds for reply in replies))
        return np.array(speeds)

    def summary(self, plain: "BackendResults", questions: Sequence[Question], batch_size: int) -> dict[str, Any]:
        """Returns the report's row. As in Spec-Bench, speed-up = mean speed / plain decoding's mean speed."""
        speeds = self.speeds()
        plain_speeds = plain.speeds()
        replies = self._replies(range(len(questions)))
        categories = defaultdict(list)
        for index, question in enumerate(questions):
            categories[question.category].append(index)
        decode_speed = _decode_speed(replies)
        plain_decode_speed = _decode_speed(plain._replies(range(len(questions))))
        return {
            "name": self.backend.name,
            "acceptance_length": _acceptance_length(replies),
            "tokens_per_second": float(speeds.mean()),
            "speedup": float(speeds.mean() / plain_speeds.mean()),
            "speedup_interval": interval(speeds, plain_speeds, batch_size),
            "identical": 1 - len(self.differences) / len(questions) if self.should_match_plain else None,
            "first_token_seconds": fmean(reply.first_token_seconds for reply in replies),
            "decode_tokens_per_second": decode_speed,
            "decode_speedup": decode_speed / plain_decode_speed if decode_speed and plain_decode_speed else None,
            "throughput": sum(reply.length for reply in replies) / self.seconds,
            "cached_prompt_tokens": sum(reply.cached_tokens for reply in replies),
            "speedup_by_category": {
                name: float(speeds[indices].sum() / plain_speeds[indices].sum()) for name, indices in categories.items()
            },
            "acceptance_by_category": {
                name: _acceptance_length(self._replies(indices)) for name, indices in categories.items()
            },
            "tokens_per_second_by_question": speeds.tolist(),
            "differences": [{"question": index + 1, **where} for index, where in sorted(self.differences.items())],
        }

    def _replies(self, indices: Iterable[int]) -> list[Reply]:
        return [reply for index in indices for reply in self.replies[index]]


def interval(speeds: np.ndarray, plain_speeds: np.ndarray, batch_size: int) -> list[float] | None:
    """Returns a 95% bootstrap interval for the speed-up, which covers the choice of questions and the timing noise.

    Repeating a question would cover only the noise, and would favour a drafter that learns. Questions that ran in one
    batch share their noise, so they are resampled together.
    """
    batch_starts = range(0, len(speeds), batch_size)
    totals = np.add.reduceat(speeds, batch_starts)
    plain_totals = np.add.reduceat(plain_speeds, batch_starts)
    return middle_95_percent(resampled_ratios(totals, plain_totals))


def _decode_speed(replies: Sequence[Reply]) -> float | None:
    """Returns the tokens per second after each reply's first token, pooled over the replies."""
    seconds = sum(reply.seconds - reply.first_token_seconds for reply in replies)
    return sum(max(reply.length - 1, 0) for reply in replies) / seconds if seconds else None


def _acceptance_length(replies: Sequence[Reply]) -> float | None:
    steps = [reply.acceptance.steps for reply in replies if reply.acceptance]
    return SpecDecodeStats(sum(steps, Counter[int]())).length if steps else None
