"""Tests the search for a draft tree's longest accepted path."""

import pytest
import torch

from spec_kernels import longest_path
from tests.support.tiny import random_tree


def longest_path_in_python(tokens, parents, choices, stop_ids, max_length):
    paths = {0: [0]}
    for node, parent in enumerate(parents[1:], start=1):
        if parent in paths and tokens[node] == choices[parent] and choices[parent] not in stop_ids:
            paths[node] = [*paths[parent], node]
    return max((path for path in paths.values() if len(path) <= max_length), key=len)


@pytest.mark.parametrize(("nodes", "stops"), [(1, 3), (2, 3), (9, 20), (9, 0), (70, 3)])
def test_finds_the_longest_path_up_to_a_stop(nodes, stops, any_device):
    torch.manual_seed(nodes)
    batch = 30
    tree = random_tree(batch, nodes, 2)
    tokens = tree.tokens.masked_fill(torch.rand(batch, nodes) < 0.1, -1)
    choices = torch.randint(2, (batch, nodes))
    remaining_tokens = torch.randint(1, 7, (batch,))
    stop_ids = torch.where(torch.rand(batch, stops) * stops < 0.45, 1, -1)
    args = [x.to(any_device) for x in (tokens, tree.parents, tree.depths, choices, stop_ids, remaining_tokens)]
    paths, lengths = longest_path(*args, tree.max_depth)
    expected = list(
        map(longest_path_in_python, *(x.tolist() for x in (tokens, tree.parents, choices, stop_ids, remaining_tokens)))
    )
    assert lengths.tolist() == list(map(len, expected))
    assert paths.tolist() == [path + [0] * (tree.max_depth + 1 - len(path)) for path in expected]


def test_a_stop_id_counts_in_any_column(any_device):
    nodes = torch.tensor([[0, 1]], device=any_device).repeat(40, 1)
    stop_ids = 2 * torch.eye(40, 39, dtype=torch.int64, device=any_device) - 1
    ones = torch.ones_like(nodes)
    _, lengths = longest_path(ones, 0 * nodes, nodes, ones, stop_ids, 9 * ones[:, 0], 1)
    assert lengths.tolist() == [1] * 39 + [2]


@pytest.mark.parametrize("accepted", [[299], [200, 290], [5, 200]])
def test_the_lowest_accepted_child_wins_in_a_wide_tree(accepted, any_device):
    zeros = torch.zeros(1, 300, dtype=torch.int64, device=any_device)
    tokens = zeros.clone()
    tokens[0, accepted] = 1
    depths = torch.ones_like(zeros)
    depths[0, 0] = 0
    paths, _ = longest_path(tokens, zeros, depths, zeros + 1, zeros[:, :0], zeros[:, 0] + 9, 1)
    assert paths.tolist() == [[0, accepted[0]]]
