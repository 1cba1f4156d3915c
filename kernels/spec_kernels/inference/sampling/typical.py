"""The bar that typical acceptance sets for a token, which is lower where the target is less sure."""

import math

import torch
from torch import Tensor

from spec_kernels.dispatch import has_kernel

# A token this many nats below the best adds nothing to a sum. Stopping there keeps -inf out of the entropy.
NEGLIGIBLE = 80.0


@has_kernel
def typical_floor(
    logits: Tensor,  # [R, V]; -inf rules a token out
    temperatures: Tensor,  # [R] float32, above 0
    threshold: float,
    alpha: float,
) -> tuple[Tensor, Tensor]:  # floors and totals, each [R], in float32 or wider
    """With p = softmax(logits / T), the floor is the logit at which p = min(threshold, alpha * exp(-entropy(p))).

    The best token always reaches it. A token's log p is (logit - total) / T.
    """
    top = logits.amax(dim=1).to(torch.promote_types(logits.dtype, torch.float32))
    scaled = ((logits - top[:, None]) / temperatures[:, None]).clamp_(min=-NEGLIGIBLE)
    weights = scaled.exp()
    mass = weights.sum(dim=1)
    entropy = mass.log() - (weights * scaled).sum(dim=1) / mass
    totals = top + temperatures * mass.log()
    log_bar = (math.log(alpha) - entropy).clamp(max=math.log(threshold))
    return torch.minimum(totals + temperatures * log_bar, top), totals
