"""Counts of what was accepted."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

MIN_CONTEXT = 128


@dataclass
class SpecDecodeStats:
    """Counts verify steps by the tokens that they emitted. The token from the prompt's pass is no step."""

    steps: Counter[int] = field(default_factory=Counter)
    drafts: int = 0  # the steps that had one
    drafted: int = 0  # their draft tokens

    @classmethod
    def of(cls, emitted: Iterable[int]) -> "SpecDecodeStats":
        return cls(Counter(emitted))

    def count(self, emitted: int, drafted: int) -> None:
        self.steps[emitted] += 1
        self.drafts += drafted > 0
        self.drafted += drafted

    @property
    def accepted(self) -> int:
        """Draft tokens."""
        return sum((tokens - 1) * count for tokens, count in self.steps.items())

    @property
    def length(self) -> float:
        """Tokens a step, the bonus token included, so plain decoding has 1."""
        return 1 + self.accepted / max(self.steps.total(), 1)

    def by_depth(self, max_depth: int) -> list[float]:
        """For depths from 1: of the steps that got past the depth before, the share that got past this one."""
        reached = [sum(n for tokens, n in self.steps.items() if tokens > d) for d in range(max_depth + 1)]
        return [reached[d + 1] / max(reached[d], 1) for d in range(max_depth)]


def acceptance_by_context(steps: Iterable[tuple[int, int]]) -> dict[int, SpecDecodeStats]:
    """From each step's context and emitted tokens. The keys are the powers of two that the contexts stay within."""
    groups = defaultdict(list)
    for context, emitted in steps:
        groups[max(MIN_CONTEXT, 1 << (context - 1).bit_length())].append(emitted)
    return {bound: SpecDecodeStats.of(groups[bound]) for bound in sorted(groups)}
