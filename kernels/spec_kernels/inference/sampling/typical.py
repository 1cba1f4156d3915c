"""Computes the threshold that typical acceptance sets for a token, which is lower where the target is less certain."""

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
    """Returns each row's floor, which is the lowest acceptable logit, and its total, T * logsumexp(logits / T).

    With p = softmax(logits / T), the floor is the logit at which p = min(threshold, alpha * exp(-entropy(p))). The best
    token always reaches it. A token's log p is (logit - total) / T.
    """
    max_logits = logits.amax(dim=1).to(torch.promote_types(logits.dtype, torch.float32))
    scaled = ((logits - max_logits[:, None]) / temperatures[:, None]).clamp_(min=-NEGLIGIBLE)
    weights = scaled.exp()
    exp_sums = weights.sum(dim=1)
    entropy = exp_sums.log() - (weights * scaled).sum(dim=1) / exp_sums
    totals = max_logits + temperatures * exp_sums.log()
    log_min_prob = (math.log(alpha) - entropy).clamp(max=math.log(threshold))
    return torch.minimum(totals + temperatures * log_min_prob, max_logits), totals
