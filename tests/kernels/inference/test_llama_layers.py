import pytest
import torch

from spec_kernels import AttentionMetadata, AttentionOptions, cpu_build
from spec_kernels.inference.layers import llama_layers_c
from spec_kernels.inference.layers.llama_layers import Layer, Settings, run_layers
from spec_kernels.inference.layers.packed_matrix import AMX_BLOCK, PackedMatrix

HIDDEN, HEADS, KV_HEADS, WIDTH, INNER, PAGE = 44, 6, 2, 16, 48, 4
SETTINGS = Settings(100 ** -torch.linspace(0, 1, WIDTH // 2), 1.1, 1e-3)


def layer(beside=0, norms=True, inner=INNER, window=None):
    def product(outputs, inputs):
        storage = None if inputs % AMX_BLOCK else torch.bfloat16  # so `out` runs on AMX, where there is any
        return PackedMatrix(torch.randn(outputs, inputs) * 2 * inputs**-0.5, torch.randn(outputs), storage)

    return Layer(
        torch.rand(HIDDEN) + 0.5 if norms else None,
        product((HEADS + 2 * KV_HEADS) * WIDTH, beside + HIDDEN),
        torch.rand(2, WIDTH) + 0.5 if norms else None,
        product(HIDDEN, HEADS * WIDTH),
        torch.rand(HIDDEN) * 9,  # gates far out on both sides
        product(2 * inner, HIDDEN),
        product(HIDDEN, inner),
        AttentionOptions(0.3, window),
    )


def inputs(new, earlier):
    """Two requests on scattered pages. With `earlier` speculative entries it is a tree, and without them causal."""
    context, ancestors = torch.tensor([37, 2]), None
    if earlier:
        ancestors = torch.cat([torch.rand(2, new, earlier) < 0.5, torch.eye(new).bool().expand(2, -1, -1)], dim=2)
    metadata = AttentionMetadata(
        torch.randperm(32).view(2, 16), PAGE, context, context[:, None] + torch.arange(new), ancestors
    )
    return torch.randn(2, new, HIDDEN), torch.randn(2, 2, 32, PAGE, KV_HEADS, WIDTH), metadata


@pytest.mark.parametrize(("new", "earlier"), [(1, 0), (3, 4), (19, 0)])
@pytest.mark.parametrize(("beside", "norms"), [(0, True), (10, True), (0, False)])
def test_the_c_kernel_equals_the_twin(new, earlier, beside, norms, c_kernels, monkeypatch):
    torch.manual_seed(0)
    layers, (states, cache, metadata) = [layer(beside, norms), layer(beside)], inputs(new, earlier)
    extra, twins_cache, given = torch.randn(2, new, beside) if beside else None, cache.clone(), states.clone()
    found = llama_layers_c.run_layers(states, layers, list(map(tuple, cache)), metadata, SETTINGS, extra, [0, 1])
    monkeypatch.setattr(cpu_build, "library", lambda: None)
    expected = run_layers(states, layers, list(map(tuple, twins_cache)), metadata, SETTINGS, extra, [0, 1])
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-4)
    torch.testing.assert_close(cache, twins_cache, atol=1e-4, rtol=1e-4)
    assert torch.equal(states, given)


@pytest.mark.parametrize("odd", [{"inner": 42}, {"window": 5}])
def test_what_the_kernel_does_not_cover_is_left_to_the_twin(odd, c_kernels):
    states, cache, metadata = inputs(3, 0)
    assert (
        llama_layers_c.run_layers(states, [layer(), layer(**odd)], list(map(tuple, cache)), metadata, SETTINGS) is None
    )
