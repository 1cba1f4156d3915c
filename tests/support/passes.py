"""Makes the metadata of packed passes, for the tests of kernels."""

import torch

from spec_kernels import AttentionMetadata
from tests.support.tiny import random_tree


def mixed_pass(rows, contexts, nodes=0, earlier=0, padding=0, page_size=8):
    """Gives each request its `rows` on scattered pages: a random tree if that fits in `nodes`, or else a chunk.

    Whatever the kernels must ignore in `ancestors` is random.
    """
    width = -(-(max(map(sum, zip(rows, contexts, strict=True))) + earlier) // page_size)
    starts = torch.tensor([0, *rows]).cumsum(0)
    positions = torch.zeros(sum(rows) + padding, dtype=torch.int64)
    ancestors = torch.rand(len(positions), nodes) < 0.5
    for start, count, context in zip(starts.tolist(), rows, contexts, strict=False):
        size = earlier + count
        depths = torch.arange(size)
        if count and size <= nodes:
            tree = random_tree(1, size, 1)
            depths = tree.depths[0]
            ancestors[start : start + count, :size] = tree.ancestors[0, earlier:]
        positions[start : start + count] = context + depths[earlier:]
    page_table = 1 + torch.randperm(len(rows) * width).view(len(rows), width)
    arguments = page_table, page_size, torch.tensor(contexts), starts, positions, max(1, *rows)
    return AttentionMetadata(*arguments, ancestors if nodes else None, earlier)
