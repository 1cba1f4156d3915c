"""Says what a layer asks of attention, beyond its tensors."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionOptions:
    """Every attention function takes one of these. A kernel that lacks an option must decline the call."""

    scale: float  # multiplies the scores
    window: int | None = None  # A token sees only this many positions, its own included.
    softcap: float | None = None  # Each score s becomes softcap * tanh(s / softcap).
