"""Tests how the Triton attention shares a pass out among its programs."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spec_kernels import AttentionMetadata, AttentionOptions, tree_attention
from tests.support.passes import mixed_pass

kernels = pytest.importorskip("spec_kernels.inference.attention.tree_attention_triton")

HEADS, KV_HEADS, WIDTH, PAGE_SIZE, TABLE_WIDTH = 32, 8, 16, 32, 1100
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def plan_of(rows, contexts):
    """Runs only the planning kernel. Returns the plan, and how many items the grid and the scratch memory can take."""
    launch = kernels.launch_triton
    launched = {}

    def plan_only(kernel, grid, *args, **constants):
        if kernel is kernels.plan_splits:
            launch(kernel, grid, *args, **constants)
        elif kernel is kernels.attend_split:
            launched.update(zip(inspect.signature(kernel.fn).parameters, args, strict=False), grid=grid)

    with torch.device(DEVICE), pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "launch_triton", plan_only)
        table = torch.zeros(len(rows), TABLE_WIDTH, dtype=torch.int64)
        starts = torch.tensor([0, *rows]).cumsum(0)
        positions = torch.zeros(max(1, sum(rows)), dtype=torch.int64)
        metadata = AttentionMetadata(table, PAGE_SIZE, torch.tensor(contexts), starts, positions, max(1, *rows))
        cache = torch.empty(1, PAGE_SIZE, KV_HEADS, WIDTH)
        kernels.tree_attention(torch.empty(len(positions), HEADS, WIDTH), cache, cache, metadata, AttentionOptions(1.0))
    return launched["plan"].cpu(), launched["grid"][0] // KV_HEADS, len(launched["parts"])


def test_only_the_long_request_of_a_large_batch_is_split_and_the_launch_stays_the_same():
    even, *even_launch = plan_of([4] * 64, [500] * 64)
    skewed, *skewed_launch = plan_of([4] * 64, [500] * 63 + [32000])
    assert even[:, kernels.SPLITS.value].tolist() == [1] * 64
    *short_splits, long_splits = skewed[:, kernels.SPLITS.value].tolist()
    assert short_splits == [1] * 63 and long_splits >= 16
    assert even_launch == skewed_launch


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from([0, 1, 4, 17, 60, 700]), st.integers(0, 2**15)), min_size=1, max_size=40))
def test_a_plan_fits_its_grid_and_its_scratch_memory(requests):
    plan, max_items, max_parts = plan_of(*zip(*requests, strict=True))
    items_ends, splits, first_parts = plan.T
    items = items_ends.diff(prepend=items_ends.new_zeros(1))
    parts = items * (splits > 1)
    assert (items > 0).tolist() == [rows > 0 for rows, _ in requests]
    assert torch.equal(first_parts + parts, parts.cumsum(0))
    assert items.sum() <= max_items and parts.sum() <= max_parts


def test_requests_beyond_the_first_block_of_a_plan_are_attended(kernel_device):
    torch.manual_seed(0)
    metadata = mixed_pass([2, *[0] * 130, 3, 1], [300, *[0] * 130, 400, 9], nodes=3).to(kernel_device)
    queries = torch.randn(6, 2, WIDTH, device=kernel_device)
    cache = torch.randn(2, metadata.page_table.numel() + 1, metadata.page_size, 1, WIDTH, device=kernel_device)
    args = queries, *cache, metadata, AttentionOptions(0.3)
    torch.testing.assert_close(tree_attention(*args), tree_attention.__wrapped__(*args), atol=2e-5, rtol=0)
