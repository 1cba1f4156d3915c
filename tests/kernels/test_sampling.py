import pytest
import torch
from scipy import stats

from spec_kernels import gumbel_argmax, gumbel_noise, sampling_c


@pytest.mark.parametrize("axis", range(3), ids=["seeds", "positions", "tokens"])
def test_noise_is_gumbel_and_uncorrelated_along(axis):
    keys = [torch.full((1 if axis == 2 else 50_000,), 7)] * 2 + [torch.tensor([7])]
    keys[axis] = torch.arange(50_000)
    noise = gumbel_noise(*keys).flatten()
    assert stats.kstest(noise, "gumbel_r").pvalue > 1e-3
    assert stats.pearsonr(noise[1:], noise[:-1]).pvalue > 1e-3


def test_every_bit_of_a_seed_counts():
    noise = gumbel_noise(2 ** torch.arange(63), torch.zeros(63, dtype=torch.int64), torch.arange(4))
    assert len(noise.unique(dim=0)) == 63


def test_choices_follow_the_softmax():
    logits, rows = torch.tensor([1.0, 0.0, -torch.inf, 2.0, -2.0]), 40_000
    chosen = gumbel_argmax(
        logits.expand(rows, -1), torch.full((rows,), 0.7), torch.arange(rows), torch.full((rows,), 3)
    )
    counts, allowed = chosen.bincount(minlength=5), logits.isfinite()
    assert counts[2] == 0
    assert stats.chisquare(counts[allowed], (logits.double() / 0.7).softmax(0)[allowed] * rows).pvalue > 1e-3


def rows_of(count, vocab_size, dtype):
    torch.manual_seed(0)
    logits = torch.randn(count, vocab_size).to(dtype)
    logits[::2, 1:3000] = -torch.inf
    logits[3, [2, -1]] = 9  # a greedy tie
    temperatures = torch.tensor([0.0, 0.5, 2.0]).repeat(count // 3)
    return logits, temperatures, torch.randint(2**62, (count,)), torch.arange(count) * 999


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("vocab_size", [5, 4500])
def test_kernel_equals_twin(vocab_size, dtype, kernel_device):
    args = [x.to(kernel_device) for x in rows_of(24, vocab_size, dtype)]
    assert torch.equal(gumbel_argmax(*args), gumbel_argmax.__wrapped__(*args))
    assert gumbel_argmax(*args)[3] == 2


@pytest.mark.parametrize("vocab_size", [5, 4500])
def test_c_kernel_equals_twin(vocab_size, c_kernels):
    args = rows_of(900, vocab_size, torch.float32)
    assert torch.equal(sampling_c.gumbel_argmax(*args), gumbel_argmax.__wrapped__(*args))
