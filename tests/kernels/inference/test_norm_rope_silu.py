"""Compares the fused RMS norm, RoPE and SiLU kernels with their reference implementations."""

import pytest
import torch

from spec_kernels.inference.layers.norm_rope_silu import fused_add_rms_norm, rope_and_cache, silu_and_mul

TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(params=TOLERANCES, ids=str)
def randn(request, kernel_device):
    if request.param == torch.bfloat16 and kernel_device.type == "cpu":
        pytest.skip("Triton's interpreter truncates to bf16, where a GPU rounds")
    torch.manual_seed(0)
    return lambda *size: torch.randn(size).to(kernel_device, request.param)


def assert_close(found, expected):
    tolerance = TOLERANCES[expected[0].dtype]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("with_update", [False, True])
@pytest.mark.parametrize("width", [1, 64, 577])
def test_fused_add_rms_norm_equals_reference(width, with_update, randn):
    # The squares of these would overflow in fp16, and the last row shows eps.
    states = 300 * randn(width, 3).T
    update = randn(3, width)
    states[2] = states[2] / 3000
    update[2] = 0
    args = (states, update if with_update else None, randn(width), 0.01)
    before = states.clone()
    found = fused_add_rms_norm(*args)
    expected = fused_add_rms_norm.__wrapped__(*args)
    assert_close(found, expected)
    assert torch.equal(found[0], expected[0]) and torch.equal(states, before)


@pytest.mark.parametrize("with_norms", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(9, 3, 20), (2, 2, 2), (8, 1, 128)])
def test_rope_and_cache_equals_reference(heads, kv_heads, width, with_norms, randn):
    qkv = randn(3, heads + 2 * kv_heads, width)
    angles = randn(3, width // 2).repeat(1, 2)
    cache = randn(2, 7, kv_heads, width)
    norms = randn(2, width) if with_norms else None
    slots = torch.tensor([6, 0, 3], device=qkv.device)

    def run(operation, keys, values):
        return operation(qkv, angles.cos(), angles.sin(), keys, values, slots, norms, 0.01), keys, values

    assert_close(run(rope_and_cache, *cache.clone()), run(rope_and_cache.__wrapped__, *cache))


@pytest.mark.parametrize("width", [1, 1024, 1537])
def test_silu_and_mul_equals_reference(width, randn):
    gate_up = 3 * randn(3, 2 * width)
    assert_close(silu_and_mul(gate_up), silu_and_mul.__wrapped__(gate_up))
