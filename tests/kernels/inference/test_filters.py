"""Tests top-k, top-p and min-p."""

import itertools

import pytest
import torch

from spec_kernels import filter_logits

NO_TOP_K = 2**31


def as_tensors(filters, device):
    """Turns rows of (temperature, top_k, top_p, min_p) into the kernel's arguments."""
    dtypes = torch.float32, torch.int64, torch.float32, torch.float32
    columns = zip(*filters, strict=True)
    return [torch.tensor(column, dtype=dtype, device=device) for column, dtype in zip(columns, dtypes, strict=True)]


def test_each_filter_keeps_the_tokens_that_it_should(any_device):
    num_kept = {
        (1.0, NO_TOP_K, 1.0, 0.0): 6,
        (0.0, 1, 0.1, 0.9): 6,  # A greedy row has no filters.
        (1.0, 1, 1.0, 0.0): 1,
        (1.0, 3, 1.0, 0.0): 4,  # The fourth token ties with the third.
        (1.0, NO_TOP_K, 0.39, 0.0): 1,
        (1.0, NO_TOP_K, 0.41, 0.0): 2,
        (1.0, NO_TOP_K, 0.71, 0.0): 4,
        (1.0, 3, 0.49, 0.0): 1,  # The first of exactly three tokens has half of their mass.
        (1.0, 3, 0.51, 0.0): 2,
        (0.5, NO_TOP_K, 0.5, 0.0): 1,
        (1.0, NO_TOP_K, 1.0, 0.5): 2,
        (2.0, NO_TOP_K, 1.0, 0.45): 4,
        (1.0, NO_TOP_K, 1.0, 1.0): 1,
        (1.0, NO_TOP_K, 0.65, 0.5): 2,  # Top-p sees the tokens that min-p rules out.
        (1e-20, NO_TOP_K, 0.9, 0.0): 1,
    }
    probs = torch.tensor([0.4, 0.3, 0.1, 0.1, 0.06, 0.04, 0.0], device=any_device)
    logits = (probs.log() + 2).repeat(len(num_kept), 1)
    filter_logits(logits, *as_tensors(num_kept, any_device))
    assert logits.isfinite().tolist() == [[token < count for token in range(7)] for count in num_kept.values()]


def check_against_float64(vocab_size, dtype, device):
    torch.manual_seed(0)
    filters = list(itertools.product([0.7], [40, NO_TOP_K], [0.8, 1.0], [0.0, 0.02]))
    logits = 3 * torch.randn(len(filters), vocab_size + 3) - 4 * torch.arange(len(filters))[:, None]
    logits[::3, : vocab_size * 2 // 3] = -torch.inf
    wider = logits.to(device, dtype)
    logits = wider[:, :vocab_size]
    beyond = wider[:, vocab_size:].clone()
    expected = filter_logits(logits.double(), *as_tensors(filters, device))
    assert filter_logits(logits, *as_tensors(filters, device)) is logits
    assert torch.equal(logits.double(), expected)
    assert torch.equal(wider[:, vocab_size:], beyond)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("vocab_size", [5, 4500])
def test_kernel_equals_reference(vocab_size, dtype, kernel_device):
    check_against_float64(vocab_size, dtype, kernel_device)


def test_c_kernel_equals_reference(c_kernels):
    check_against_float64(4500, torch.float32, "cpu")
    check_against_float64(4500, torch.bfloat16, "cpu")


def test_rows_that_are_not_finite_are_left_as_they_are(any_device):
    logits = torch.arange(40.0, device=any_device).repeat(3, 1)
    logits[0, 7] = torch.nan
    logits[1, 7] = torch.inf
    logits[2] = -torch.inf
    found = filter_logits(logits.clone(), *as_tensors([(1.0, 3, 0.5, 0.1)] * 3, any_device))
    torch.testing.assert_close(found, logits, equal_nan=True)


def test_both_zeros_tie(any_device):
    logits = torch.tensor([[0.0, -0.0, -1e-30, -3e38]], device=any_device)
    filter_logits(logits, *as_tensors([(1.0, 1, 1.0, 0.0)], any_device))
    assert logits.isfinite().tolist() == [[True, True, False, False]]
