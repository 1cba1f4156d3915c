"""Tests the distillation losses and their gradients, against autograd and against each other."""

import pytest
import torch
import torch.nn.functional as F

from spec_kernels.training.distill_loss import HYBRID_ETA, TeacherTargets, Terms, distil

# The interpreter's numpy warns of inf - inf, also in lanes that are masked afterwards.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
reference = distil.__wrapped__
NONE = Terms(0, 0, 0, 0, 0)
ALL = Terms(0.7, 0.3, 0.5, 0.2, 1.1)
CASES = {
    **{name: {"terms": NONE._replace(**{name: 1})} for name in Terms._fields},
    "all": {"terms": ALL},
    "blocks": {"terms": ALL, "stride": 2},
    "one whole block": {"terms": ALL, "vocab": 4096},
    "tiny vocabulary": {"terms": ALL, "vocab": 7},
    "no overlap": {"terms": Terms(1, 0.5, 0, 0, 0), "totals": False},
    "no teacher": {"terms": NONE._replace(ce=2), "teacher": None},
}


def make_inputs(terms, stride=1, vocab=8300, totals=True, teacher=torch.float32, to=("cpu", torch.float64)):
    torch.manual_seed(0)
    device = to[0]
    exact = torch.promote_types(to[1], torch.float32)
    rows = torch.arange(2)[:, None] + stride * torch.arange(3)
    # The teacher has tokens beyond the draft vocabulary, and the student is near enough for a real overlap.
    full = 3 * torch.randn(2 * stride + 2, vocab + vocab // 4) + 5
    logits = (full[rows, :vocab] + torch.randn(2, 3, vocab) - 9).to(*to)
    labels = torch.tensor([0, vocab - 1, *torch.randint(vocab, (len(full) - 2,))], device=device)
    weights = torch.tensor([[1, 0.5], [0, 2], [0.3, 1]], dtype=exact, device=device).T
    if teacher is None:
        return logits, weights, TeacherTargets(labels, None, None), stride, terms
    full = full.to(device, teacher)
    return (
        logits,
        weights,
        TeacherTargets(labels, full[:, :vocab], full.to(exact).logsumexp(1) if totals else None),
        stride,
        terms,
    )


@pytest.mark.parametrize("case", CASES)
def test_reference_equals_autograd(case):
    logits, weights, targets, stride, terms = args = make_inputs(**CASES[case])
    leaf = logits.clone().requires_grad_()
    rows = torch.arange(2)[:, None] + stride * torch.arange(3)
    losses = terms.ce * F.cross_entropy(leaf.mT, targets.labels[rows], reduction="none")
    overlap = torch.zeros_like(weights)
    if targets.logits is not None:
        teacher = targets.logits[rows].double()
        kl = F.kl_div(leaf.log_softmax(2), teacher.softmax(2), reduction="none").sum(2)
        losses += terms.kl * kl
    if targets.log_totals is not None:
        overlap = torch.minimum(leaf.softmax(2), (teacher - targets.log_totals[rows, None]).exp()).sum(2)
        share = torch.exp(-HYBRID_ETA * overlap.detach())
        losses += terms.tv * (1 - overlap) - terms.lk_alpha * overlap.log()
        losses += terms.lk_hybrid * (share * kl + (1 - share) * (1 - overlap))
    total = (losses * weights).sum()
    torch.testing.assert_close(
        reference(*args), (total, *torch.autograd.grad(total, leaf), overlap), atol=1e-12, rtol=0
    )


@pytest.mark.parametrize(
    ("dtype", "teacher", "tolerance"),
    [
        (torch.float32, torch.bfloat16, 1e-4),
        (torch.float16, torch.float32, 2e-3),
        (torch.bfloat16, torch.bfloat16, 2e-2),
    ],
)
@pytest.mark.parametrize("case", CASES)
def test_kernel_equals_reference(case, dtype, teacher, tolerance, kernel_device):
    logits, *args = make_inputs(**{"teacher": teacher} | CASES[case], to=(kernel_device, dtype))
    expected_total, expected_grads, expected_overlaps = reference(logits, *args)
    total, grads, overlaps = distil(logits, *args)
    assert grads is logits
    torch.testing.assert_close((total, overlaps), (expected_total, expected_overlaps), atol=0, rtol=2e-5)
    torch.testing.assert_close(grads, expected_grads, atol=1e-6, rtol=tolerance)


def test_kernel_clamps_a_zero_overlap(kernel_device):
    logits, *args = make_inputs(ALL, vocab=7, to=(kernel_device, torch.float32))
    args[1].log_totals.add_(200)
    expected = reference(logits, *args)
    torch.testing.assert_close(distil(logits, *args), expected)


def test_kernel_takes_a_block_of_impossible_tokens(kernel_device):
    logits, weights, targets, *rest = make_inputs(ALL._replace(ce=0), to=(kernel_device, torch.float32))
    logits[..., :4096] = targets.logits[:, :4096] = -torch.inf
    expected = reference(
        logits[..., 4096:],
        weights,
        TeacherTargets(targets.labels * 0, targets.logits[:, 4096:], targets.log_totals),
        *rest,
    )
    total, grads, overlaps = distil(logits, weights, targets, *rest)
    torch.testing.assert_close((total, grads[..., 4096:], overlaps), expected, atol=1e-5, rtol=1e-4)
    assert not grads[..., :4096].any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("side", ["student", "teacher"])
@pytest.mark.parametrize("term", Terms._fields)
def test_a_bad_logit_reaches_the_gradient_of_its_row(term, side, bad, kernel_device):
    logits, weights, targets, *rest = make_inputs(**CASES[term], stride=2, vocab=50, to=(kernel_device, torch.float32))
    (logits[0, :2] if side == "student" else targets.logits[0:4:2])[:, 20] = bad
    _, grads, _ = distil(logits, weights, targets, *rest)
    # The second of those rows has no weight.
    assert grads.isfinite().all(2).tolist() == [[False, True, True], [True, True, True]]
