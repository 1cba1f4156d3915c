"""A program for each row: one sweep over the vocabulary for the softmaxes, and one that writes the gradient.

The gradient of a loss on the overlap depends on sums over q, so those losses take a third sweep in between.
"""

import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.training import distill_loss
from spec_kernels.training.distill_loss import TeacherTargets, Terms

HYBRID_ETA, MIN_OVERLAP = tl.constexpr(distill_loss.HYBRID_ETA), tl.constexpr(distill_loss.MIN_OVERLAP)
# Finite, so that a block of -inf gives no inf - inf.
NOTHING = tl.constexpr(-1e30)
# Two 16-byte loads of bf16 for each thread.
BLOCK, WARPS = tl.constexpr(4096), 8


@triton.jit
def load_block(row: tl.tensor, start: int, VOCAB: tl.constexpr) -> tl.tensor:
    tokens = start + tl.arange(0, BLOCK)
    return tl.load(row + tokens, tokens < VOCAB, float("-inf")).to(tl.float32)


@triton.jit
def store_block(row: tl.tensor, start: int, block: tl.tensor, VOCAB: tl.constexpr) -> None:
    tokens = start + tl.arange(0, BLOCK)
    tl.store(row + tokens, block, tokens < VOCAB)


@triton.jit
def rebase(top: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A step of online softmax: the new maximum, the block's terms, and the factor for earlier ones."""
    new_top = tl.maximum(top, tl.max(block))
    return new_top, tl.exp(block - new_top), tl.exp(top - new_top)


@triton.jit
def softmaxes(
    student: tl.tensor, teacher: tl.tensor, KL: tl.constexpr, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The logs of q's and p's denominators, and the KL. Without `KL` the last two are 0."""
    q_top, p_top = tl.full([], NOTHING, tl.float32), tl.full([], NOTHING, tl.float32)
    # Sums stay by lane until the end, since every reduction makes the warps wait for each other.
    q_sum, p_sum, gap = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        s = load_block(student, start, VOCAB)
        if KL:
            t = load_block(teacher, start, VOCAB)
            p_top, p, decay = rebase(p_top, t)
            p_sum, gap = p_sum * decay + p, gap * decay + tl.where(p > 0, p * (t - s), 0.0)
        q_top, q, decay = rebase(q_top, s)
        q_sum = q_sum * decay + q
    q_log_sum, p_log_sum, kl = q_top + tl.log(tl.sum(q_sum)), 0.0, 0.0
    if KL:
        p_total = tl.sum(p_sum)
        p_log_sum = p_top + tl.log(p_total)
        kl = tl.sum(gap) / p_total + (q_log_sum - p_log_sum)
    return q_log_sum, p_log_sum, kl


@triton.jit
def sum_overlap(lanes: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.sum(lanes), MIN_OVERLAP, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def compare(
    student: tl.tensor, teacher: tl.tensor, q_log_sum: tl.tensor, log_total: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The overlap, and the sum of q where it falls short of p."""
    least, short = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        q = tl.exp(load_block(student, start, VOCAB) - q_log_sum)
        true_p = tl.exp(load_block(teacher, start, VOCAB) - log_total)
        least += tl.minimum(q, true_p, propagate_nan=tl.PropagateNan.ALL)
        short += tl.where(q < true_p, q, 0.0)
    return sum_overlap(least), tl.sum(short)


@triton.jit(
    do_not_specialize=["depths", "chains", "stride"],
    do_not_specialize_on_alignment=["weights", "labels", "log_totals"],
)
def distil_row(
    logits: tl.tensor,
    weights: tl.tensor,
    labels: tl.tensor,
    teacher: tl.tensor,
    log_totals: tl.tensor,
    losses: tl.tensor,
    overlaps: tl.tensor,
    teacher_stride: int,
    depths: int,
    chains: int,
    stride: int,
    kl_weight: float,
    ce_weight: float,
    tv_weight: float,
    alpha_weight: float,
    hybrid_weight: float,
    KL: tl.constexpr,
    CE: tl.constexpr,
    VARIATION: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    # Depth runs fastest, so that rows which learn from the same row of the teacher find it in cache.
    depth, chain = tl.program_id(0) % depths, tl.program_id(0) // depths
    row, source = depth.to(tl.int64) * chains + chain, chain.to(tl.int64) * stride + depth
    student, weight = logits + row * VOCAB, tl.load(weights + row).to(tl.float32)
    if teacher is not None:
        teacher += source * teacher_stride
    if log_totals is not None:
        log_total = tl.load(log_totals + source).to(tl.float32)

    if weight == 0:
        if log_totals is not None:
            q_log_sum, _, _ = softmaxes(student, teacher, False, VOCAB)
            overlap, _ = compare(student, teacher, q_log_sum, log_total, VOCAB)
            tl.store(overlaps + row, overlap)
        for start in range(0, VOCAB, BLOCK):
            store_block(student, start, tl.zeros([BLOCK], tl.float32), VOCAB)
        return

    q_log_sum, p_log_sum, kl = softmaxes(student, teacher, KL, VOCAB)
    loss, soft, hard = kl_weight * kl, kl_weight * weight, ce_weight * weight
    if CE:
        label = tl.load(labels + source).to(tl.int32)
        loss += ce_weight * (q_log_sum - tl.load(student + label).to(tl.float32))
    if VARIATION:
        overlap, short = compare(student, teacher, q_log_sum, log_total, VOCAB)
        tl.store(overlaps + row, overlap)
        kl_share = tl.exp(-overlap * HYBRID_ETA)
        tv_weight += hybrid_weight * (1 - kl_share)
        loss += tv_weight * (1 - overlap) + hybrid_weight * kl_share * kl - alpha_weight * tl.log(overlap)
        soft += hybrid_weight * kl_share * weight
        variation = (tv_weight + alpha_weight / overlap) * weight
    tl.store(losses + row, loss * weight)
    tl.debug_barrier()  # the label's logit must be read before another warp writes over it

    least = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        q = tl.exp(load_block(student, start, VOCAB) - q_log_sum)
        grad = q * (soft + hard)
        if teacher is not None:
            t = load_block(teacher, start, VOCAB)
        if KL:
            grad -= soft * tl.exp(t - p_log_sum)
        if CE:
            grad -= tl.where(start + tl.arange(0, BLOCK) == label, hard, 0.0)
        if log_totals is not None:
            true_p = tl.exp(t - log_total)
            grad += 0.0 * true_p  # a comparison alone would swallow the teacher's NaN or inf
            if VARIATION:
                grad += q * (variation * tl.where(q < true_p, short - 1, short))
            else:
                least += tl.minimum(q, true_p, propagate_nan=tl.PropagateNan.ALL)
        store_block(student, start, grad, VOCAB)
    if log_totals is not None and not VARIATION:
        tl.store(overlaps + row, sum_overlap(least))


def distil(
    logits: Tensor, weights: Tensor, lesson: TeacherTargets, stride: int, terms: Terms
) -> tuple[Tensor, Tensor, Tensor]:
    depths, chains, vocab_size = logits.shape
    labels, teacher, log_totals = lesson
    assert logits.is_contiguous() and weights.shape == (depths, chains)
    assert not chains or (chains - 1) * stride + depths <= len(labels), "the kernel would read past the lesson"
    assert teacher is not None or not terms.kl, "KL needs the teacher's logits"
    log_totals = None if teacher is None or log_totals is None else log_totals.contiguous()
    with_kl = bool(terms.kl or (terms.lk_hybrid and log_totals is not None))
    if not with_kl and log_totals is None:
        teacher = None
    if teacher is not None and teacher.stride(1) != 1:
        teacher = teacher.contiguous()

    losses, overlaps = weights.new_zeros(depths, chains), weights.new_zeros(depths, chains)
    distil_row[(depths * chains,)](
        logits,
        weights.contiguous(),
        labels.contiguous(),
        teacher,
        log_totals,
        losses,
        overlaps,
        0 if teacher is None else teacher.stride(0),
        depths,
        chains,
        stride,
        *map(float, terms),
        KL=with_kl,
        CE=bool(terms.ce),
        VARIATION=log_totals is not None and any((terms.tv, terms.lk_alpha, terms.lk_hybrid)),
        VOCAB=vocab_size,
        num_warps=WARPS,
    )
    return losses.sum(), logits, overlaps
