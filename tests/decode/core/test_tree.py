"""Tests merging and pruning of draft trees."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from decode.core.tree import Tree
from spec_kernels.inference.tree.tree_ops import PADDING, best_nodes, mark_ancestors, merge_trees, rank_nodes
from tests.support.drafting import chances

path_sets = st.lists(st.lists(st.integers(0, 2), max_size=4).map(tuple), max_size=6)


def build(paths, seed, padding=2):
    """Returns the tree of every prefix of `paths`, with random scores that never rise along a path."""
    generator = torch.Generator().manual_seed(seed)
    nodes = sorted({path[:n] for path in [(), *paths] for n in range(len(path) + 1)}, key=lambda p: (len(p), p))
    parents, scores = [nodes.index(path[:-1]) for path in nodes], [0.0]
    for parent in parents[1:]:
        scores.append(scores[parent] - max(0, torch.randn((), generator=generator).item()))  # half are ties
    rows = [[(9, *path)[-1] for path in nodes] + [0] * padding, parents + [0] * padding]
    rows += [[len(path) for path in nodes] + [1] * padding, scores + [PADDING] * padding]
    return Tree(*(torch.tensor([row]) for row in rows), 4)


@given(path_sets, path_sets)
def test_merging_keeps_each_path_once_and_combines_probabilities(first, second):
    a, b = build(first, 0), build(second, 1)
    one, two = chances(a), chances(b)
    expected = {path: 1 - (1 - one.get(path, 0)) * (1 - two.get(path, 0)) for path in one | two}
    assert chances(a.merge(b)) == pytest.approx(expected, abs=1e-6)


@given(path_sets, path_sets, st.integers(1, 12))
def test_the_best_nodes_form_a_tree(first, second, size):
    merged = build(first, 0).merge(build(second, 1))
    everything, kept = chances(merged), chances(merged.best(size))
    assert kept.items() <= everything.items()
    assert sorted(kept.values()) == sorted(everything.values())[-size:]


@given(path_sets, path_sets, st.integers(1, 6))
def test_the_c_kernels_equal_their_reference_implementations(first, second, size):
    a, b = build(first, 0), build(second, 1)
    merged = Tree(*(field.expand(2, -1) for field in a.merge(b).nodes), 4)
    for operation, args in [
        (merge_trees, (*(x.expand(2, -1) for x in a.nodes), [x.expand(2, -1) for x in b.nodes], 4)),
        (mark_ancestors, (merged.parents, 4)),
        (rank_nodes, (merged.cum_logprobs,)),
        (best_nodes, (*merged.nodes, size)),
    ]:
        torch.testing.assert_close(operation(*args), operation.__wrapped__(*args))
