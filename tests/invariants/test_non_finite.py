"""NaN and infinity stay in the node where they arise, and end only a request whose own logits have them."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from decode import CudaGraphConfig, KvCacheConfig, RejectionSampling, RelaxedAcceptance, SamplingParams
from decode.drafters.merged import MergedDrafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine, NonFiniteLogits
from decode.eval.replay import Replay
from decode.verify.typical import TypicalAcceptance
from tests.support import tiny, tiny_t5

GREEDY = SamplingParams(12, ignore_eos=True)
SAMPLED = SamplingParams(12, 0.8, top_k=20, top_p=0.9, seed=5, logprobs=1, ignore_eos=True)
SMALL_PAGES = KvCacheConfig(tokens_per_block=4)
PROMPTS = [[5, 9, 77], list(range(10, 29)), list(range(99, 82, -1))]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("small"), num_hidden_layers=2)

    @cache
    def load(dtype, for_graphs=False):
        """A model for graphs is loaded on its own, because `graph_device` changes its device and its packing."""
        return tiny.load(folder, dtype)

    return load


@pytest.fixture
def break_tokens(monkeypatch):
    def break_tokens(target, tokens):
        """Makes the target's hidden states NaN wherever its input is one of the tokens."""
        weight = target.embed.weight.data.clone()
        weight[list(tokens)] = torch.nan
        monkeypatch.setattr(target.embed.weight, "data", weight)

    return break_tokens


def serve(target, drafter, prompts, params, **options):
    """Drives an engine as the server does, so that one request's error does not stop the others."""
    engine = Engine(
        target, drafter, EngineConfig(kv_cache=SMALL_PAGES, **{"max_batch_size": 4, "max_seq_len": 64} | options)
    )
    requests = [engine.request(prompt, params) for prompt in prompts]
    for request in requests:
        engine.submit(request)
    reported = set()
    while engine.busy:
        reported.update(request for request in engine.step() if request.finish_reason)
    assert reported == set(requests) and not engine.cache.pool.holders
    return engine, requests


def texts(requests):
    return [request.tokens for request in requests]


def unused_tokens(requests):
    return set(range(tiny.VOCAB_SIZE)).difference(*texts(requests))


def first_tokens_of_its_own(requests):
    """Finds a token from the third on in the first reply that no other text has, and returns the reply up to it."""
    first, *others = requests
    end = next(
        n
        for n in range(2, len(first.reply) - 1)
        if first.reply[n] in unused_tokens(others) and first.reply[n] not in first.tokens[: first.prompt_length + n]
    )
    return first.reply[: end + 1]


def assert_failed(request, reply):
    assert request.reply == reply
    assert request.finish_reason == "error" and isinstance(request.error, NonFiniteLogits)
    assert f"at token {len(reply) + 1} " in str(request.error)


@pytest.mark.parametrize("name", ["decoys", "random", "head", "recycle+lookahead", "self"])
@pytest.mark.parametrize(("dtype", "params"), [("float64", SAMPLED), ("float32", GREEDY)], ids=["twin", "c"])
def test_broken_rejected_nodes_leave_the_text_as_it_is(dtype, params, name, load, break_tokens):
    """Every token that the texts lack is broken, and that includes the 0 that pads prompts and trees."""
    target = load(dtype)
    _, plain = serve(target, None, PROMPTS, params)
    made = {"decoys": tiny.Oracle(plain, decoys=True), "random": tiny.RandomDrafter()}
    drafter = made.get(name) or tiny.drafter(name, target)
    assert 0 in unused_tokens(plain)
    break_tokens(target, unused_tokens(plain))
    _, found = serve(target, drafter, PROMPTS * 2, params)  # The later ones hit the prefix cache and reuse pages.
    assert texts(found) == texts(plain) * 2
    assert {request.finish_reason for request in found} == {"length"}
    assert found[-1].num_cached_tokens > 0
    if name == "decoys":
        assert tiny.acceptance(found).length > 3


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize(("dtype", "params"), [("float64", SAMPLED), ("float32", GREEDY), ("float32", SAMPLED)])
def test_a_request_whose_logits_are_not_finite_ends_alone(
    dtype, params, drafts, value, load, break_tokens, monkeypatch
):
    target = load(dtype)
    _, plain = serve(target, None, PROMPTS, params)
    reply = first_tokens_of_its_own(plain)
    break_tokens(target, reply[-1:])
    logits = target.logits
    monkeypatch.setattr(target, "logits", lambda states: logits(states).nan_to_num(value))
    drafter = tiny.Oracle(plain, depth=10, decoys=True) if drafts else None
    _, (in_prompt, in_reply, *others) = serve(target, drafter, [[7, reply[-1], 8], *PROMPTS], params)
    assert_failed(in_prompt, [])
    assert_failed(in_reply, reply)
    assert len(in_reply.logprobs) == (0 if params.logprobs is None else len(reply))
    assert texts(others) == texts(plain[1:])


@pytest.mark.parametrize(
    "verifier", [RejectionSampling(), TypicalAcceptance(), RelaxedAcceptance(3, 0.2, 9, 2)], ids=type
)
def test_every_verifier_stops_at_the_first_broken_node_that_it_accepts(verifier, load, break_tokens):
    target = load("float32")
    _, plain = serve(target, None, PROMPTS, SAMPLED)
    _, healthy = serve(target, tiny.Oracle(plain, decoys=True), PROMPTS, SAMPLED, verifier=verifier)
    reply = first_tokens_of_its_own(healthy)
    break_tokens(target, reply[-1:])
    _, (failed, *others) = serve(target, tiny.Oracle(plain, decoys=True), PROMPTS, SAMPLED, verifier=verifier)
    assert_failed(failed, reply)
    assert texts(others) == texts(healthy[1:])


@pytest.mark.parametrize("name", [None, "head"])
def test_the_error_is_found_in_a_replayed_step_that_runs_ahead(name, load, break_tokens, graph_device):
    target = load("float32", for_graphs=True)
    _, plain = serve(target, None, PROMPTS, GREEDY, cuda_graphs=None)
    reply, drafter = first_tokens_of_its_own(plain), name and tiny.drafter(name, target)
    break_tokens(target, {reply[-1], *unused_tokens(plain)})  # The graph's padding rows are broken too.
    engine, (failed, *others) = serve(target, drafter, PROMPTS, GREEDY, cuda_graphs=CudaGraphConfig([4]), overlap=True)
    assert engine.graphs.replays > 3
    assert_failed(failed, reply)
    assert texts(others) == texts(plain[1:])


def test_a_reply_may_end_with_a_broken_token(load, break_tokens):
    target = load("float32")
    _, plain = serve(target, None, PROMPTS, GREEDY)
    reply = first_tokens_of_its_own(plain)
    break_tokens(target, reply[-1:])
    stop = target.source.tokenizer.decode(reply[-1:])
    for ending in ({"max_tokens": len(reply)}, {"stop_token_ids": reply[-1:]}, {"stop": stop}):
        _, (found,) = serve(target, tiny.Oracle(plain, depth=10), PROMPTS[:1], replace(GREEDY, **ending))
        assert found.error is None and found.finish_reason in ("length", "stop")


def test_callers_that_run_an_engine_get_an_exception(load, break_tokens):
    target = load("float32")
    break_tokens(target, [77])
    engine = Engine(target, config=EngineConfig(max_batch_size=4))
    with pytest.raises(NonFiniteLogits, match="not finite"):
        next(engine.complete(engine.request(prompt, GREEDY) for prompt in PROMPTS))
    assert not engine.busy and not engine.cache.pool.holders
    with pytest.raises(NonFiniteLogits):
        Replay.generate(target, PROMPTS, GREEDY, [1])


class BrokenScores(tiny.Oracle):
    def __init__(self, finished, value):
        super().__init__(finished, decoys=True)
        self.value, self.generator = value, torch.Generator().manual_seed(0)

    def propose(self, batch):
        tree = super().propose(batch)
        broken = torch.rand(tree.cum_logprobs.shape, generator=self.generator) < 0.3
        return replace(tree, cum_logprobs=tree.cum_logprobs.masked_fill(broken, self.value))

    def on_target_logits(self, batch, nodes, logits):
        """Checks that pruning has kept the root, and the parent of every node that it kept."""
        tree = nodes.tree
        assert torch.equal(tree.tokens[:, 0], batch.last_token_ids) and (tree.cum_logprobs < torch.inf).all()
        assert torch.equal(tree.depths.gather(1, tree.parents)[:, 1:] + 1, tree.depths[:, 1:])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("use", ["pruned", "trimmed", "merged"])
def test_a_drafter_whose_scores_are_not_finite_only_drafts_badly(use, value, load):
    target = load("float32")
    _, plain = serve(target, None, PROMPTS, GREEDY)
    drafter = BrokenScores(plain, value)
    if use == "merged":
        drafter = MergedDrafter([drafter, tiny.RandomDrafter(4)])
    options = {"pruned": {"draft_limit": lambda _: 4}, "trimmed": {"adaptive_draft": True}, "merged": {}}[use]
    _, found = serve(target, drafter, PROMPTS, GREEDY, **options)
    assert texts(found) == texts(plain)


def test_a_rejected_node_of_an_encoder_decoder_reaches_no_other(tmp_path, break_tokens):
    target = tiny.load(tiny_t5.save_model(tmp_path, flan=True))
    _, plain = serve(target, None, PROMPTS, GREEDY)
    target.embed = target.model.get_decoder().embed_tokens
    target.embed.weight = torch.nn.Parameter(target.embed.weight.clone())  # The output matrix may share it.
    break_tokens(target, unused_tokens(plain))
    _, drafted = serve(target, tiny.RandomDrafter(), PROMPTS, GREEDY)
    assert texts(drafted) == texts(plain)
