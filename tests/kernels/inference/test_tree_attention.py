"""Tests tree attention over the paged KV cache, in all three implementations."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from spec_kernels import cpu_build, dispatch, tree_attention
from spec_kernels.inference.attention import tree_attention_c
from spec_kernels.inference.attention.metadata import find_slots
from tests.support.attention_cases import CASES, PAGE_SIZE, make_inputs, seen_entries
from tests.support.passes import mixed_pass

reference = tree_attention.__wrapped__


@pytest.mark.parametrize("can_read", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_reference_equals_attention_token_by_token(case, can_read, monkeypatch):
    monkeypatch.setattr("spec_kernels.inference.attention.tree_attention.GATHER_BYTES", 1 if "tree" in case else 2**21)
    queries, keys, values, metadata, options = make_inputs(**CASES[case])
    if not can_read:  # as under a CUDA graph
        monkeypatch.setattr(dispatch, "READABLE_DEVICES", set())
        metadata = replace(metadata, max_query_len=len(queries))
    found = reference(queries, keys, values, metadata, options)
    expected = torch.zeros_like(found)
    group = queries.shape[1] // 2
    for row, request, entries in seen_entries(metadata, options.window):
        pages = metadata.page_table[request]
        k, v = (x[pages].flatten(0, 1)[entries].repeat_interleave(group, dim=1) for x in (keys, values))
        scores = torch.einsum("he,she->hs", queries[row], k) * options.scale
        if options.softcap:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        expected[row] = torch.einsum("hs,she->he", scores.softmax(1), v)
        if options.sinks is not None:
            expected[row] *= torch.sigmoid(scores.logsumexp(1) - options.sinks)[:, None]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "layout",
    [
        {"rows": [200, *[4] * 8, *[1] * 8, 0], "contexts": [100, *[200] * 16, 0], "nodes": 4, "padding": 16},
        {"rows": [1] * 16, "contexts": [4000, *[200] * 15]},
    ],
)
def test_on_a_cpu_the_reference_scores_about_what_each_request_needs_alone(layout, monkeypatch):
    """Neither a long chunk, a long context nor a wide page table pads the other requests, even with no C compiler."""
    scored = []
    attend = F.scaled_dot_product_attention

    def count(queries, keys, *args, **kwargs):
        scored.append(queries.shape[:3].numel() * keys.shape[2])
        return attend(queries, keys, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", count)
    monkeypatch.setattr(cpu_build, "library", lambda: None)
    queries, keys, values, metadata, options = make_inputs(**layout)
    tree_attention(queries, keys, values, replace(metadata, page_table=F.pad(metadata.page_table, (0, 500))), options)
    rows = metadata.query_starts.diff()
    needed = queries.shape[1] * (rows * (metadata.context_lens + rows)).sum()
    assert needed <= sum(scored) < 1.1 * needed


def test_rows_know_their_requests_and_slots(any_device):
    metadata = mixed_pass(rows=[0, 2, 0, 1, 0], contexts=[3, 6, 0, 0, 1], earlier=1, padding=2).to(any_device)
    pages = metadata.page_table.tolist()
    assert metadata.owners.tolist() == [1, 1, 3, 4, 4]
    assert metadata.slots.tolist() == [8 * pages[1][0] + 7, 8 * pages[1][1], 8 * pages[3][0] + 1, 0, 0]
    dense = metadata.unpack(torch.arange(1, 6, device=any_device))
    assert dense.shape == (5, 2) and dense[1].tolist() == [1, 2] and dense[3, 0] == 3
    assert metadata.pack(dense).tolist() == [1, 2, 3, 0, 0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 1e-2), (torch.bfloat16, 6e-2)])
@pytest.mark.parametrize("case", CASES)
def test_kernel_equals_reference(case, dtype, tolerance, kernel_device):
    if dtype == torch.bfloat16 and kernel_device.type == "cpu":
        pytest.skip("Triton's interpreter gets bf16 arithmetic wrong")
    args = make_inputs(**CASES[case], to=(kernel_device, dtype))
    torch.testing.assert_close(tree_attention(*args), reference(*args), atol=tolerance, rtol=0)


@pytest.mark.parametrize("sharpness", [1, 40])
@pytest.mark.parametrize("case", CASES)
def test_c_kernel_equals_reference_or_declines(case, sharpness, c_kernels):
    queries, *args = make_inputs(**CASES[case])
    found = tree_attention_c.tree_attention(queries * sharpness, *args)
    if any(word in case for word in ("cap", "odd")):
        assert found is None
    else:
        torch.testing.assert_close(found, reference(queries * sharpness, *args), atol=3e-6 * sharpness, rtol=0)


def check_broken_entries(operation, case, part, value, to=()):
    """Breaks one channel of a new token's entry, and every entry that is not in use."""
    args = make_inputs(**CASES[case], to=to)
    queries, keys, values, metadata, options = args
    expected = operation(*args)
    broken = {"keys": keys, "values": values}[part].flatten(0, 1)
    ends = metadata.context_lens + metadata.num_earlier_nodes + metadata.query_starts.diff()
    entries = torch.arange(metadata.page_table.shape[1] * PAGE_SIZE, device=keys.device).expand(len(ends), -1)
    slots = find_slots(metadata.page_table, PAGE_SIZE, entries)
    broken[slots[entries >= ends[:, None]]] = value
    seen = list(seen_entries(metadata, options.window))
    _, last_request, _ = seen[-1]
    entry = int(ends[last_request]) - 2
    broken[slots[last_request, entry], :, 3] = value

    sees = torch.zeros(len(queries), dtype=torch.bool, device=keys.device)
    sees[[row for row, request, its_entries in seen if request == last_request and entry in its_entries]] = True
    found = operation(*args)
    assert 0 < sees.sum() < metadata.query_starts.diff()[last_request]
    assert torch.equal(found[~sees], expected[~sees])
    assert not found[sees].isfinite().flatten(1).all(dim=1).any()


BROKEN = [("keys", torch.nan), ("values", torch.nan), ("values", torch.inf)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy warns of 0 * inf
@pytest.mark.parametrize(("part", "value"), BROKEN)
@pytest.mark.parametrize("case", ["mixed", "a head's later level", "prompt", "window inside the tree", "soft cap"])
def test_a_broken_entry_reaches_only_the_tokens_that_see_it(case, part, value, any_device):
    dtype = torch.float16 if case == "soft cap" else torch.float32
    check_broken_entries(tree_attention, case, part, value, to=(any_device, dtype))


@pytest.mark.parametrize(("part", "value"), BROKEN)
@pytest.mark.parametrize("case", ["three words of bitmask", "wide values", "prompt", "mixed", "window inside the tree"])
def test_a_broken_entry_reaches_only_the_tokens_that_see_it_in_c(case, part, value, c_kernels):
    check_broken_entries(tree_attention_c.tree_attention, case, part, value)


@pytest.mark.parametrize("case", ["mixed, with a window", "sinks and a window", "prompt with a window"])
def test_entries_that_every_window_has_left_have_no_effect(case, any_device):
    args = make_inputs(**CASES[case], to=(any_device,))
    _, keys, values, metadata, options = args
    expected = tree_attention(*args)
    entries = torch.arange(metadata.page_table.shape[1] * PAGE_SIZE, device=any_device)
    is_behind = entries <= metadata.context_lens[:, None] - options.window
    slots = find_slots(metadata.page_table, PAGE_SIZE, entries.expand_as(is_behind))[is_behind]
    keys.flatten(0, 1)[slots] = values.flatten(0, 1)[slots] = torch.nan
    assert len(slots) and torch.equal(tree_attention(*args), expected)
