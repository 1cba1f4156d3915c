"""Tests packing accepted paths, and moving their KV cache entries."""

import pytest
import torch

from spec_kernels import move_kv, pack_paths


def test_packs_the_accepted_nodes(any_device):
    paths = torch.tensor([[0, 2, 5], [0, 0, 0], [0, 1, 0]], device=any_device)
    starts, offsets = pack_paths(paths, paths.new_tensor([3, 1, 2]))
    assert starts.tolist() == [0, 2, 2, 3]
    assert offsets.tolist() == [1, 4, 0, -1, -1, -1]


@pytest.mark.parametrize("batch", [128, 300])
def test_packs_a_large_batch(batch, any_device):
    torch.manual_seed(0)
    paths = torch.randint(1, 9, (batch, 4), device=any_device)
    lengths = torch.randint(1, 5, (batch,), device=any_device)
    starts, offsets = pack_paths(paths, lengths)
    accepted = [node - 1 for path, length in zip(paths.tolist(), lengths, strict=True) for node in path[1:length]]
    assert starts.tolist() == [0, *(lengths - 1).cumsum(0).tolist()]
    assert offsets.tolist() == accepted + [-1] * (3 * batch - len(accepted))


@pytest.mark.parametrize("width", [5, 600])
def test_moves_overlapping_entries_across_pages_and_nothing_else(width, any_device):
    torch.manual_seed(0)
    paths = [[0, 2, 3, 4], [0, 0, 0, 0], [0, 1, 6, 0], [0, 1, 2, 3]]
    lengths = [4, 1, 3, 4]
    contexts = [2, 0, 5, 3]
    cache = torch.randn(3, 12, 4, 2, width)
    page_table = torch.randperm(12).view(4, 3)
    expected = cache.clone()
    for path, length, context, pages in zip(paths, lengths, contexts, page_table, strict=True):
        for depth, node in enumerate(path[:length]):
            source = context + node
            destination = context + depth
            expected[:, pages[destination // 4], destination % 4] = cache[:, pages[source // 4], source % 4]
    cache = cache.to(any_device)
    page_table = page_table.to(any_device)
    packed = pack_paths(page_table.new_tensor(paths), page_table.new_tensor(lengths))
    move_kv(cache, page_table, page_table.new_tensor(contexts), *packed)
    assert torch.equal(cache.cpu(), expected)
