"""Defines the loss section of a recipe. `spec_kernels.training.distill_loss` computes the terms."""

from spec_common.errors import require
from spec_common.typed_config import NonNegative, Positive, config
from spec_kernels.training.distill_loss import Terms


@config(prefix="loss.")
class LossConfig:
    """Sets the weight of each term of the loss.

    Args:
        kl: Forward KL from the target's distribution, which has the same gradient as soft cross-entropy.
        ce: Cross-entropy on the reply's token.
        tv: Total variation, which is the probability of a rejection. Alone, it trains a new head very slowly.
        lk_alpha: The negative log of the probability of acceptance.
        lk_hybrid: KL while acceptance is low, shifting to total variation as it rises.
        features: Smooth L1 between the head's pre-logit hidden state and the target's final hidden state.
        depth_decay: The weight of each depth relative to the one before.
        vocabulary: Compute the loss on only this many tokens in each step: those that the step has as labels, and the
            most frequent others. A large draft vocabulary then trains as fast as a small one. null is all.
    """

    kl: NonNegative[float] = 1.0
    ce: NonNegative[float] = 0.0
    tv: NonNegative[float] = 0.0
    lk_alpha: NonNegative[float] = 0.0
    lk_hybrid: NonNegative[float] = 0.0
    features: NonNegative[float] = 0.0
    depth_decay: NonNegative[float] = 0.8
    vocabulary: Positive[int] | None = None

    def __post_init__(self) -> None:
        require(
            self.ce or self.needs_final_state,
            "Every weight under loss is 0, so nothing would be learnt. Set loss.kl to 1.",
        )

    @property
    def needs_overlap(self) -> bool:
        """Tells whether a term uses the probability of acceptance, sum(min(target_probs, draft_probs))."""
        return bool(self.tv or self.lk_alpha or self.lk_hybrid)

    @property
    def needs_final_state(self) -> bool:
        """Tells whether a term uses the target's final hidden state, or the logits that it gives."""
        return bool(self.kl or self.features or self.needs_overlap)

    @property
    def terms(self) -> Terms:
        return Terms(*(float(getattr(self, name)) for name in Terms._fields))
