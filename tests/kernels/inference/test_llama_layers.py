from dataclasses import replace

import pytest
import torch

from spec_kernels import AttentionMetadata, AttentionOptions, cpu_build
from spec_kernels.inference.layers import llama_layers_c
from spec_kernels.inference.layers.llama_layers import Layer, LayerStack, Settings, run_layers
from spec_kernels.inference.layers.packed_matrix import PackedMatrix
from tests.support.passes import mixed_pass

HIDDEN, HEADS, KV_HEADS, WIDTH, INNER, PAGE = 44, 6, 2, 16, 48, 4
SETTINGS = Settings(100 ** -torch.linspace(0, 1, WIDTH // 2), 1.1, 1e-3)


def layer(beside=0, norms=True, inner=INNER, window=None):
    def product(outputs, inputs):
        storage = torch.float32 if inputs == HIDDEN else torch.bfloat16  # The second runs on AMX, where there is any.
        return PackedMatrix((torch.randn(outputs, inputs) * 2 * inputs**-0.5).to(storage).float(), torch.randn(outputs))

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
    metadata = AttentionMetadata.uniform(
        torch.randperm(32).view(2, 16), PAGE, context, context[:, None] + torch.arange(new), ancestors
    )
    return torch.randn(2 * new, HIDDEN), torch.randn(2, 2, 32, PAGE, KV_HEADS, WIDTH), metadata


@pytest.mark.parametrize(("new", "earlier"), [(1, 0), (3, 4), (19, 0)])
@pytest.mark.parametrize(("beside", "norms"), [(0, True), (10, True), (0, False)])
def test_the_c_kernel_equals_the_reference(new, earlier, beside, norms, c_kernels, monkeypatch):
    torch.manual_seed(0)
    layers, (states, cache, metadata) = [layer(beside, norms), layer(beside)], inputs(new, earlier)
    extra, reference_cache, given = torch.randn(2 * new, beside) if beside else None, cache.clone(), states.clone()
    found = llama_layers_c.run_layers(
        states, LayerStack(layers, list(map(tuple, cache)), SETTINGS), metadata, extra, [0, 1]
    )
    monkeypatch.setattr(cpu_build, "library", lambda: None)
    expected = run_layers(
        states, LayerStack(layers, list(map(tuple, reference_cache)), SETTINGS), metadata, extra, [0, 1]
    )
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-4)
    torch.testing.assert_close(cache, reference_cache, atol=1e-4, rtol=1e-4)
    assert torch.equal(states, given)


def test_a_mixed_pass_gives_each_request_what_it_gets_alone(c_kernels, monkeypatch):
    torch.manual_seed(0)
    metadata = mixed_pass(rows=[0, 5, 40, 0, 1, 3], contexts=[4, 300, 250, 0, 9, 0], nodes=6, padding=3, page_size=PAGE)
    layers, states = [layer(), layer()], torch.randn(52, HIDDEN)
    cache = torch.randn(2, 2, metadata.page_table.numel() + 1, PAGE, KV_HEADS, WIDTH)
    stacks = [LayerStack(layers, list(map(tuple, cache.clone())), SETTINGS) for _ in range(3)]
    found = llama_layers_c.run_layers(states, stacks[0], metadata)[2]
    for rows, group in metadata.groups:
        assert torch.equal(found[rows], llama_layers_c.run_layers(states[rows], stacks[1], group)[2])
    monkeypatch.setattr(cpu_build, "library", lambda: None)
    torch.testing.assert_close(found, run_layers(states, stacks[2], metadata)[2], atol=2e-3, rtol=1e-4)
    written = [[pages.flatten(0, 1)[1:] for pair in stack.pages for pages in pair] for stack in stacks]
    torch.testing.assert_close(written[0], written[2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("odd", [{"inner": 42}, {"window": 5}])
def test_what_the_kernel_does_not_cover_is_left_to_the_reference(odd, c_kernels):
    states, cache, metadata = inputs(3, 0)
    assert (
        llama_layers_c.run_layers(
            states, LayerStack([layer(), layer(**odd)], list(map(tuple, cache)), SETTINGS), metadata
        )
        is None
    )


def test_a_bfloat16_cache_is_written_and_read_as_the_reference_does(c_kernels, monkeypatch):
    torch.manual_seed(0)
    states, cache, metadata = inputs(3, 4)
    layers, caches = [layer()], [cache[:1].bfloat16(), cache[:1].bfloat16()]
    found = llama_layers_c.run_layers(states, LayerStack(layers, list(map(tuple, caches[0])), SETTINGS), metadata)
    monkeypatch.setattr(cpu_build, "library", lambda: None)
    expected = run_layers(states, LayerStack(layers, list(map(tuple, caches[1])), SETTINGS), metadata)
    assert (caches[0] != caches[1]).sum() <= 2  # A value may lie on the boundary between two roundings.
    torch.testing.assert_close(found, expected, atol=0.1, rtol=1e-3)


@pytest.mark.parametrize("weight_dtype", [None, torch.int8])
@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("context", [5, 253, 700])  # The second tree crosses into another chunk of attention.
def test_a_token_has_the_same_bits_in_a_prefill_in_a_tree_and_alone(
    context, cache_dtype, weight_dtype, c_kernels, monkeypatch
):
    torch.manual_seed(0)
    layers = [layer(), layer()]
    for name in ("qkv", "out", "gate_up", "down"):
        layers = [
            replace(one, **{name: PackedMatrix(getattr(one, name).dense_weight(), None, weight_dtype)})
            for one in layers
        ]
    pages, text = 200, torch.randn(1, context + 6, HIDDEN)
    cache = torch.zeros(2, 2, pages, PAGE, KV_HEADS, WIDTH, dtype=cache_dtype)
    stack, table = LayerStack(layers, list(map(tuple, cache)), SETTINGS), torch.randperm(pages)[None]

    def run(states, start, depths, ancestors=None):
        metadata = AttentionMetadata.uniform(table, PAGE, torch.tensor([start]), start + depths[None], ancestors)
        return llama_layers_c.run_layers(states[0], stack, metadata)[2]

    prefilled = run(text, 0, torch.arange(context + 6))[context:]
    alone = torch.cat([run(text[:, n : n + 1], n, torch.arange(1)) for n in range(context, context + 6)])
    # Each true node but the root comes after a sibling that is not on the path.
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    nodes = torch.randn(1, 11, HIDDEN)
    nodes[:, ::2] = text[:, context:]
    ancestors = torch.ones(11, 11).tril().bool() & (torch.arange(11) % 2 == 0) | torch.eye(11).bool()
    in_tree = run(nodes, context, (torch.arange(11) + 1) // 2, ancestors[None])[::2]
    assert torch.equal(alone, prefilled) and torch.equal(in_tree, prefilled)
