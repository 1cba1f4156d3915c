"""The lossless verifiers keep the target's distribution, and the lossy ones accept what they promise."""

from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch
from scipy import stats

from decode import InputError, KvCacheConfig, SamplingParams
from decode.batch import VerifyBatch
from decode.core.packing import Packing
from decode.core.plain_data import map_tensors
from decode.core.request import Request
from decode.core.tree import Tree, TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.sampling.logits_processors import ScoredNodes, build_logits_processors
from decode.sampling.sampler import Sampler
from decode.verify.base import Verifier
from decode.verify.rejection import RejectionSampling
from decode.verify.relaxed import RelaxedAcceptance
from decode.verify.typical import TypicalAcceptance
from spec_kernels.inference.tree.tree_ops import PADDING
from tests.support import tiny
from tests.support.guards import NoCopies, NoValueDependence
from tests.support.sampling_options import PARAMS, PROMPTS

CHAIN, BUSH = [0, 0, 1], [0, 0, 0, 0, 1, 1, 2]  # the parents of their nodes
STATIC = [(0,), (1,), (2,), (0, 0), (0, 1), (1, 0)]
BEGIN, END = 4, 5
RULES = {
    "default": Verifier,
    "rejection": RejectionSampling,
    "typical": TypicalAcceptance,
    "relaxed": lambda: RelaxedAcceptance(3, 0.2, BEGIN, END),
}


def batch_of(params, prompt=(0,), copies=1):
    """Builds a batch with no KV cache. Copies of a request differ in their seeds."""
    requests = [Request(prompt, each, None, set(), 99) for each in params]
    sampler, rows = Sampler.of(requests), len(params) * copies
    if copies > 1:
        sampler = replace(map_tensors(lambda values: values.repeat(copies), sampler), seeds=torch.arange(rows))
    context, roots, max_lengths = (
        torch.full((rows,), n) for n in (len(prompt) - 1, prompt[-1], requests[0].max_length)
    )
    stop_ids = torch.tensor([*requests[0].stop_ids, -1]).expand(rows, -1)
    batch = VerifyBatch(None, None, None, 0, context, roots, sampler, max_lengths, stop_ids)
    batch.requests = requests
    return batch


def verify(verifier, batch, tree, logits):
    """Does the runner's part, for logits [B, N, V]."""
    nodes = ScoredNodes(tree, Packing.dense(*tree.tokens.shape, torch.device("cpu")), batch.context_lens)
    batch.verifier_inputs = verifier.prepare_inputs(batch.requests)
    logits = logits.flatten(0, 1)
    for processor in build_logits_processors(batch.requests):
        processor.apply(logits, nodes)
    return verifier.accept(batch, nodes, logits)


def tree_of(tokens, parents, draft_probs=None):
    depths = [0]
    for parent in parents[1:]:
        depths.append(depths[parent] + 1)
    shape = (torch.tensor(x).expand_as(tokens) for x in (parents, depths))
    return Tree(tokens, *shape, torch.zeros(tokens.shape), max(depths), draft_probs)


def assert_follows(seen, exact):
    assert set(seen) <= {key for key, p in exact.items() if p > 0}
    keys, scale = [key for key, p in exact.items() if p > 0], seen.total() / sum(exact.values())
    assert stats.chisquare([seen[key] for key in keys], [exact[key] * scale for key in keys]).pvalue > 1e-3


@pytest.mark.parametrize("parents", [CHAIN, BUSH], ids=["chain", "tree"])
@pytest.mark.parametrize("drafts", ["sampled", "likeliest", "likeliest, one-hot"])
@pytest.mark.parametrize("name", ["default", "rejection"])
def test_lossless_verifiers_keep_the_distribution(name, drafts, parents):
    """The target and the drafter are Markov chains over 5 tokens. Steps go on until each text has 3."""
    torch.manual_seed(0)
    target, count = torch.randn(5, 5), 20_000
    drafter = target + torch.randn(5, 5)
    batch = batch_of([SamplingParams(temperature=1.5, top_k=4)], copies=count)
    texts = torch.zeros(count, 10, dtype=torch.int64)
    for _ in range(3):
        nodes, depths = (
            [texts.gather(1, batch.context_lens[:, None])],
            tree_of(texts[:, : len(parents)], parents).depths,
        )
        for node, parent in enumerate(parents[1:], start=1):
            guesses = drafter[nodes[parent]]
            if drafts == "sampled":
                guesses = batch.sampler.draft_logprobs(guesses, batch.context_lens + depths[:, node], torch.arange(5))
            nodes.append(guesses.argsort(dim=2, descending=True)[:, :, parents[1:node].count(parent)])
        tokens = torch.cat(nodes, dim=1)
        draft_probs = batch.sampler.probs(drafter[tokens]) if drafts == "sampled" else None
        if drafts == "likeliest, one-hot":
            draft_probs = torch.eye(5)[drafter.argmax(1)][tokens]
        tree = tree_of(tokens, parents, draft_probs)
        tree.cum_logprobs[::7, -1] = PADDING
        verified = verify(RULES[name](), batch, tree, target[tokens])
        texts.scatter_(1, batch.context_lens[:, None] + torch.arange(1, 4), verified.tokens)
        batch.context_lens = batch.context_lens + verified.lengths
        assert set(verified.lengths.tolist()) == {1, 2, 3}

    p = (target.scatter(1, target.argmin(1, keepdim=True), -torch.inf).double() / 1.5).softmax(1).tolist()
    exact = {(a, b, c): p[0][a] * p[a][b] * p[b][c] for a, b, c in product(range(5), repeat=3)}
    assert_follows(Counter(map(tuple, texts[:, 1:4].tolist())), exact)


def test_a_fixed_draft_is_certain_and_a_sampled_one_is_accepted_as_often_as_can_be():
    count, soft = 20_000, torch.tensor([0.6, 0.4]).expand(20_000, 2, 2)
    batch, fixed = batch_of([SamplingParams(temperature=1)], copies=count), torch.zeros(count, 2, dtype=torch.int64)

    def judge(tokens, draft_probs):
        return verify(RejectionSampling(), batch, tree_of(tokens, [0, 0], draft_probs), torch.zeros(count, 2, 2))

    # Passing the drafter's soft distribution with a draft that was not sampled from it is the classic mistake.
    for draft_probs, share in ((None, 1 / 2), (soft, 5 / 6)):
        assert (judge(fixed, draft_probs).tokens[:, 0] == 0).float().mean() == pytest.approx(share, abs=0.01)
    sampled = batch.sampler.choose(soft.log(), torch.arange(2).expand(count, 2))
    assert (judge(sampled, soft).lengths == 2).float().mean() == pytest.approx(0.9, abs=0.01)


def test_a_later_sibling_is_verified_against_the_draft_probs_without_the_earlier():
    target, draft, count = torch.tensor([0.1, 0.3, 0.6]), torch.tensor([0.8, 0.15, 0.05]), 5000
    batch = batch_of([SamplingParams(temperature=1)], copies=count)
    drawn = batch.sampler.draft_logprobs(draft.log().expand(count, 1, 3), batch.context_lens + 1, torch.arange(3))[
        :, 0
    ].topk(2)
    tree = tree_of(
        torch.cat([batch.last_token_ids[:, None], drawn.indices], dim=1), [0, 0, 0], draft.expand(count, 3, 3)
    )
    verified = verify(RejectionSampling(), batch, tree, target.log().repeat(count, 3, 1))
    assert_follows(Counter(verified.tokens[:, 0].tolist()), dict(enumerate(target.tolist())))


def test_rejection_through_the_engine_keeps_the_distribution(tmp_path):
    target = tiny.load(tiny.save_model(tmp_path, num_hidden_layers=1, hidden_size=16, head_dim=4))
    head, model, count = tiny.head(target, kind="eagle", draft_vocab_size=3), target.source.load_model(), 3000
    tokens = head.token_ids.tolist()
    params = SamplingParams(4, 2.0, ignore_eos=True, logit_bias=dict.fromkeys(tokens, 100))
    params, drafter = [replace(params, seed=seed) for seed in range(count)], HeadDrafter(head, [(0,), (1,), (0, 0)])
    options = {"verifier": RejectionSampling(), "max_batch_size": 500, "max_seq_len": 8}
    done = tiny.decode(target, drafter, [[5]] * count, params, kv_cache=KvCacheConfig(tokens_per_block=4), **options)

    replies = list(product(range(3), repeat=4))
    places = torch.tensor(replies)
    logits = model(torch.nn.functional.pad(head.token_ids[places[:, :-1]], (1, 0), value=5)).logits[:, :, tokens]
    exact = (logits / 2).softmax(2).gather(2, places[:, :, None]).prod(1)[:, 0].tolist()
    assert_follows(Counter(tuple(map(tokens.index, r.reply)) for r in done), dict(zip(replies, exact, strict=True)))
    assert tiny.acceptance(done).steps[3] > count / 10


@pytest.mark.parametrize(
    ("shape", "size", "sampled"),
    [
        (TreeShape(3, 1, 3), 4, True),
        (TreeShape(3, 1, 3), 3, True),
        (STATIC, 7, True),
        (STATIC, 5, False),
        ([(0,), (2,), (0, 0)], 4, False),
        ([(0,), (1,), (1, 0)], 4, False),
        (TreeShape(3, 2, 6), 7, False),
    ],
)
@pytest.mark.parametrize("kind", ["eagle3", "medusa"])
def test_a_head_gives_draft_probs_only_for_ordered_samples(kind, shape, size, sampled, llama):
    engine = Engine(llama, HeadDrafter(tiny.head(llama, kind=kind), shape), EngineConfig(verifier=RejectionSampling()))
    engine.submit(engine.request([5, 9], SamplingParams(temperature=0.7, seed=1, ignore_eos=True)))
    engine.step()
    batch = tiny.next_draft_batch(engine, size)
    tree = engine.runner.step(tiny.next_plan(engine, size)).drafts.tree
    assert (tree.draft_probs is not None) == sampled
    for parent in tree.parents.unique() if sampled else ():
        children, probs = tree.tokens[0, 1:][tree.parents[0, 1:] == parent], tree.draft_probs[:, parent, None]
        drawn = batch.sampler.draft_logprobs(
            0.7 * probs.log(), batch.context_lens + tree.depths[:, parent] + 1, torch.arange(300)
        )
        assert probs.sum() == pytest.approx(1)
        assert children.tolist() == drawn.topk(len(children)).indices.flatten().tolist()
    assert tree.best(2).draft_probs is None and tree.merge(tree).draft_probs is None


@pytest.mark.parametrize("name", ["rejection", "typical", "relaxed"])
def test_options_hold_alone_or_batched_and_greedy_stays_greedy(name, llama):
    params = [replace(each, max_tokens=8) for each in PARAMS[2:7]]
    prompts = [
        [BEGIN, *prompt] if p.effective_temperature else prompt for prompt, p in zip(PROMPTS, params, strict=False)
    ]

    def run(**options):
        return tiny.decode(
            llama, HeadDrafter(tiny.head(llama), STATIC), prompts, params, verifier=RULES[name](), **options
        )

    alone, together, plain = run(max_batch_size=1), run(overlap=True), tiny.decode(llama, None, prompts, params)
    assert [request.reply for request in together] == [request.reply for request in alone]
    for request, expected in zip(together, plain, strict=True):
        assert request.params.effective_temperature or request.reply == expected.reply
        assert request.params.logprobs is None or [next(iter(place)) for place in request.logprobs] == request.reply


def emitted_by(verifier, probs, tokens, parents, prompt=(0,), **options):
    """Returns what one request emits. Each node has the same `probs`, unless there is a row for each."""
    batch, logits = batch_of([SamplingParams(seed=0, **options)], prompt), torch.tensor(probs).log()
    tree = tree_of(torch.tensor([[prompt[-1], *tokens]]), parents)
    verified = verify(verifier, batch, tree, logits.expand(1, len(parents), -1).clone())
    return verified.tokens[0, : verified.lengths[0]].tolist()


def test_typical_acceptance_takes_the_longest_plausible_path_and_then_the_likeliest():
    def accepted(tokens, parents, probs=(0.6, 0.2, 0.12, 0.08), **options):
        return emitted_by(TypicalAcceptance(), probs, tokens, parents, **{"temperature": 1} | options)[:-1]

    # 0.3 exp(-entropy) is 0.101, so the bar is 0.09. In the flat case it is 0.077.
    assert accepted([2, 3], CHAIN) == [2]
    assert accepted([3, 0], CHAIN) == []
    assert accepted([2, 3], CHAIN, (0.23, 0.3, 0.3, 0.085, 0.085)) == [2, 3]
    assert accepted([0, 2, 3, 2], [0, 0, 0, 1, 2]) == [2, 2]
    assert accepted([1, 2, 1, 0], [0, 0, 0, 1, 2]) == [2, 0]
    assert accepted([2, 1], CHAIN, temperature=0.5) == []
    assert accepted([1, 2], CHAIN, top_k=2) == [1]
    assert accepted([1, 1], CHAIN, frequency_penalty=2) == [1]
    assert accepted([2, 1], CHAIN, max_tokens=2) == [2]
    assert accepted([2, 1], CHAIN, stop_token_ids=[1], min_tokens=2) == [2]
    assert emitted_by(TypicalAcceptance(), (0.6, 0.2, 0.2), [2, 1], CHAIN, temperature=1, stop_token_ids=[2]) == [2]
    assert accepted([2, 1, 0], [0, 0, 0, 1], stop_token_ids=[2]) == [1]


def test_typical_acceptance_samples_its_bonus_among_the_plausible_tokens():
    batch, probs = batch_of([SamplingParams(temperature=1)], copies=5000), torch.tensor([0.6, 0.2, 0.12, 0.08])
    verified = verify(TypicalAcceptance(), batch, Tree.root(batch.last_token_ids), probs.log().repeat(5000, 1, 1))
    assert_follows(Counter(verified.tokens[:, 0].tolist()), {0: 0.6, 1: 0.2, 2: 0.12})


def test_relaxed_acceptance_holds_only_while_each_path_thinks():
    def emitted(tokens, parents=None, prompt=(BEGIN, 0), top=5, delta=0.2, **options):
        probs, verifier = (0.3, 0.2, 0.05, 0.14, 0.16, 0.15), RelaxedAcceptance(top, delta, BEGIN, END)
        return emitted_by(verifier, probs, tokens, parents or [0, *range(len(tokens))], prompt, **options)

    assert emitted([1, 3, 2, 1]) == [1, 3, 0]
    assert emitted([1, 3], top=4) == emitted([1, 3], delta=0.12) == [1, 0]
    assert emitted([0, 1], prompt=[0]) == emitted([0, 1], prompt=[BEGIN, END]) == [0, 0]
    assert emitted([1], prompt=[END, BEGIN]) == [1, 0]
    assert emitted([1, END, 0, 1]) == [1, END, 0, 0]
    assert emitted([END, 3, 1, 3], [0, 0, 0, 1, 2]) == [3, 3, 0]
    assert emitted([BEGIN, 0], prompt=[0], logit_bias={BEGIN: 1}) == [BEGIN, 0, BEGIN]
    assert emitted([1, 3, 1], stop_token_ids=[3]) == emitted([1, 3, 1], max_tokens=2) == [1, 3]
    assert emitted([1, 3], top=99, delta=1, stop_token_ids=[3], min_tokens=2) == [1, 0]


def test_relaxed_acceptance_follows_the_reply_from_step_to_step():
    verifier, batch, accepted = RelaxedAcceptance(2, 1, BEGIN, END), batch_of([SamplingParams()]), []
    for tokens in ([1], [BEGIN, 1], [1], [END, 1], [1]):
        batch.requests[0].emit(tokens)
        verified = verify(verifier, batch, tree_of(torch.tensor([[1, 1]]), [0, 0]), -torch.arange(6.0).repeat(1, 2, 1))
        accepted.append(verified.lengths.item() - 1)
    assert accepted == [0, 1, 1, 0, 0]


@pytest.mark.parametrize("name", RULES)
def test_no_verifier_or_option_syncs_and_the_lossy_verifiers_warn_once(name, llama, caplog, reference_only):
    engine = Engine(llama, HeadDrafter(tiny.head(llama), STATIC), EngineConfig(verifier=RULES[name]()))
    for index, params in enumerate(PARAMS):
        engine.submit(engine.request([5 + index, 9], params))
    engine.step()
    plan = tiny.next_plan(engine)
    with NoCopies(), NoValueDependence():
        verified = engine.runner.step(plan).verified
    assert len(plan.verify.logits_processors) == 3 and verified.logprobs
    assert caplog.text.count("changes the text") == (name in ("typical", "relaxed"))


def test_bad_settings_are_refused_by_name(llama):
    for verifier, name, values in [
        (TypicalAcceptance, "posterior_threshold", [0, 1.5, None]),
        (TypicalAcceptance, "posterior_alpha", [0, float("nan")]),
        (RelaxedAcceptance, "relaxed_topk", [0, 1.5]),
        (RelaxedAcceptance, "relaxed_delta", [-0.1, 2]),
        (RelaxedAcceptance, "end_thinking_phase_token", [-1, 128798]),
    ]:
        for value in values:
            with pytest.raises(InputError, match=name):
                verifier(**{name: value})
    with pytest.raises(InputError, match="ids end at 299"):
        Engine(llama, config=EngineConfig(verifier=RelaxedAcceptance()))
