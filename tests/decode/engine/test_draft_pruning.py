"""On a CPU, a step verifies only the nodes whose expected gain covers their cost. All timings are simulated."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from decode import SamplingParams
from decode.core.tree import Tree
from decode.engine.config import EngineConfig
from decode.engine.draft_size.budget import DraftOutcome, VerifyBudget
from decode.engine.draft_size.cost_model import PassCost
from decode.engine.draft_size.pruning import CostAwarePruning
from decode.engine.engine import Engine
from decode.engine.token_budget import ScheduledStep
from spec_kernels.inference.tree.budget import likeliest_first, share_budget
from tests.support import drafting, tiny
from tests.support.engines import accepted_of_chain

SIZE = 11


pass_cost = PassCost([1, 2, 1000], [12, 12, 1010])


def chains(*probabilities):
    scores = (torch.tensor(probabilities)[:, None] ** torch.arange(SIZE)).log()
    return Tree.chain(torch.zeros_like(scores, dtype=torch.int64), scores)


def verified_sizes(policy, tree, requests=None):
    requests = requests or [drafting.request([0]) for _ in tree.tokens]
    step = ScheduledStep({}, requests, len(requests) * (SIZE - 1))
    return policy.budget(step).select(tree).packing.counts.tolist()


def simulate(probs_at, batch_size=1, fixed=None, steps=1500, slow=()):
    """Returns the speed-up and the sizes verified. `probs_at` gives each step's claimed and true acceptance."""
    policy, rng = CostAwarePruning(SIZE, pass_cost), random.Random(0)
    requests = [drafting.request([0]) for _ in range(batch_size)]
    tokens, time, sizes = 0, 0.0, Counter()
    for step in range(steps):
        (claimed, true), drafted = probs_at(step), fixed or policy.choose(batch_size)
        counts = [drafted] * batch_size
        if drafted > 1 and not fixed:
            counts = verified_sizes(policy, chains(*[claimed] * batch_size), requests)
        outcomes = []
        for request, count in zip(requests, counts, strict=True):
            predicted = sum(claimed**depth for depth in range(1, count))
            outcomes.append(DraftOutcome(request, count - 1, predicted, [1] * accepted_of_chain(count - 1, true, rng)))
        seconds = pass_cost(sum(counts)) + 2 * (drafted > 1)
        policy.record(drafted, seconds * rng.uniform(0.9, 1.1) * (30 if step in slow else 1), outcomes)
        tokens += sum(1 + len(outcome.accepted_ranks) for outcome in outcomes)
        time += seconds
        sizes[counts[0]] += 1
    return tokens / time * pass_cost(batch_size) / batch_size, sizes


def test_a_sure_draft_is_verified_further_and_less_so_under_load():
    policy = CostAwarePruning(SIZE, pass_cost)
    assert [verified_sizes(policy, chains(probability)) for probability in (0.2, 0.6, 0.97)] == [[2], [5], [SIZE]]
    assert verified_sizes(policy, chains(*[0.6] * 8)) == [2] * 8
    assert policy.min_node_probability(8) > policy.min_node_probability(1) > 0


def test_an_easy_request_drafts_deep_while_a_hard_one_drafts_nothing():
    assert verified_sizes(CostAwarePruning(SIZE, pass_cost), chains(0.05, 0.97, 0.05, 0.6)) == [1, SIZE, 1, 3]


def test_a_request_whose_drafts_keep_failing_loses_its_share():
    policy, requests = CostAwarePruning(SIZE, pass_cost), [drafting.request([0]) for _ in range(2)]
    for _ in range(10):
        policy.record(SIZE, None, [DraftOutcome(requests[0], 3, 2.0, []), DraftOutcome(requests[1], 3, 2.0, [1] * 3)])
    failing, succeeding = verified_sizes(policy, chains(0.7, 0.7), requests)
    assert failing <= 2 and succeeding >= 5


def test_the_c_kernels_share_a_budget_as_the_reference_does():
    generator = torch.Generator().manual_seed(0)
    for price in (0.01, 0.1, 0.3, 0.6, 2):
        tree, shifts = tiny.random_tree(5, 12, 99, generator), torch.randn(5, generator=generator)
        tree.cum_logprobs[1, 7:] = -torch.inf
        arguments = tree.cum_logprobs, shifts, price * torch.arange(31.0), 30
        counts, *others = share_budget(*arguments)
        torch.testing.assert_close((counts, *others), share_budget.__wrapped__(*arguments))
        arguments = *tree.nodes, counts, int(counts.max())
        torch.testing.assert_close(likeliest_first(*arguments), likeliest_first.__wrapped__(*arguments))


@pytest.mark.parametrize("can_read", [True, False], ids=["on a CPU", "as on a GPU"])
def test_a_budget_keeps_the_likeliest_nodes_of_the_whole_batch_as_trees(can_read, request):
    if not can_read:
        request.getfixturevalue("reference_only")
    generator = torch.Generator().manual_seed(0)
    for max_nodes in (0, 1, 7, 20, 44):
        tree, shifts = tiny.random_tree(4, 12, 10**9, generator), torch.randn(4, generator=generator)
        selection = VerifyBudget(max_nodes, shifts).select(tree)
        best = (tree.cum_logprobs[:, 1:] + shifts[:, None]).flatten().topk(max_nodes).indices
        kept = selection.tree
        assert set(kept.tokens[:, 1:][kept.valid[:, 1:]].tolist()) == set(tree.tokens[:, 1:].flatten()[best].tolist())
        assert selection.packing.counts.tolist() == kept.valid.sum(1).tolist()
        assert selection.packing.num_rows == 4 + max_nodes
        assert drafting.chances(kept).items() <= drafting.chances(tree).items()


def test_it_beats_every_fixed_size_on_text_with_copied_stretches():
    def probs_at(step):
        return (0.97, 0.97) if step % 60 < 12 else (0.35, 0.35)

    speedup, sizes = simulate(probs_at)
    assert speedup > 1.1 * max(simulate(probs_at, fixed=size)[0] for size in range(1, SIZE + 1))
    assert sizes[1] < 60  # These are only trials: an expensive step on easy text does not pause speculation.


@pytest.mark.parametrize("hiccup", [None, *range(0, 24, 2)])
def test_neither_a_hard_start_nor_one_slow_step_leaves_speculation_paused(hiccup):
    _, sizes = simulate(lambda step: (0.4, 0.4 * (step > 16)), steps=200, slow=[hiccup])
    assert sizes[1] < 40


@pytest.mark.parametrize("start", [0, 40])
def test_the_end_of_a_slowdown_is_not_credited_to_plain_decoding(start):
    for length in range(1, 80):  # as while the weights are paged in. Some end just before a trial of a plain step.
        _, sizes = simulate(lambda step: (0.6, 0.6), steps=300, slow=range(start, start + length))
        assert sizes[1] < 60, length


@pytest.mark.parametrize(("claimed", "true"), [(0.95, 0), (0.1, 0), (0.9, 0.4), (0.4, 0.8), (0.6, 0.6)])
@pytest.mark.parametrize("batch_size", [1, 4, 32])
def test_wrong_scores_never_make_it_slower_than_plain(batch_size, claimed, true):
    speedup, _ = simulate(lambda step: (claimed, true), batch_size)
    best = max(simulate(lambda step: (claimed, true), batch_size, size, 300)[0] for size in (1, 2, 4, 8))
    assert speedup > max(0.97, 0.8 * best)


def test_no_draft_is_tried_where_even_a_perfect_one_would_not_pay():
    assert set(simulate(lambda step: (0.99, 0.99), batch_size=100, steps=300)[1]) == {1}
    assert CostAwarePruning(SIZE, pass_cost).choose(100) == 1 < CostAwarePruning(SIZE, pass_cost).choose(4)


def test_drafts_for_rejection_sampling_are_not_pruned():
    tree = replace(chains(0.1), draft_probs=torch.ones(1, SIZE, 4))
    assert verified_sizes(CostAwarePruning(SIZE, pass_cost), tree) == [SIZE]


@pytest.mark.parametrize("name", ["head", "head+ngram", "suffix+recycle", "lookahead", "self"])
@pytest.mark.parametrize("temperature", [None, 0.8])
def test_trees_of_changing_size_leave_the_text_alone(name, temperature, llama, monkeypatch):
    prompts, params = [[5, 9, 5, 9, 5], [7]], SamplingParams(24, temperature, seed=1, ignore_eos=True)
    monkeypatch.setattr(PassCost, "of", lambda target: pass_cost)
    engine, rng = Engine(llama, tiny.drafter(name, llama), EngineConfig(adaptive_draft=True)), random.Random(0)
    monkeypatch.setattr(
        engine.draft_size_policy, "choose", lambda batch_size: rng.choice([1, *[engine.drafter.size] * 3])
    )
    monkeypatch.setattr(engine.draft_size_policy, "_rate", lambda batch_size: 10 ** rng.uniform(-9, 1))
    requests = [engine.request(prompt, params) for prompt in prompts]
    list(engine.run(requests))
    assert [r.tokens for r in requests] == [r.tokens for r in tiny.decode(llama, None, prompts, params)]


def test_a_head_stops_drafting_where_it_is_unsure(llama, monkeypatch):
    monkeypatch.setattr(PassCost, "of", lambda target: pass_cost)
    engine, depths = Engine(llama, tiny.drafter("head", llama), EngineConfig(adaptive_draft=True)), []
    monkeypatch.setattr(engine.draft_size_policy, "choose", lambda batch_size: engine.drafter.size)
    select = VerifyBudget.select
    monkeypatch.setattr(VerifyBudget, "select", lambda self, tree: depths.append(tree.max_depth) or select(self, tree))
    for threshold in (0.0, 0.9):
        monkeypatch.setattr(
            engine.draft_size_policy, "min_node_probability", lambda batch_size, threshold=threshold: threshold
        )
        list(engine.run([engine.request([5, 9], SamplingParams(2, ignore_eos=True))]))
    assert depths == [engine.drafter.shape.depth, 1]
