"""Tests the threshold of typical acceptance."""

import pytest
import torch

from spec_kernels import typical_floor


def test_the_floor_is_the_logit_of_the_lower_threshold():
    probs = torch.tensor([[0.5, 0.25, 0.25, 0.0], [0.25] * 4])  # exp(-entropy) is 2**-1.5, and 1/4
    floors, totals = typical_floor(2 * probs.log() + 7, torch.full((2,), 2.0), 0.09, 0.3)
    torch.testing.assert_close(totals, torch.full((2,), 7.0))
    torch.testing.assert_close(((floors - 7) / 2).exp(), torch.tensor([0.09, 0.075]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("vocab_size", [5, 9000])
@pytest.mark.parametrize("thresholds", [(0.09, 0.3), (1.0, 1.0)])
def test_kernel_equals_reference(thresholds, vocab_size, dtype, kernel_device):
    torch.manual_seed(0)
    logits = 3 * torch.randn(8, vocab_size + 3) + torch.linspace(0, 4, vocab_size + 3)
    logits[::3, : vocab_size * 2 // 3] = -torch.inf
    logits = logits.to(kernel_device, dtype)[:, :vocab_size]
    temperatures = torch.tensor([1e-20, 0.3, 1.0, 5.0], device=kernel_device).repeat(2)
    found = typical_floor(logits, temperatures, *thresholds)
    torch.testing.assert_close(
        found, typical_floor.__wrapped__(logits, temperatures, *thresholds), atol=1e-4, rtol=1e-5
    )
    assert (found[0] <= logits.amax(1)).all()
