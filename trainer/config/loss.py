"""The recipe's choice among the losses. `spec_kernels.training.distill_loss` computes them."""

from dataclasses import dataclass

from spec_common.errors import require, require_not_negative
from spec_kernels.training.distill_loss import Terms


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
            self.ce or self.needs_final_state,
            "Every weight under loss is 0, so nothing would be learnt. Set loss.kl to 1.",
        )

    @property
    def needs_overlap(self) -> bool:
        return bool(self.tv or self.lk_alpha or self.lk_hybrid)

    @property
    def needs_final_state(self) -> bool:
        return bool(self.kl or self.features or self.needs_overlap)

    @property
    def terms(self) -> Terms:
        return Terms(*(float(getattr(self, name)) for name in Terms._fields))
