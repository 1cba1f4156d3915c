"""Tests that every implementation writes and reads an FP8 KV cache alike."""

import pytest
import torch

from spec_kernels import AttentionMetadata, AttentionOptions, tree_attention
from spec_kernels.inference.attention import cache_dtype_triton, tree_attention_c
from spec_kernels.inference.attention.cache_dtype import FP8, from_cache, to_cache
from spec_kernels.inference.layers import llama_layers_c
from spec_kernels.inference.layers.llama_layers import Layer, LayerStack, Settings
from spec_kernels.inference.layers.norm_rope_silu import rope_and_cache
from spec_kernels.inference.layers.packed_matrix import PackedMatrix
from tests.support.attention_cases import CASES, make_inputs, seen_entries

CODES = torch.arange(256, dtype=FP8)
NAN_CODE = 0x7F
WIDTH = 128


def hard_numbers():
    """Returns [rows, WIDTH]: every FP8 number, the ties between them with their neighbours, and what is too large."""
    numbers = from_cache(CODES[:NAN_CODE], torch.float32)
    ties = (numbers[1:] + numbers[:-1]) / 2
    extremes = torch.tensor([449, 464, 1e30, torch.inf, torch.nan, 1e-30, 0])
    positive = torch.cat([numbers, ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), extremes])
    return torch.cat([positive, -positive]).view(-1, WIDTH)


def assert_rounded(entries, numbers):
    found, expected = (from_cache(x.cpu(), torch.float32) for x in (entries, to_cache(numbers, FP8)))
    torch.testing.assert_close(found.view_as(expected), expected, rtol=0, atol=0, equal_nan=True)


def lone_tokens(count, device="cpu"):
    """Returns a pass of requests with one token each, which attends only to itself, on a page of one slot."""
    zeros = torch.zeros(count, dtype=torch.int64, device=device)
    return AttentionMetadata.uniform(torch.arange(count, device=device)[:, None], 1, zeros, zeros[:, None], None)


def test_rounding_goes_to_the_nearest_and_saturates():
    numbers = torch.tensor([1.0625, 1.07, 0.0011, 0.0009, 500, -torch.inf, torch.nan])
    expected = torch.tensor([1, 1.125, 2**-9, 0, 448, -448, torch.nan])
    torch.testing.assert_close(from_cache(to_cache(numbers, FP8), torch.float32), expected, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy warns of NaN
def test_triton_rounds_as_torch_does(kernel_device):
    values = hard_numbers().to(kernel_device)
    keys = values.nan_to_num(0, 0, 0)  # RoPE would spread these to another channel.
    cache = torch.zeros(2, len(values), 1, WIDTH, dtype=FP8, device=kernel_device)
    slots = torch.arange(len(values), device=kernel_device)
    qkv = torch.stack([keys, keys, values], dim=1)
    rope_and_cache(qkv, torch.ones_like(keys), torch.zeros_like(keys), *cache, slots, None, 0)
    assert_rounded(cache, torch.stack([keys, values]).cpu())


def test_c_rounds_as_torch_does(c_kernels):
    """A layer whose weights are zero stores its bias."""
    numbers = hard_numbers()
    heads = len(numbers)
    keys = numbers.nan_to_num(0, 0, 0)

    def zeros(outputs, inputs, bias=None):
        return PackedMatrix(torch.zeros(outputs, inputs), bias)

    qkv = zeros(3 * numbers.numel(), 16, torch.cat([keys, keys, numbers]).flatten())
    mlp = torch.ones(16), zeros(32, 16), zeros(16, 16)
    layer = Layer(None, qkv, None, zeros(16, numbers.numel()), *mlp, AttentionOptions(1.0))
    cache = torch.zeros(2, 1, 1, heads, WIDTH, dtype=FP8)
    stack = LayerStack([layer], [tuple(cache)], Settings(torch.zeros(WIDTH // 2), 1.0, 1e-5))
    assert llama_layers_c.run_layers(torch.zeros(1, 16), stack, lone_tokens(1)) is not None
    assert_rounded(cache, torch.stack([keys, numbers]))


def check_every_code_is_read(operation, width, device="cpu", dtype=torch.float32):
    numbers = torch.where(CODES & NAN_CODE == NAN_CODE, 0, CODES).view(-1, 1, 1, width)
    nans = torch.tensor([NAN_CODE, NAN_CODE | 0x80], dtype=FP8).view(2, 1, 1, 1).expand(-1, 1, 1, width)
    values = torch.cat([numbers, nans]).to(device)
    queries = torch.zeros(len(values), 1, width, dtype=dtype, device=device)
    found = operation(queries, torch.zeros_like(values), values, lone_tokens(len(values), device), AttentionOptions(1))
    torch.testing.assert_close(found, from_cache(values, dtype)[:, 0], rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_triton_reads_every_code_by_its_bits(dtype, kernel_device, monkeypatch):
    monkeypatch.setattr(cache_dtype_triton, "converts_fp8", lambda device: False)
    check_every_code_is_read(tree_attention, WIDTH, kernel_device, dtype)


@pytest.mark.parametrize("width", [32, 64, 128])
def test_c_reads_every_code(width, c_kernels):
    check_every_code_is_read(tree_attention_c.tree_attention, width)


def fp8_inputs(case, device):
    queries, keys, values, metadata, options = make_inputs(**CASES[case], to=(device,))
    return queries, to_cache(keys, FP8), to_cache(values, FP8), metadata, options


@pytest.mark.parametrize("case", ["tree", "window inside the tree", "odd widths"])
def test_attention_equals_that_over_the_same_numbers_in_float32(case, any_device):
    queries, keys, values, *rest = fp8_inputs(case, any_device)
    expected = tree_attention.__wrapped__(queries, *(from_cache(x, torch.float32) for x in (keys, values)), *rest)
    torch.testing.assert_close(tree_attention(queries, keys, values, *rest), expected, atol=2e-5, rtol=0)


def test_attention_with_the_gpus_own_conversion(kernel_device, monkeypatch):
    if kernel_device.type == "cpu":
        monkeypatch.setattr(cache_dtype_triton, "converts_fp8", lambda device: True)
    args = fp8_inputs("tree", kernel_device)
    torch.testing.assert_close(tree_attention(*args), tree_attention.__wrapped__(*args), atol=2e-5, rtol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_reaches_only_the_tokens_that_see_it(any_device):
    args = _, _, values, metadata, _ = fp8_inputs("a head's later level", any_device)
    expected = tree_attention(*args)
    values.flatten(0, 1)[metadata.slots[-2], :, 3] = NAN_CODE
    entry = int(metadata.context_lens[1]) + metadata.num_earlier_nodes + 2
    sees = [request == 1 and entry in entries for _, request, entries in seen_entries(metadata, None)]
    sees = torch.tensor(sees, device=any_device)
    found = tree_attention(*args)
    assert sees.any() and torch.equal(found[~sees], expected[~sees])
    assert found[sees].isnan().flatten(1).any(dim=1).all()
