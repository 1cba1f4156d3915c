"""Computes the losses between a head's distribution q and its teacher's p, and their gradient in the logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from spec_kernels.dispatch import has_kernel

HYBRID_ETA = 3.0  # how early LK-hybrid turns from KL to total variation
MIN_OVERLAP = 1e-20


class Terms(NamedTuple):
    """Holds the weight of each loss. The overlap, sum(min(p, q)), is the probability of accepting a sampled draft."""

    kl: float  # forward KL, with p renormalised over the draft vocabulary
    ce: float  # cross-entropy on the label
    tv: float  # 1 - overlap
    lk_alpha: float  # -log(overlap)
    lk_hybrid: float  # s * KL + (1 - s) * (1 - overlap), where s = exp(-HYBRID_ETA * overlap) passes no gradient


class TeacherTargets(NamedTuple):
    """Holds the labels and the teacher's outputs at M positions."""

    labels: Tensor  # [M] int64: draft ids
    logits: Tensor | None  # [M, Vd]; may be None if `ce` is the only loss
    # This [M] is the teacher's logsumexp over its whole vocabulary. The overlap needs it, because probability outside
    # the draft vocabulary is always rejected. If it is None, no overlap is computed.
    log_totals: Tensor | None


@has_kernel
def distil(
    logits: Tensor,  # [K, N, Vd], contiguous. The kernel writes the gradient over them.
    weights: Tensor,  # [K, N], in float32 or better
    targets: TeacherTargets,  # row (k, n) learns from its row n * stride + k
    stride: int,
    terms: Terms,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the weighted sum of the losses, its gradient in the logits' dtype, and the overlaps [K, N] or zeros."""
    assert targets.log_totals is not None or not (terms.tv or terms.lk_alpha or terms.lk_hybrid)
    assert targets.logits is not None or not terms.kl
    p = None  # renormalised over the draft vocabulary
    true_p = None  # not renormalised
    entropy = None
    if targets.logits is not None:
        log_p = targets.logits.log_softmax(dim=1, dtype=weights.dtype)
        p = log_p.exp()
        entropy = -log_p.mul_(p).sum(dim=1)
        if targets.log_totals is not None:
            true_p = (targets.logits - targets.log_totals[:, None]).exp_()

    total = weights.new_zeros(())
    grads = torch.empty_like(logits)
    overlaps = torch.zeros_like(weights)
    for depth, weight in enumerate(weights):
        rows = slice(depth, depth + stride * (len(weight) - 1) + 1, stride)
        log_q = logits[depth].log_softmax(dim=1, dtype=weights.dtype)
        labels = targets.labels[rows, None]
        kl = torch.zeros_like(weight)
        if p is not None and entropy is not None:
            kl = -(p[rows] * log_q).sum(dim=1) - entropy[rows]
        losses = terms.kl * kl - terms.ce * log_q.gather(1, labels)[:, 0]
        q = log_q.exp_()

        # Every gradient is a mix of q - p, q - onehot and that of total variation, with factors by row.
        soft_weight = terms.kl * weight
        hard_weight = terms.ce * weight
        q_factor = (soft_weight + hard_weight)[:, None]
        if true_p is not None:
            q_below_p = q < true_p[rows]
            overlap = torch.minimum(q, true_p[rows]).sum(dim=1).clamp(min=MIN_OVERLAP)
            overlaps[depth] = overlap
            kl_share = torch.exp(-HYBRID_ETA * overlap)
            tv_weight = terms.tv + terms.lk_hybrid * (1 - kl_share)
            losses += tv_weight * (1 - overlap) + terms.lk_hybrid * kl_share * kl - terms.lk_alpha * overlap.log()
            soft_weight = soft_weight + terms.lk_hybrid * kl_share * weight
            variation = ((tv_weight + terms.lk_alpha / overlap) * weight)[:, None]
            tv_factor = (q * q_below_p).sum(dim=1, keepdim=True) - q_below_p.to(q.dtype)
            q_factor = (soft_weight + hard_weight)[:, None] + variation * tv_factor
            del tv_factor  # It is as large as the logits.
        q.mul_(q_factor).scatter_add_(1, labels, -hard_weight[:, None])
        grads[depth] = q if p is None else q.addcmul_(p[rows], -soft_weight[:, None])
        total += (losses * weight).sum()
    return total, grads, overlaps
