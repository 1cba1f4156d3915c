"""Tests Gumbel-max sampling, and a head's top-k draft tokens."""

import pytest
import torch
from scipy import stats

from spec_kernels import Noise, draft_logprobs, gumbel_argmax, gumbel_noise, top_drafts
from spec_kernels.inference.sampling import gumbel_c
from spec_kernels.inference.sampling.gumbel import MIN_LOGPROB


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
    logits = torch.tensor([1.0, 0.0, -torch.inf, 2.0, -2.0])
    rows = 40_000
    chosen = gumbel_argmax(
        logits.expand(rows, -1), torch.full((rows,), 0.7), torch.arange(rows), torch.full((rows,), 3)
    )
    counts = chosen.bincount(minlength=5)
    allowed = logits.isfinite()
    assert counts[2] == 0
    assert stats.chisquare(counts[allowed], (logits.double() / 0.7).softmax(0)[allowed] * rows).pvalue > 1e-3


def sampling_inputs(count, vocab_size, dtype):
    torch.manual_seed(0)
    logits = torch.randn(count, vocab_size).to(dtype)
    logits[::2, 1:3000] = -torch.inf
    logits[3, [2, -1]] = 9  # a greedy tie
    temperatures = torch.tensor([0.0, 0.5, 2.0]).repeat(count // 3)
    return logits, temperatures, torch.randint(2**62, (count,)), torch.arange(count) * 999


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("vocab_size", [5, 4500])
def test_kernel_equals_reference(vocab_size, dtype, kernel_device):
    args = [x.to(kernel_device) for x in sampling_inputs(24, vocab_size, dtype)]
    assert torch.equal(gumbel_argmax(*args), gumbel_argmax.__wrapped__(*args))
    assert gumbel_argmax(*args)[3] == 2


@pytest.mark.parametrize("vocab_size", [5, 4500])
def test_c_kernel_equals_reference(vocab_size, c_kernels):
    args = sampling_inputs(900, vocab_size, torch.float32)
    assert torch.equal(gumbel_c.gumbel_argmax(*args), gumbel_argmax.__wrapped__(*args))
    assert torch.equal(gumbel_c.argmax(args[0].bfloat16()), args[0].bfloat16().argmax(1))


def check_top_drafts(operation, vocab_size, top_k, noisy, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    logits = (3 * torch.randn(3, 2, 2, vocab_size)).to(device, dtype)[:, :, 1]  # strided, as a parallel head's are
    logits[1, 0, 2:] = -torch.inf  # fewer tokens are left than are wanted
    logits[0, 1, -1] = 20
    ids = torch.randperm(200_000)[:vocab_size]
    parts = torch.tensor([0.0, 0.8, 2.0]), torch.randint(2**62, (3,)), torch.tensor([0, 7, 99_999]), ids
    noise = Noise(*(x.to(device) for x in parts)) if noisy else None
    logprobs, drafts = operation(logits, top_k, noise)
    all_logprobs = draft_logprobs(logits, noise).clamp(min=MIN_LOGPROB)
    # Logprobs are compared, since tokens may tie.
    for expected in (all_logprobs.topk(top_k).values, all_logprobs.gather(2, drafts)):
        torch.testing.assert_close(logprobs, expected, atol=5e-5, rtol=0)
    assert drafts.sort().values.diff().all()


def check_broken_rows(operation, device="cpu"):
    logits = torch.randn(1, 6, 1100, generator=torch.Generator().manual_seed(0)).to(device)
    logits[0, 0] = torch.nan
    logits[0, 1] = -torch.inf
    logits[0, 2, 1099] = torch.nan
    logits[0, 3, 0] = torch.nan
    logits[0, 4, 70] = torch.inf
    logprobs, drafts = operation(logits, 4, None)
    assert (logprobs[0, :5] == MIN_LOGPROB).all() and (logprobs[0, 5] > -10).all()
    assert drafts.min() >= 0 and drafts.max() < 1100 and drafts.sort().values.diff().all()


TOP_K_CASES = [(5, 5), (1024, 1), (2051, 8)]


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize(("vocab_size", "top_k"), TOP_K_CASES)
@pytest.mark.parametrize("operation", [top_drafts.__wrapped__, top_drafts], ids=["reference", "kernel"])
def test_top_drafts_are_the_likeliest_tokens(operation, vocab_size, top_k, noisy, kernel_device):
    check_top_drafts(operation, vocab_size, top_k, noisy, kernel_device, torch.bfloat16)


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize(("vocab_size", "top_k"), [*TOP_K_CASES, (255, 255), (49152, 10)])
def test_c_top_drafts_are_the_likeliest_tokens(vocab_size, top_k, noisy, c_kernels):
    check_top_drafts(gumbel_c.top_drafts, vocab_size, top_k, noisy)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy warns of inf - inf
@pytest.mark.parametrize("operation", [top_drafts.__wrapped__, top_drafts], ids=["reference", "kernel"])
def test_a_broken_row_gives_the_min_logprob(operation, kernel_device):
    check_broken_rows(operation, kernel_device)


def test_a_broken_row_gives_the_min_logprob_in_c(c_kernels):
    check_broken_rows(gumbel_c.top_drafts)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_broken_row_still_gives_an_id_in_the_vocabulary(temperature, any_device):
    logits = torch.zeros(4, 5, device=any_device)
    logits[0] = torch.nan
    logits[1] = -torch.inf
    logits[2, 4] = torch.nan
    logits[3, 2] = torch.inf
    seeds = torch.arange(4, device=any_device)
    chosen = gumbel_argmax(logits, torch.full((4,), temperature, device=any_device), seeds, seeds)
    assert chosen.min() >= 0 and chosen.max() < 5
