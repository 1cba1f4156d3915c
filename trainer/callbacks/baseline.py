"""Keeps the figures of a head that was trained before the run began, and compares each validation with them."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

from decode.eval.acceptance import paired_gain
from decode.eval.replay import Step


@dataclass
class Baseline:
    """Describes a starting head on the held-out prompts. Checkpoints store the fields by name, as plain values."""

    steps: list[tuple[int, ...]]  # the fields of each step of its replay
    coverage: float  # of its draft vocabulary
    parent: dict[str, Any] | None  # what the model card says of the warm start
    gain: dict[str, Any] | None = None  # the fields of the `Gain` at the best validation since then

    @classmethod
    def of(cls, steps: Sequence[Step], coverage: float, parent: dict[str, Any] | None) -> "Baseline":
        return cls([astuple(step) for step in steps], coverage, parent)

    def compare(self, steps: Sequence[Step]) -> None:
        """Records the gain of a trained head, if that is the highest so far."""
        gain = paired_gain([Step(*fields) for fields in self.steps], steps)
        if self.gain is None or gain.after > self.gain["after"]:
            self.gain = gain._asdict()

    def results(self) -> dict[str, Any]:
        """Returns the figures that the head's row of the results gets."""
        return {"gain": self.gain, "vocabulary_coverage_before": self.coverage}
