"""However requests come, go and share the KV cache, each gets the text and the drafts that it gets alone."""

import random
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from decode import KvCacheConfig, SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.host import HostDrafter
from decode.drafters.merged import MergedDrafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from tests.support import tiny
from tests.support.engines import Erratic, ErraticBudget, assert_no_page_leaks

PAGE = 4
TEXT = list(range(10, 60))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny.load(tiny.save_model(tmp_path_factory.mktemp("small"), num_hidden_layers=2))


@pytest.fixture(scope="module")
def load(target):
    """Loads the model once for each backend, from inside a test, where its fixtures have chosen the kernels."""
    return cache(lambda backend, dtype: tiny.load(target.source.name, dtype))


class RecordingDrafter(HeadDrafter):
    """Notes the logits from which each draft begins, which depend on all that the head has cached."""

    def __init__(self, target):
        super().__init__(tiny.head(target, taps=[0, 1, 2]), TreeShape(2, 2, 4))
        self.seen = {}

    def prepare_inputs(self, step):
        self.requests = step.requests
        return super().prepare_inputs(step)

    def propose(self, batch):
        logits = self.draft_steps(batch).logits(1)
        self.seen.update(zip(zip(self.requests, batch.context_lens.tolist(), strict=True), logits, strict=True))
        return super().propose(batch)


@cache
def run_alone(target, prompt, max_tokens, seed):
    options = {"top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.5} if seed == 2 else {}
    params = SamplingParams(max_tokens, seed and 1.0, seed=seed, stop="e", stop_token_ids=range(40), **options)
    return tiny.decode(target, None, [prompt], params, cuda_graphs=None)[0]


def small_cache(tokens, **options):
    return KvCacheConfig(max_tokens=tokens, tokens_per_block=PAGE, **options)


def drafter_of(name, target, known):
    if name == "oracle":
        return tiny.Oracle(known, 3, decoys=True)
    return tiny.drafter(target.source.name if name == "model" else name, target)


ARRIVAL = st.tuples(
    st.integers(1, 22),  # the prompt's length; all prompts begin alike
    st.integers(60, 62),  # its last token
    st.sampled_from([1, 6, 14]),  # max_tokens
    st.integers(0, 2),  # the seed; 0 is greedy, and 2 has a filter and penalties
    st.integers(0, 8),  # the iteration at which it arrives
    st.none() | st.integers(0, 9),  # the iterations after which it is cancelled
)


MIXES = {
    "arrivals": st.lists(ARRIVAL, min_size=2, max_size=7),
    "name": st.sampled_from(["oracle", "head", "head+ngram", "suffix+recycle", "lookahead+self", "model"]),
    "tokens": st.sampled_from([60, 80]),
    "options": st.fixed_dictionaries({"overlap": st.booleans(), "max_num_tokens": st.sampled_from([5, 16, 64])}),
    "policy": st.sampled_from([None, Erratic, ErraticBudget]),
    "seed": st.integers(0, 9),
}
SHARES_ITS_FIXTURES = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]


@settings(max_examples=80)
@given(mix=st.fixed_dictionaries(MIXES))
def test_any_mix_of_arrivals_and_cancellations_equals_separate_runs(target, mix):
    check_mix(target, target, **mix)


@pytest.mark.slow
@settings(max_examples=20, suppress_health_check=SHARES_ITS_FIXTURES)
@given(mix=st.fixed_dictionaries(MIXES))
def test_any_mix_under_graph_replay(target, graph_device, load, mix):
    assert check_mix(load("graphs", "float32"), target, **mix).graphs.target.replays


@pytest.mark.slow
@settings(max_examples=5, suppress_health_check=SHARES_ITS_FIXTURES)
@given(mix=st.fixed_dictionaries(MIXES))
def test_any_mix_on_the_triton_kernels(target, reference_only, kernel_device, load, mix):
    check_mix(load("triton", "float32"), target, **mix)


def check_mix(target, reference, arrivals, name, tokens, options, policy, seed):
    alone = [
        run_alone(reference, (*TEXT[:length], last), max_tokens, seed)
        for length, last, max_tokens, seed, _, _ in arrivals
    ]
    known = sorted(alone, key=lambda request: len(request.tokens))
    drafter = drafter_of(name, target, known)
    config = EngineConfig(
        kv_cache=small_cache(tokens), max_batch_size=4, max_seq_len=40, adaptive_draft=bool(policy), **options
    )
    engine = Engine(target, drafter, config, draft_size_policy=policy and policy(drafter.size, seed))
    requests = [engine.request(old.tokens[: old.prompt_length], old.params) for old in alone]
    ended = []
    for iteration in range(300):
        for request, (*_, arrives, leaves) in zip(requests, arrivals, strict=True):
            if iteration == arrives:
                engine.submit(request)
            if leaves is not None and iteration == arrives + leaves:
                engine.cancel(request)
        ended += [request for request in engine.step() if request.finish_reason]
        if iteration > 8 and not engine.busy:
            break

    assert not engine.busy
    for request, expected in zip(requests, alone, strict=True):
        if request.finish_reason == "cancelled":
            assert request.tokens == expected.tokens[: len(request.tokens)] and request not in ended
        else:
            assert (request.tokens, request.text) == (expected.tokens, expected.text) and ended.count(request) == 1
    assert_no_page_leaks(engine)
    return engine


@pytest.mark.parametrize("overlap", [False, True])
def test_forty_requests_with_room_for_three(overlap, target):
    rng, params = random.Random(0), SamplingParams(16, ignore_eos=True)
    prompts = [[rng.randrange(300) for _ in range(rng.randint(2, 9))] for _ in range(40)]
    plain = tiny.decode(target, None, prompts, params)
    engine = Engine(target, tiny.drafter("head", target), EngineConfig(kv_cache=small_cache(3 * 28), overlap=overlap))
    requests = [engine.request(prompt, params) for prompt in prompts]
    for request in engine.run(requests):
        if rng.random() < 0.02:
            engine.cancel(request)
    survivors = [(r.tokens, p.tokens) for r, p in zip(requests, plain, strict=True) if r.finish_reason == "length"]
    assert 20 < len(survivors) < 40 and all(found == expected for found, expected in survivors)
    assert engine.scheduler.preemptions > 3
    assert_no_page_leaks(engine)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("pauses", [False, True])
def test_a_head_drafts_the_same_after_prefix_caching_pauses_and_preemption(pauses, overlap, target):
    # Some prompts part from the others just after a full page, whose last entry of the head then differs.
    prompts = [TEXT[:13], TEXT[:14], [*TEXT[:8], 7, 7], [*TEXT[:12], 9], TEXT[:13], [*TEXT[:9], 7]]
    params, drafters = SamplingParams(20, ignore_eos=True), [RecordingDrafter(target), RecordingDrafter(target)]
    engines = [
        Engine(
            target,
            drafters[0],
            EngineConfig(
                kv_cache=small_cache(999, enable_block_reuse=False), max_batch_size=1, draft_limit=lambda _: 1
            ),
        ),
        Engine(
            target,
            drafters[1],
            EngineConfig(kv_cache=small_cache(64), max_batch_size=3, adaptive_draft=pauses, overlap=overlap),
            draft_size_policy=Erratic(5, seed=0) if pauses else None,
        ),
    ]
    alone, together = ([engine.request(prompt, params) for prompt in prompts] for engine in engines)
    for engine, requests in zip(engines, (alone, together), strict=True):
        list(engine.run(requests))

    counterparts, compared = dict(zip(together, alone, strict=True)), 0
    for (request, context), logits in drafters[1].seen.items():
        if (expected := drafters[0].seen.get((counterparts[request], context))) is not None:
            torch.testing.assert_close(logits, expected)
            compared += 1
    assert compared > 40 and engines[1].scheduler.preemptions and any(request.num_cached_tokens for request in together)


def test_a_head_catches_up_on_shared_pages_that_it_has_not_seen(target):
    def first_draft(*earlier):
        engine = Engine(
            target, RecordingDrafter(target), EngineConfig(kv_cache=small_cache(32), draft_limit=lambda _: 4)
        )
        for prompt, max_tokens in (*earlier, (TEXT[:18], 2)):
            (request,) = engine.complete([engine.request(prompt, SamplingParams(max_tokens, ignore_eos=True))])
        return request.num_cached_tokens, engine.drafter.seen[request, 18]

    # The head fills these pages for another text. They are then taken by a reply that needs no draft.
    (reused, logits), (_, expected) = first_draft((TEXT[20:40], 6), (TEXT[:18], 1)), first_draft()
    assert reused == 17
    torch.testing.assert_close(logits, expected)


def test_a_prefix_is_prefilled_once_if_the_token_after_its_pages_agrees(target):
    engine, params = Engine(target, config=EngineConfig(kv_cache=small_cache(200))), SamplingParams(6, ignore_eos=True)

    def reused(prompt):
        (request,) = engine.complete([engine.request(prompt, params)])
        assert request.tokens == tiny.decode(target, None, [prompt], params)[0].tokens
        return request.num_cached_tokens

    assert [reused(p) for p in (TEXT[:13], TEXT[:13], TEXT[:12], [*TEXT[:8], 7, 7], TEXT[1:14])] == [0, 12, 8, 4, 0]


def test_a_cpu_keeps_only_one_context_of_old_prefixes(target):
    engine = Engine(target, config=EngineConfig(kv_cache=small_cache(9999), max_batch_size=8, max_seq_len=23))
    for start in range(20):
        list(engine.run([engine.request(TEXT[start : start + 17], SamplingParams(1))]))
    assert len(engine.cache.pool.idle) == 28 // PAGE


def test_a_long_prompt_does_not_hold_up_a_reply(target):
    engine, params = Engine(target, config=EngineConfig(max_num_tokens=10)), SamplingParams(20, ignore_eos=True)
    short, long = engine.request([5], params), engine.request(TEXT, params)
    engine.submit(short)
    engine.step()
    engine.submit(long)
    assert [engine.step() for _ in range(4)] == [[short]] * 4 and long.num_computed_tokens == 4 * 9


@pytest.mark.parametrize(("name", "ahead"), [("head", True), ("head+ngram", False)])
def test_a_step_is_launched_before_the_last_is_read_unless_the_drafter_needs_it(name, ahead, target, monkeypatch):
    engine, unread = Engine(target, tiny.drafter(name, target), EngineConfig(overlap=True)), []
    step = engine.runner.step
    monkeypatch.setattr(engine.runner, "step", lambda *args: unread.append(bool(engine.pending_step)) or step(*args))
    list(engine.run([engine.request([5], SamplingParams(9, ignore_eos=True))]))
    assert set(unread[1:]) == {ahead}


def test_penalties_leave_overlap_on(target, monkeypatch):
    # The favoured token would follow itself, if the step before had not just emitted it.
    params = SamplingParams(12, ignore_eos=True, logit_bias={7: 30}, repetition_penalty=100, frequency_penalty=1)
    engine, unread = Engine(target, tiny.drafter("head", target), EngineConfig(overlap=True)), []
    step = engine.runner.step
    monkeypatch.setattr(engine.runner, "step", lambda *args: unread.append(bool(engine.pending_step)) or step(*args))
    (request,) = engine.complete([engine.request([5], params)])
    assert all(unread[1:]) and request.tokens == tiny.decode(target, None, [[5]], params)[0].tokens


class KnowsTheReply(HostDrafter):
    """Drafts a wrong token, and beside it the next tokens of a known text."""

    def __init__(self, text, depth):
        super().__init__(depth, depth + 1)
        self.text = text

    def start(self, request):
        return None

    def draft(self, request, state):
        coming = tuple(self.text[len(request.tokens) :][: self.shape.depth])
        return {(coming[0] ^ 1,): -0.1} | {coming[:depth]: -0.2 for depth in range(1, len(coming) + 1)}


def test_each_merged_drafter_is_credited_with_the_accepted_tokens_that_it_proposed(llama):
    params = SamplingParams(16, ignore_eos=True)
    (plain,) = tiny.decode(llama, None, tiny.PROMPTS[:1], params)
    drafter = MergedDrafter([KnowsTheReply(plain.tokens, depth) for depth in (2, 4)])
    (request,) = tiny.decode(llama, drafter, tiny.PROMPTS[:1], params)
    assert (request.acceptance.steps, request.acceptance.by_drafter) == ({5: 3}, {0: 6, 1: 12})
