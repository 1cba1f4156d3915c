"""Builds the passes on which tree attention is tested."""

import torch

from spec_kernels import AttentionOptions
from tests.support.passes import mixed_pass

PAGE_SIZE = 8
MIXED = {"rows": [0, 1, 45, 0, 0, 9, 7, 0], "contexts": [5, 600, 30, 0, 9, 0, 290, 3], "nodes": 9, "padding": 5}
CASES = {
    "one token": {"rows": [1, 1, 1], "contexts": [0, 70, 5], "nodes": 1},
    "tree": {"rows": [13, 13], "contexts": [3, 150], "nodes": 13},
    "three words of bitmask": {"rows": [70], "contexts": [45], "nodes": 70, "heads": 2},
    "a head's later level": {"rows": [4, 4], "contexts": [9, 60], "nodes": 40, "earlier": 36},
    "a chain's later level": {"rows": [2, 1], "contexts": [9, 60], "earlier": 3},
    "prompt": {"rows": [37, 37], "contexts": [0, 50]},
    "mixed": MIXED,
    "mixed, with a window": {**MIXED, "window": 3},
    "mixed, with a long window": {**MIXED, "window": 280},
    "as many rows as a uniform pass": {"rows": [1, 4], "contexts": [7, 2], "nodes": 4, "padding": 3},
    "only padding": {"rows": [0, 0], "contexts": [0, 3], "nodes": 2, "padding": 4},
    "window": {"rows": [13, 13], "contexts": [2, 150], "nodes": 13, "window": 8},
    "window inside the tree": {"rows": [20, 20], "contexts": [0, 30], "nodes": 20, "window": 2},
    "prompt with a window": {"rows": [80, 80], "contexts": [0, 70], "window": 8, "heads": 2},
    "sinks": {**MIXED, "sinks": True},
    "sinks and a window": {**MIXED, "window": 270, "sinks": True},
    "a later level with a window": {"rows": [4, 4], "contexts": [9, 254], "nodes": 40, "earlier": 36, "window": 3},
    "soft cap": {"rows": [7], "contexts": [20], "nodes": 7, "softcap": 1.5},
    "odd widths": {"rows": [5], "contexts": [33], "nodes": 5, "widths": (24, 10)},
    "wide values": {"rows": [5], "contexts": [133], "nodes": 5, "widths": (32, 80)},
}


def make_inputs(window=None, softcap=None, sinks=False, heads=6, widths=(16, 16), to=(), **layout):
    torch.manual_seed(0)
    metadata = mixed_pass(page_size=PAGE_SIZE, **layout)
    floats = [
        torch.randn(heads, len(metadata.positions), widths[0]).transpose(0, 1),
        *(torch.randn(metadata.page_table.numel() + 1, PAGE_SIZE, 2, size) for size in widths),
    ]
    floats = [x.to(*to) if to else x for x in floats]
    options = AttentionOptions(0.3, window, softcap, torch.linspace(-2, 7, heads).to(floats[0]) if sinks else None)
    return *floats, metadata.to(floats[0].device), options


def seen_entries(metadata, window):
    """Yields each real row, its request, and the entries that it attends to."""
    starts = metadata.query_starts.tolist()
    for request, context in enumerate(metadata.context_lens.tolist()):
        rows = range(starts[request], starts[request + 1])
        size = metadata.num_earlier_nodes + len(rows)
        for node, row in enumerate(rows, metadata.num_earlier_nodes):
            is_tree = size <= metadata.max_tree_size
            path = metadata.ancestors[row, :size].nonzero()[:, 0].tolist() if is_tree else range(node + 1)
            entries = [*range(context), *(context + ancestor for ancestor in path)]
            yield row, request, entries[-window:] if window else entries
