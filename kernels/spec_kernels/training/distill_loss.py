"""The losses between a head's distribution q and its teacher's p, with their gradient in the logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from spec_kernels.dispatch import has_kernel

HYBRID_ETA = 3.0  # how early LK-hybrid turns from KL to total variation
MIN_OVERLAP = 1e-20


class Terms(NamedTuple):
    """The weight of each loss. The overlap is the sum of min(p, q): the chance that a sampled draft is accepted."""

    kl: float  # forward KL, with p renormalised over the draft vocabulary
    ce: float  # cross-entropy on the label
    tv: float  # 1 - overlap
    lk_alpha: float  # -log(overlap)
    lk_hybrid: float  # s * KL + (1 - s) * (1 - overlap), where s = exp(-HYBRID_ETA * overlap) passes no gradient


class TeacherTargets(NamedTuple):
    """What the teacher did at M labels."""

    labels: Tensor  # [M] int64: draft ids
    logits: Tensor | None  # [M, Vd]; None will do for `ce` alone
    # [M]: the log of its softmax's denominator among all tokens, for what is outside the draft vocabulary is always
    # rejected. Without it there is no overlap.
    log_totals: Tensor | None


@has_kernel
def distil(
    logits: Tensor,  # [K, N, Vd], contiguous. The kernel writes the gradient over them.
    weights: Tensor,  # [K, N], in float32 or better
    lesson: TeacherTargets,  # row (k, n) learns from its row n * stride + k
    stride: int,
    terms: Terms,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted sum of the rows' losses, its gradient in the logits' dtype, and the overlaps [K, N], or zeros."""
    assert lesson.log_totals is not None or not (terms.tv or terms.lk_alpha or terms.lk_hybrid)
    assert lesson.logits is not None or not terms.kl
    p = entropy = true_p = None
    if lesson.logits is not None:
        log_p = lesson.logits.log_softmax(dim=1, dtype=weights.dtype)
        p = log_p.exp()
        entropy = -log_p.mul_(p).sum(dim=1)
        if lesson.log_totals is not None:
            true_p = (lesson.logits - lesson.log_totals[:, None]).exp_()

    total, grads, overlaps = weights.new_zeros(()), torch.empty_like(logits), torch.zeros_like(weights)
    for depth, weight in enumerate(weights):
        rows = slice(depth, depth + stride * (len(weight) - 1) + 1, stride)
        log_q, labels = logits[depth].log_softmax(dim=1, dtype=weights.dtype), lesson.labels[rows, None]
        kl = torch.zeros_like(weight) if p is None or entropy is None else -(p[rows] * log_q).sum(dim=1) - entropy[rows]
        losses = terms.kl * kl - terms.ce * log_q.gather(1, labels)[:, 0]
        q = log_q.exp_()

        # Every gradient is a mix of q - p, q - onehot and that of total variation, with factors by row.
        soft, hard = terms.kl * weight, terms.ce * weight
        q_factor = (soft + hard)[:, None]
        if true_p is not None:
            short = q < true_p[rows]
            overlaps[depth] = overlap = torch.minimum(q, true_p[rows]).sum(dim=1).clamp(min=MIN_OVERLAP)
            kl_share = torch.exp(-HYBRID_ETA * overlap)
            tv_weight = terms.tv + terms.lk_hybrid * (1 - kl_share)
            losses += tv_weight * (1 - overlap) + terms.lk_hybrid * kl_share * kl - terms.lk_alpha * overlap.log()
            soft = soft + terms.lk_hybrid * kl_share * weight
            variation = ((tv_weight + terms.lk_alpha / overlap) * weight)[:, None]
            q_factor = (soft + hard)[:, None] + variation * ((q * short).sum(dim=1, keepdim=True) - short.to(q.dtype))
        q.mul_(q_factor).scatter_add_(1, labels, -hard[:, None])
        grads[depth] = q if p is None else q.addcmul_(p[rows], -soft[:, None])
        total += (losses * weight).sum()
    return total, grads, overlaps
