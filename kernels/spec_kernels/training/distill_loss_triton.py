"""Runs one program per row: one pass over the vocabulary for the softmaxes, and one that writes the gradient.

The gradient of a loss on the overlap depends on sums over q, so those losses take a third pass in between.
"""

import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.dispatch import launch_triton
from spec_kernels.training import distill_loss
from spec_kernels.training.distill_loss import TeacherTargets, Terms

HYBRID_ETA = tl.constexpr(distill_loss.HYBRID_ETA)
MIN_OVERLAP = tl.constexpr(distill_loss.MIN_OVERLAP)
# The running maximum starts finite, so that a block of -inf gives no inf - inf.
INITIAL_MAX = tl.constexpr(-1e30)
# These give each thread two 16-byte loads of bf16.
BLOCK = tl.constexpr(4096)
WARPS = 8


@triton.jit
def load_block(row: tl.tensor, start: int, VOCAB: tl.constexpr) -> tl.tensor:
    tokens = start + tl.arange(0, BLOCK)
    return tl.load(row + tokens, tokens < VOCAB, float("-inf")).to(tl.float32)


@triton.jit
def store_block(row: tl.tensor, start: int, block: tl.tensor, VOCAB: tl.constexpr) -> None:
    tokens = start + tl.arange(0, BLOCK)
    tl.store(row + tokens, block, tokens < VOCAB)


@triton.jit
def online_softmax_step(row_max: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the new running maximum, the block's exponentials, and the factor that rescales earlier ones."""
    new_max = tl.maximum(row_max, tl.max(block))
    return new_max, tl.exp(block - new_max), tl.exp(row_max - new_max)


@triton.jit
def softmaxes(
    student: tl.tensor, teacher: tl.tensor, KL: tl.constexpr, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the logs of q's and p's denominators, and the KL. Without `KL` the last two are 0."""
    q_max = tl.full([], INITIAL_MAX, tl.float32)
    p_max = tl.full([], INITIAL_MAX, tl.float32)
    # Sums stay by lane until the end, since every reduction makes the warps wait for each other.
    q_sum = tl.zeros([BLOCK], tl.float32)
    p_sum = tl.zeros([BLOCK], tl.float32)
    gap = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        student_block = load_block(student, start, VOCAB)
        if KL:
            teacher_block = load_block(teacher, start, VOCAB)
            p_max, p, decay = online_softmax_step(p_max, teacher_block)
            p_sum = p_sum * decay + p
            gap = gap * decay + tl.where(p > 0, p * (teacher_block - student_block), 0.0)
        q_max, q, decay = online_softmax_step(q_max, student_block)
        q_sum = q_sum * decay + q
    q_log_sum = q_max + tl.log(tl.sum(q_sum))
    p_log_sum = 0.0
    kl = 0.0
    if KL:
        p_total = tl.sum(p_sum)
        p_log_sum = p_max + tl.log(p_total)
        kl = tl.sum(gap) / p_total + (q_log_sum - p_log_sum)
    return q_log_sum, p_log_sum, kl


@triton.jit
def sum_overlap(lanes: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.sum(lanes), MIN_OVERLAP, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def overlap_sums(
    student: tl.tensor, teacher: tl.tensor, q_log_sum: tl.tensor, log_total: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the overlap, and the sum of q over the tokens where q < p."""
    minima = tl.zeros([BLOCK], tl.float32)
    q_below_p = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        q = tl.exp(load_block(student, start, VOCAB) - q_log_sum)
        true_p = tl.exp(load_block(teacher, start, VOCAB) - log_total)
        minima += tl.minimum(q, true_p, propagate_nan=tl.PropagateNan.ALL)
        q_below_p += tl.where(q < true_p, q, 0.0)
    return sum_overlap(minima), tl.sum(q_below_p)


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
    teacher_stride: tl.int64,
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
    """Stores one row's loss and overlap, and overwrites its logits with their gradient."""
    # Depth runs fastest, so that rows which learn from the same row of the teacher find it in cache.
    depth = tl.program_id(0) % depths
    chain = tl.program_id(0) // depths
    row = depth.to(tl.int64) * chains + chain
    teacher_row = chain.to(tl.int64) * stride + depth
    student = logits + row * VOCAB
    weight = tl.load(weights + row).to(tl.float32)
    if teacher is not None:
        teacher += teacher_row * teacher_stride
    if log_totals is not None:
        log_total = tl.load(log_totals + teacher_row).to(tl.float32)

    if weight == 0:
        if log_totals is not None:
            q_log_sum, _, _ = softmaxes(student, teacher, False, VOCAB)
            overlap, _ = overlap_sums(student, teacher, q_log_sum, log_total, VOCAB)
            tl.store(overlaps + row, overlap)
        for start in range(0, VOCAB, BLOCK):
            store_block(student, start, tl.zeros([BLOCK], tl.float32), VOCAB)
        return

    q_log_sum, p_log_sum, kl = softmaxes(student, teacher, KL, VOCAB)
    loss = kl_weight * kl
    soft_weight = kl_weight * weight
    hard_weight = ce_weight * weight
    if CE:
        label = tl.load(labels + teacher_row).to(tl.int32)
        loss += ce_weight * (q_log_sum - tl.load(student + label).to(tl.float32))
    if VARIATION:
        overlap, q_below_p = overlap_sums(student, teacher, q_log_sum, log_total, VOCAB)
        tl.store(overlaps + row, overlap)
        kl_share = tl.exp(-overlap * HYBRID_ETA)
        tv_weight += hybrid_weight * (1 - kl_share)
        loss += tv_weight * (1 - overlap) + hybrid_weight * kl_share * kl - alpha_weight * tl.log(overlap)
        soft_weight += hybrid_weight * kl_share * weight
        variation = (tv_weight + alpha_weight / overlap) * weight
    tl.store(losses + row, loss * weight)
    tl.debug_barrier()  # the label's logit must be read before another warp writes over it

    minima = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        q = tl.exp(load_block(student, start, VOCAB) - q_log_sum)
        grad = q * (soft_weight + hard_weight)
        if teacher is not None:
            teacher_block = load_block(teacher, start, VOCAB)
        if KL:
            grad -= soft_weight * tl.exp(teacher_block - p_log_sum)
        if CE:
            grad -= tl.where(start + tl.arange(0, BLOCK) == label, hard_weight, 0.0)
        if log_totals is not None:
            true_p = tl.exp(teacher_block - log_total)
            grad += 0.0 * true_p  # a comparison alone would swallow the teacher's NaN or inf
            if VARIATION:
                grad += q * (variation * tl.where(q < true_p, q_below_p - 1, q_below_p))
            else:
                minima += tl.minimum(q, true_p, propagate_nan=tl.PropagateNan.ALL)
        store_block(student, start, grad, VOCAB)
    if log_totals is not None and not VARIATION:
        tl.store(overlaps + row, sum_overlap(minima))


def distil(
    logits: Tensor, weights: Tensor, targets: TeacherTargets, stride: int, terms: Terms
) -> tuple[Tensor, Tensor, Tensor]:
    depths, chains, vocab_size = logits.shape
    labels, teacher, log_totals = targets
    assert logits.is_contiguous() and weights.shape == (depths, chains)
    assert not chains or (chains - 1) * stride + depths <= len(labels), (
        "the kernel would read past the teacher's targets"
    )
    assert teacher is not None or not terms.kl, "KL needs the teacher's logits"
    log_totals = None if teacher is None or log_totals is None else log_totals.contiguous()
    with_kl = bool(terms.kl or (terms.lk_hybrid and log_totals is not None))
    if not with_kl and log_totals is None:
        teacher = None
    if teacher is not None and teacher.stride(1) != 1:
        teacher = teacher.contiguous()

    losses = weights.new_zeros(depths, chains)
    overlaps = weights.new_zeros(depths, chains)
    launch_triton(
        distil_row,
        (depths * chains,),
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
