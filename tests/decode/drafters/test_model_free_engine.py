"""Runs the model-free drafters in the engine."""

import pytest
import torch

from decode import KvCacheConfig, NGramDecodingConfig, SamplingParams
from decode.drafters.merged import MergedDrafter
from decode.drafters.model_free.datastore import Datastore
from decode.drafters.model_free.lookahead import LookaheadDecodingConfig
from decode.drafters.model_free.rest import RESTDecodingConfig
from decode.drafters.model_free.suffix_automaton import SuffixAutomatonDecodingConfig
from decode.drafters.model_free.token_recycling import TokenRecyclingDecodingConfig
from decode.drafters.user_provided import UserProvidedDecodingConfig
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from tests.support import tiny
from tests.support.guards import NoCopies, NoValueDependence

OPTIONS = [{}, {"temperature": 0.7, "top_k": 3}, {}, {"temperature": 1.5}, {}]
PARAMS = [SamplingParams(36, seed=n, ignore_eos=True, **options) for n, options in enumerate(OPTIONS)]
NAMES = ["ngram", "public ngram", "automaton", "rest", "lookahead", "recycling", "user"]


class Copier:
    """Drafts, as a user's drafter, what followed the first occurrence of the last token."""

    def prepare_draft_tokens(self, scheduled_requests, resource_manager):
        for request in scheduled_requests.generation_requests:
            tokens = request.get_tokens(0)
            request.py_draft_tokens = tokens[tokens.index(tokens[-1]) + 1 :][:3]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Loads a model that repeats itself, since it uses few tokens. Its next token still depends on the context."""
    target = tiny.load(tiny.save_model(tmp_path_factory.mktemp("few"), num_hidden_layers=2, initializer_range=0.05))
    target.lm_head.register_forward_hook(lambda _, __, logits: logits * 8 - 99 * (torch.arange(tiny.VOCAB_SIZE) > 9))
    return target


@pytest.fixture(scope="module")
def plain(target):
    return [request.tokens for request in tiny.decode(target, None, tiny.PROMPTS, PARAMS)]


@pytest.fixture(scope="module")
def build(target, plain, tmp_path_factory):
    Datastore.build(text[:-12] for text in plain).save(store := tmp_path_factory.mktemp("store"), target.source.spec)
    configs = [
        NGramDecodingConfig(max_draft_len=5, is_use_oldest=False, is_public_pool=False),
        NGramDecodingConfig(max_draft_len=5),
        SuffixAutomatonDecodingConfig(max_draft_len=6),
        RESTDecodingConfig(datastore=store),
        LookaheadDecodingConfig(),
        TokenRecyclingDecodingConfig(),
        UserProvidedDecodingConfig(max_draft_len=3, drafter=Copier()),
    ]

    def build(name, with_head=False):
        drafter = configs[NAMES.index(name)].build(target.source.spec)
        return MergedDrafter([tiny.drafter("head", target), drafter]) if with_head else drafter

    return build


@pytest.mark.parametrize(("batch", "with_head"), [(1, False), (5, False), (5, True)])
@pytest.mark.parametrize("name", NAMES)
def test_the_text_is_plain_decodings_and_drafts_are_accepted(name, batch, with_head, target, plain, build):
    drafter = build(name, with_head)
    found = tiny.decode(target, drafter, tiny.PROMPTS, PARAMS, max_batch_size=batch, overlap=batch > 1)
    assert [request.tokens for request in found] == plain
    assert tiny.acceptance(found).length > 1.3
    assert not getattr(drafter, "states", None)


@pytest.mark.parametrize("with_head", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_the_text_survives_preemption_and_a_draft_that_shrinks_and_pauses(name, with_head, target, plain, build):
    limits = iter([0, 0, 9, 2, 0, 1, 20] * 100)
    cache = KvCacheConfig(max_tokens=120, tokens_per_block=4)
    engine = Engine(
        target, build(name, with_head), EngineConfig(kv_cache=cache, draft_limit=lambda _: next(limits), overlap=True)
    )
    requests = list(map(engine.request, tiny.PROMPTS, PARAMS))
    list(engine.run(requests))
    assert [request.tokens for request in requests] == plain
    assert engine.scheduler.preemptions
    assert tiny.acceptance(requests).length > 1.1


@pytest.mark.parametrize("name", NAMES)
def test_the_step_has_no_host_sync_and_its_tree_is_in_order(name, target, build, reference_only):
    engine = Engine(target, build(name))
    run = engine.run(map(engine.request, tiny.PROMPTS, PARAMS))
    for _ in range(20):
        next(run)
    plan = tiny.next_plan(engine)
    with NoCopies(), NoValueDependence():
        tree = engine.runner.step(plan).drafts.tree
    assert tree.valid[:, 1:].any()
    assert (tree.cum_logprobs <= tree.cum_logprobs.gather(1, tree.parents)).all()
    assert (tree.parents[:, 1:] < torch.arange(1, tree.size))[tree.valid[:, 1:]].all()
    assert (tree.depths == tree.depths.gather(1, tree.parents) + 1)[:, 1:][tree.valid[:, 1:]].all()
