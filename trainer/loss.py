"""The losses between a head's distribution q and the target's p, each with its gradient in the logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from heads.errors import require, require_not_negative

HYBRID_ETA = 3.0  # how early LK-hybrid turns from KL to total variation


@dataclass
class LossConfig:
    """What is minimised: a sum of these, each with its weight.

    Args:
        kl: Forward KL from the target's distribution, which has the gradient of soft cross-entropy.
        ce: Cross-entropy on the token that the reply has.
        tv: Total variation, which is the chance of a rejection. Alone, it hardly learns from a cold start.
        lk_alpha: Minus the log of the chance of acceptance.
        lk_hybrid: KL while acceptance is low, and total variation as it rises.
        features: Smooth L1 between what the head gives its output matrix and the target's final state.
        depth_decay: The weight of each depth against the one before.
    """

    kl: float = 1.0
    ce: float = 0.0
    tv: float = 0.0
    lk_alpha: float = 0.0
    lk_hybrid: float = 0.0
    features: float = 0.0
    depth_decay: float = 0.8

    def __post_init__(self) -> None:
        require_not_negative(self, *vars(self), prefix="loss.")
        require(
            self.kl or self.ce or self.features or self.needs_overlap,
            "Every weight under loss is 0, so nothing would be learnt. Set loss.kl to 1.",
        )

    @property
    def needs_overlap(self) -> bool:
        return bool(self.tv or self.lk_alpha or self.lk_hybrid)


@dataclass
class Lesson:
    """What the target did at N labels, over the draft vocabulary."""

    labels: Tensor  # [N]: draft ids
    probs: Tensor  # [N, Vd], summing to 1
    entropy: Tensor  # [N]
    # [N, Vd]: the probabilities as they are among all tokens, for what is outside is always rejected.
    true_probs: Tensor | None

    def __getitem__(self, rows: slice) -> "Lesson":
        true_probs = None if self.true_probs is None else self.true_probs[rows]
        return Lesson(self.labels[rows], self.probs[rows], self.entropy[rows], true_probs)


def logit_loss(config: LossConfig, logits: Tensor, lesson: Lesson, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted sum over rows, its gradient [N, Vd], and if the lesson allows, each row's chance of acceptance."""
    log_q = logits.log_softmax(dim=1, dtype=lesson.probs.dtype)
    labels = lesson.labels[:, None]
    kl = -(lesson.probs * log_q).sum(dim=1) - lesson.entropy
    values = config.kl * kl - config.ce * log_q.gather(1, labels)[:, 0]
    q = log_q.exp_()

    # Every gradient is a mix of q - p, q - onehot and that of total variation, with factors by row.
    soft, hard, overlap = config.kl * weights, config.ce * weights, torch.zeros_like(weights)
    q_factor = (soft + hard)[:, None]
    if lesson.true_probs is not None:
        short = q < lesson.true_probs
        overlap = torch.minimum(q, lesson.true_probs).sum(dim=1).clamp(min=1e-20)
        kl_share = torch.exp(-HYBRID_ETA * overlap)
        tv_weight = config.tv + config.lk_hybrid * (1 - kl_share)
        values += tv_weight * (1 - overlap) + config.lk_hybrid * kl_share * kl - config.lk_alpha * overlap.log()
        soft = soft + config.lk_hybrid * kl_share * weights
        variation = ((tv_weight + config.lk_alpha / overlap) * weights)[:, None]
        q_factor = (soft + hard)[:, None] + variation * ((q * short).sum(dim=1, keepdim=True) - short.to(q.dtype))
    grads = q.mul_(q_factor).addcmul_(lesson.probs, -soft[:, None]).scatter_add_(1, labels, -hard[:, None])
    return (values * weights).sum(), grads, overlap
