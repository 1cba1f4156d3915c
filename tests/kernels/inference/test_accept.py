import pytest
import torch

from spec_kernels import longest_path
from tests.support.tiny import random_tree


def written_out(tokens, parents, choices, stop_ids, budget):
    paths = {0: [0]}
    for node, parent in enumerate(parents[1:], start=1):
        if parent in paths and tokens[node] == choices[parent] and choices[parent] not in stop_ids:
            paths[node] = [*paths[parent], node]
    return max((path for path in paths.values() if len(path) <= budget), key=len)


@pytest.mark.parametrize("nodes", [1, 2, 9, 70])
def test_finds_the_longest_path_up_to_a_stop(nodes, any_device):
    torch.manual_seed(nodes)
    batch = 30
    tree = random_tree(batch, nodes, 2)
    tokens = tree.tokens.masked_fill(torch.rand(batch, nodes) < 0.1, -1)
    choices, budgets = torch.randint(2, (batch, nodes)), torch.randint(1, 7, (batch,))
    stop_ids = torch.where(torch.rand(batch, 3) < 0.15, 1, -1)
    args = [x.to(any_device) for x in (tokens, tree.parents, tree.depths, choices, stop_ids, budgets)]
    paths, lengths = longest_path(*args, tree.max_depth)
    expected = list(map(written_out, *(x.tolist() for x in (tokens, tree.parents, choices, stop_ids, budgets))))
    assert lengths.tolist() == list(map(len, expected))
    assert paths.tolist() == [path + [0] * (tree.max_depth + 1 - len(path)) for path in expected]
