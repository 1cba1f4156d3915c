"""Counts how many draft tokens are accepted."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

MIN_CONTEXT_BUCKET = 128


@dataclass
class SpecDecodeStats:
    """Counts decode steps by the tokens that they emitted. The token that a prefill samples is not a step."""

    steps: Counter[int] = field(default_factory=Counter)
    drafts: int = 0  # the steps that had a draft
    drafted: int = 0  # the draft tokens of those steps
    # If drafts are merged, this has the accepted tokens that each drafter proposed, by its index.
    by_drafter: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, emitted: Iterable[int]) -> "SpecDecodeStats":
        """Builds the statistics from the number of tokens that each step emitted."""
        return cls(Counter(emitted))

    def count(self, emitted: int, drafted: int, matched_by_drafter: Sequence[int] = ()) -> None:
        """Records one step, which verified `drafted` draft tokens and emitted `emitted` tokens."""
        self.steps[emitted] += 1
        if drafted > 0:
            self.drafts += 1
        self.drafted += drafted
        for index, matched in enumerate(matched_by_drafter):
            self.by_drafter[index] += min(matched, emitted - 1)

    @property
    def accepted(self) -> int:
        """Returns the number of accepted draft tokens."""
        return sum((tokens - 1) * count for tokens, count in self.steps.items())

    @property
    def length(self) -> float:
        """Returns the acceptance length: tokens per step, the bonus token included, so plain decoding has 1."""
        return 1 + self.accepted / max(self.steps.total(), 1)

    def by_depth(self, max_depth: int) -> list[float]:
        """Returns the acceptance rate at each depth from 1, among the steps that accepted the depth before it."""
        reached = [self._steps_reaching(depth) for depth in range(max_depth + 1)]
        return [reached[depth + 1] / max(reached[depth], 1) for depth in range(max_depth)]

    def _steps_reaching(self, depth: int) -> int:
        return sum(count for tokens, count in self.steps.items() if tokens > depth)


def acceptance_by_context(steps: Iterable[tuple[int, int]]) -> dict[int, SpecDecodeStats]:
    """Groups steps, given as (context length, emitted tokens), by their context length rounded up to a power of two."""
    groups = defaultdict(list)
    for context_len, emitted in steps:
        power_of_two = 1 << (context_len - 1).bit_length()
        groups[max(MIN_CONTEXT_BUCKET, power_of_two)].append(emitted)
    return {bound: SpecDecodeStats.of(groups[bound]) for bound in sorted(groups)}
