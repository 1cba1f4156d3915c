"""Says what a layer asks of attention, beyond its tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AttentionOptions:
    """Every attention function takes one of these. A kernel that lacks an option must decline the call."""

    scale: float  # multiplies the scores
    window: int | None = None  # A token sees only this many positions, its own included.
    softcap: float | None = None  # Each score s becomes softcap * tanh(s / softcap).
    sinks: Tensor | None = None  # [H]: a score for each head, which joins its softmax unscaled and has no value


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Returns the weights of `scores` [..., S]. `sinks` broadcasts to [...], and its weight is left out."""
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.to(scores.dtype).expand(scores.shape[:-1])[..., None]
    return torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1]
