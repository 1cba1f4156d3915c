"""Checks the model-free drafters' trees, on cases that can be worked by hand."""

import sys
from itertools import count

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from decode import InputError, NGramDecodingConfig
from decode.core.tree import Tree
from decode.drafters.model_free.lookahead import LookaheadDecodingConfig, LookaheadDrafter
from decode.drafters.model_free.ngram import NGramDrafter
from decode.drafters.model_free.suffix_automaton import SuffixAutomaton, SuffixAutomatonDecodingConfig
from decode.drafters.model_free.token_recycling import TokenRecyclingDecodingConfig, TokenRecyclingDrafter
from spec_kernels.inference.tree.tree_ops import PADDING
from tests.support import tiny
from tests.support.drafting import branches, drafted, leaves, request, show_logits, staged


@pytest.mark.parametrize("keep_all", [False, True])
@pytest.mark.parametrize(("oldest", "draft"), [(True, (3, 1)), (False, (4, 1))])
def test_ngram_prefers_the_oldest_or_the_newest_match(oldest, draft, keep_all):
    config = NGramDecodingConfig(max_draft_len=2, max_matching_ngram_size=2, is_use_oldest=oldest, is_keep_all=keep_all)
    assert leaves(drafted(config.build(None), [1, 2, 3, 1, 2, 4, 1, 2])) == [draft]


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 9, 2, 4, 1, 2], [(3, 9, 2)]),  # the longest match
        ([5, 6, 5], [(6, 5, 6)]),  # a loop goes on
        ([1, 2, 3], []),
        ([1], []),
    ],
)
def test_ngram_drafts(tokens, draft):
    assert leaves(drafted(NGramDrafter(3, 2), tokens)) == draft


@pytest.mark.parametrize(("keep_all", "firsts"), [(True, {3, 4}), (False, {4})])
def test_ngram_branches_if_it_keeps_all_matches(keep_all, firsts):
    draft = drafted(NGramDrafter(6, 2, keep_all=keep_all), [1, 2, 3, 1, 2, 4, 1, 2])
    assert {path[0] for path in draft} == firsts
    assert len(draft) == 6


def test_a_longer_match_gets_a_higher_probability():
    short, long = (drafted(NGramDrafter(1, 1), [*range(9), *range(start, 8)]) for start in (7, 0))
    assert short == {(8,): pytest.approx(0.2)}
    assert long[8,] > 0.7


@pytest.mark.parametrize(("public", "draft"), [(True, [(2, 3, 4)]), (False, [])])
def test_a_public_pool_outlives_its_requests(public, draft):
    drafter = NGramDecodingConfig(is_public_pool=public).build(None)
    staged(drafter, first := request([1, 2]))
    first.tokens += [3, 4]  # its last step
    drafter.release(first)
    assert not drafter.states
    assert leaves(drafted(drafter, [9, 1])) == draft
    assert leaves(drafted(drafter, [3])) == [path[2:] for path in draft]


@pytest.mark.parametrize("oldest", [False, True])
def test_a_public_pool_forgets_old_texts(oldest, monkeypatch):
    monkeypatch.setattr("decode.drafters.model_free.ngram.PUBLIC_NGRAMS", 50)
    drafter = NGramDrafter(2, 2, oldest=oldest, public=True)
    for start in range(10, 1000, 10):
        staged(drafter, one := request([1, 2, *range(start, start + 10)]))
        drafter.release(one)
        ngrams = [places for generation in drafter.public_pool.generations for places in generation.values()]
        assert len(ngrams) <= 100
        assert min(text[2] for places in ngrams for text, _ in places) > start - 60
    assert leaves(drafted(drafter, [10])) == []
    assert leaves(drafted(drafter, [980])) == [(981, 982)]


def test_the_tree_is_no_wider_than_its_longest_draft_or_the_limit():
    drafter, fresh, looping = NGramDrafter(8, 2), request([1, 2, 3]), request([5, 6, 5])
    assert staged(drafter, fresh)[1].size == 1
    _, tree = staged(drafter, fresh, looping, size=4)
    assert (tree.size, tree.max_depth, tree.valid.sum(1).tolist()) == (4, 3, [1, 4])
    # The last token of a reply is the bonus.
    assert staged(drafter, fresh, request([5, 6, 5], max_tokens=3))[1].size == 3


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60))
def test_the_automaton_finds_what_brute_force_does(tokens):
    automaton = SuffixAutomaton()
    for size, token in enumerate(tokens, start=1):
        automaton.append(token)
        repeats = (
            (end, length)
            for length in reversed(range(size))
            for end in range(length, size)
            if tokens[end - length : end] == tokens[size - length : size]
        )
        assert automaton.longest_repeat() == next(repeats)


def fibonacci_word(size):
    shorter, longer = [0], [0, 1]
    while len(longer) < size:
        shorter, longer = longer, longer + shorter
    return longer[:size]


@pytest.mark.parametrize(
    "text",
    [
        lambda size: [0] * (size - 1) + [1],
        lambda size: [0] + [1] * (size - 1),
        lambda size: torch.randint(2, (size,), generator=torch.Generator().manual_seed(0)).tolist(),
        fibonacci_word,
    ],
)
@pytest.mark.parametrize("size", [100, 5000])
def test_the_automaton_runs_a_constant_number_of_lines_a_token(text, size):
    automaton, tokens, events, tracer = SuffixAutomaton(), text(size), count(), sys.gettrace()

    def trace(*_):
        next(events)
        return trace

    sys.settrace(trace)
    try:
        for token in tokens:
            automaton.append(token)
    finally:
        sys.settrace(tracer)
    assert next(events) < 60 * size
    assert sum(map(len, automaton.edges)) < 3 * size  # which bounds the copying too


def test_the_automaton_drafts_from_the_longest_match_and_catches_up():
    drafter, one = SuffixAutomatonDecodingConfig(max_draft_len=6).build(None), request([*range(1, 8), 0, 2])
    assert leaves(drafted(drafter, one)) == [(3, 4, 5, 6)]  # four for each that matched
    one.tokens += [3, 4, 5, 9, 1, 2, 3, 4, 5]
    assert leaves(drafted(drafter, one)) == [(6, 7, 0, 2, 3, 4)]


def lookahead_step(drafter, one, reshape=lambda tree: tree):
    """Takes a step against a target that always predicts its input token plus one."""
    _, tree = staged(drafter, one)
    tree = reshape(tree)
    show_logits(drafter, tree, torch.nn.functional.one_hot(tree.tokens + 1, 100).float())
    one.tokens.append(one.tokens[-1] + 1)
    return branches(tree)


def with_window(columns):
    drafter, one = LookaheadDrafter(3, 3, 2), request([1])
    drafter.state(one).columns = columns
    return drafter, one


def test_lookahead_refines_its_window_and_drafts_the_ngrams():
    drafter, one = with_window([[0, 10], [2, 20], [30, 40]])
    assert set(lookahead_step(drafter, one)) == {(10,), (2,), (2, 20), (2, 30), (2, 30, 40)}
    second = lookahead_step(drafter, one)
    assert set(second) == {(11,), (20,), (20, 21), (20, 40), (20, 40, 41)}
    assert next(iter(second)) == (20,)  # an n-gram, and no longer a mere cell
    assert dict(drafter.state(one).ngrams) == {1: [(10, 11)], 2: [(20, 21)], 30: [(40, 41)]}


def test_lookahead_finds_its_cells_in_a_merged_and_pruned_tree():
    drafter, one = with_window([[0, 10], [2, 20], [30, 40]])
    # The other tree's 20 and 40 are on other paths than the window's.
    other = Tree.chain(torch.tensor([[1, 2, 7, 20, 40]]), torch.tensor([[0.0, -0.1, -0.2, -0.3, -0.4]]))
    assert (2, 30, 40) not in lookahead_step(drafter, one, lambda tree: other.merge(tree).best(8))
    staged(drafter, one)
    assert drafter.state(one).columns == [[2, 11], [20, 21], [30, 40]]


def test_lookahead_keeps_the_newest_ngrams_of_the_text():
    draft = drafted(LookaheadDrafter(1, 2, 2), [1, 5, 1, 6, 1, 7, 1, 6, 1])
    assert list(draft) == [(6,), (7,)]


def recycled(llama, tokens, scores, tops):
    """Returns a drafter that has seen logits for these chains, whose best two tokens at each node were `tops`."""
    drafter, tops = TokenRecyclingDrafter(3, 4), torch.tensor(tops)
    drafter.prepare(llama, 2)
    logits = torch.zeros(*tops.shape[:2], tiny.VOCAB_SIZE)
    logits.scatter_(2, tops, torch.tensor([30.0, 28.0]).expand(tops.shape))
    show_logits(drafter, Tree.chain(torch.tensor(tokens), torch.tensor(scores)), logits)
    return drafter


def test_recycling_follows_the_successors_of_every_node(llama):
    drafter = recycled(llama, [[1, 2, 3]], [[0.0, -1, -2]], [[[2, 7], [3, 8], [4, 9]]])
    assert list(drafted(drafter, [1])) == [(2,), (2, 3), (7,), (2, 3, 4)]
    assert list(branches(staged(drafter, request([1]), size=3)[1])) == [(2,), (2, 3)]
    assert drafted(drafter, [4]) == {}


def test_recycling_learns_a_repeated_token_from_its_likeliest_node_and_nothing_from_padding(llama):
    tokens, scores = [[1, 2, 3], [1, 2, 2]], [[0.0, -2, PADDING], [0.0, -1, -3]]
    drafter = recycled(llama, tokens, scores, [[[10, 0], [11, 0], [12, 0]], [[13, 0], [14, 0], [15, 0]]])
    assert [list(drafted(drafter, [token]))[:1] for token in (1, 2, 3)] == [[(10,)], [(14,)], []]


@pytest.mark.parametrize(
    ("device", "options", "shape"),
    [
        ("cpu", {}, (7, 7)),
        ("cuda", {}, (8, 63)),
        ("cpu", {"max_draft_len": 12}, (12, 12)),
        ("cuda", {"max_total_draft_tokens": 2}, (2, 2)),
        ("cpu", {"max_draft_len": 3, "max_total_draft_tokens": 20}, (3, 20)),
    ],
)
def test_a_tree_is_small_by_default_on_a_cpu(device, options, shape, monkeypatch):
    monkeypatch.setattr("decode.core.hardware.default_device", lambda: torch.device(device))
    built = TokenRecyclingDecodingConfig(**options).build(None).shape
    assert (built.depth, built.tokens) == shape


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (NGramDecodingConfig, {"max_matching_ngram_size": 0}),
        (SuffixAutomatonDecodingConfig, {"max_draft_len": 65}),
        (LookaheadDecodingConfig, {"max_ngram_size": 1}),
        (LookaheadDecodingConfig, {"max_window_size": 0}),
        (LookaheadDecodingConfig, {"max_verification_set_size": 200}),
        (TokenRecyclingDecodingConfig, {"max_total_draft_tokens": 2, "max_draft_len": 3}),
    ],
)
def test_bad_settings_are_named(config, options):
    with pytest.raises(InputError, match=next(iter(options))):
        config(**options).build(None)
