"""Tests tree attention over the paged KV cache, in all three implementations."""

import pytest
import torch

from spec_kernels import AttentionMetadata, AttentionOptions, tree_attention
from spec_kernels.inference.attention import tree_attention_c
from spec_kernels.inference.attention.metadata import find_slots
from tests.support.tiny import random_tree

reference = tree_attention.__wrapped__
PAGE_SIZE = 8
CASES = {
    "one token": {"nodes": 1, "contexts": [0, 70, 5]},
    "tree": {"nodes": 13, "contexts": [3, 150]},
    "three words of bitmask": {"nodes": 70, "contexts": [45], "heads": 2},
    "a head's later level": {"nodes": 40, "new": 4, "contexts": [9, 60]},
    "prompt": {"nodes": 37, "contexts": [0, 50], "causal": True},
    "window": {"nodes": 13, "contexts": [2, 150], "window": 8},
    "window inside the tree": {"nodes": 20, "contexts": [0, 30], "window": 2},
    "prompt with a window": {"nodes": 80, "contexts": [0, 70], "causal": True, "window": 8, "heads": 2},
    "soft cap": {"nodes": 7, "contexts": [20], "softcap": 1.5},
    "odd widths": {"nodes": 5, "contexts": [33], "widths": (24, 10)},
    "wide values": {"nodes": 5, "contexts": [133], "widths": (32, 80)},
}


def make_inputs(nodes, contexts, new=None, causal=False, window=None, softcap=None, heads=6, widths=(16, 16), to=()):
    torch.manual_seed(0)
    batch = len(contexts)
    new = new or nodes
    width = -(-(max(contexts) + nodes) // PAGE_SIZE)
    tree = random_tree(batch, nodes, 1)
    depths = torch.arange(nodes).expand(batch, -1) if causal else tree.depths
    floats = [
        torch.randn(batch, new, heads, widths[0]).transpose(1, 2),
        *(torch.randn(batch * width, PAGE_SIZE, 2, size) for size in widths),
    ]
    floats = [x.to(*to) if to else x for x in floats]
    device = floats[0].device
    context = torch.tensor(contexts)
    metadata = AttentionMetadata(
        torch.randperm(batch * width).view(batch, width).to(device),
        PAGE_SIZE,
        context.to(device),
        (context[:, None] + depths)[:, -new:].to(device),
        None if causal else tree.ancestors[:, -new:].to(device),
    )
    return (*floats, metadata, AttentionOptions(0.3, window, softcap)), depths


@pytest.mark.parametrize("case", CASES)
def test_reference_equals_attention_token_by_token(case, monkeypatch):
    monkeypatch.setattr("spec_kernels.inference.attention.tree_attention.GATHER_BYTES", 1 if "tree" in case else 2**21)
    args, depths = make_inputs(**CASES[case])
    queries, keys, values, metadata, options = args
    scale = options.scale
    window = options.window
    softcap = options.softcap
    found = reference(*args)
    group = queries.shape[1] // 2
    for b, context in enumerate(metadata.context_lens.tolist()):
        k, v = (x[metadata.page_table[b]].flatten(0, 1).repeat_interleave(group, dim=1) for x in (keys, values))
        for n, position in enumerate(metadata.positions[b].tolist()):
            above = range(n + 1) if metadata.ancestors is None else metadata.ancestors[b, n].nonzero()[:, 0].tolist()
            seen = {i: i for i in range(context)} | {context + m: context + depths[b, m] for m in above}
            slots = [slot for slot, at in seen.items() if window is None or position - at < window]
            scores = torch.einsum("he,she->hs", queries[b, :, n], k[slots]) * scale
            scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
            torch.testing.assert_close(found[b, n], torch.einsum("hs,she->he", scores.softmax(1), v[slots]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 1e-2), (torch.bfloat16, 6e-2)])
@pytest.mark.parametrize("case", CASES)
def test_kernel_equals_reference(case, dtype, tolerance, kernel_device):
    if dtype == torch.bfloat16 and kernel_device.type == "cpu":
        pytest.skip("Triton's interpreter gets bf16 arithmetic wrong")
    args, _ = make_inputs(**CASES[case], to=(kernel_device, dtype))
    torch.testing.assert_close(tree_attention(*args), reference(*args), atol=tolerance, rtol=0)


@pytest.mark.parametrize("sharpness", [1, 40])
@pytest.mark.parametrize("case", CASES)
def test_c_kernel_equals_reference_or_declines(case, sharpness, c_kernels):
    (queries, *args), _ = make_inputs(**CASES[case])
    found = tree_attention_c.tree_attention(queries * sharpness, *args)
    if any(word in case for word in ("window", "cap", "odd")):
        assert found is None
    else:
        torch.testing.assert_close(found, reference(queries * sharpness, *args), atol=3e-6 * sharpness, rtol=0)


def check_broken_entries(operation, case, part, value, to=()):
    """Breaks one channel of a new token's entry, and every entry that is not in use."""
    args, _ = make_inputs(**CASES[case], to=to)
    queries, keys, values, metadata, options = args
    expected = operation(*args)
    broken = {"keys": keys, "values": values}[part].flatten(0, 1)
    entries = torch.arange(metadata.page_table.shape[1] * PAGE_SIZE, device=keys.device).expand(len(queries), -1)
    slots = find_slots(metadata.page_table, PAGE_SIZE, entries)
    broken[slots[entries >= metadata.context_lens[:, None] + metadata.speculative]] = value
    entry = int(metadata.context_lens[-1]) + metadata.speculative - 2
    broken[slots[-1, entry], :, 3] = value

    sees = torch.zeros(metadata.positions.shape, dtype=torch.bool, device=keys.device)
    sees[-1] = metadata.bias(options.window, 1, queries.dtype)[-1, 0, :, entry] == 0
    found = operation(*args)
    assert sees[-1].any() and not sees[-1].all()
    assert torch.equal(found[~sees], expected[~sees])
    assert not found[sees].isfinite().flatten(1).all(dim=1).any()


BROKEN = [("keys", torch.nan), ("values", torch.nan), ("values", torch.inf)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy warns of 0 * inf
@pytest.mark.parametrize(("part", "value"), BROKEN)
@pytest.mark.parametrize("case", ["tree", "a head's later level", "prompt", "window inside the tree", "soft cap"])
def test_a_broken_entry_reaches_only_the_tokens_that_see_it(case, part, value, any_device):
    dtype = torch.float16 if case == "soft cap" else torch.float32
    check_broken_entries(tree_attention, case, part, value, to=(any_device, dtype))


@pytest.mark.parametrize(("part", "value"), BROKEN)
@pytest.mark.parametrize("case", ["three words of bitmask", "wide values", "prompt"])
def test_a_broken_entry_reaches_only_the_tokens_that_see_it_in_c(case, part, value, c_kernels):
    check_broken_entries(tree_attention_c.tree_attention, case, part, value)
