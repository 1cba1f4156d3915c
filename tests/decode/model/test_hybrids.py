"""A model with recurrent layers gives transformers' own text, however the engine cuts, drafts and reuses it."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from decode import CudaGraphConfig, InputError, KvCacheConfig, SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.lm.draft_model import DraftModelDrafter
from decode.drafters.lm.layer_skip import SelfSpeculativeDrafter
from decode.drafters.merged import MergedDrafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.engine.runner import recurrent_states
from decode.eval.replay import Replay
from decode.kv_cache.recurrent_store import RecurrentStore
from tests.support import hybrids, tiny
from tests.support.engines import Erratic, ErraticBudget, assert_no_page_leaks
from tests.support.guards import NoCopies, NoValueDependence
from tests.support.reference import SMALL_PAGES, hf_generate

QWEN = "qwen3_5_text"
ONE_OF_EACH_KIND = [QWEN, "nemotron_h", "lfm2"]
LENGTH = 14
GREEDY = SamplingParams(LENGTH, ignore_eos=True)
LONG_PROMPT = tiny.PROMPTS[2]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: hybrids.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def load(folder_of):
    return cache(lambda family, dtype="float32": tiny.load(folder_of(family), dtype))


def run(engine, prompts, params=GREEDY):
    requests = [engine.request(prompt, params) for prompt in prompts]
    list(engine.run(requests))
    assert_no_page_leaks(engine)
    return requests


def texts(requests):
    return [request.tokens for request in requests]


def alone(target, prompts, params=GREEDY):
    """Decodes with no draft and no prefix cache."""
    return tiny.decode(target, None, prompts, params, kv_cache=KvCacheConfig(enable_block_reuse=False))


def random_trees(target, plain):
    head = HeadDrafter(tiny.head(target, taps=[0, 1, 2]), TreeShape(2, 2, 4))
    return MergedDrafter([head, tiny.RandomDrafter(), tiny.Oracle(plain, decoys=True)])


@pytest.mark.parametrize("family", hybrids.FAMILIES)
def test_family_decodes_as_generate_does(family, load):
    target = load(family)
    expected = hf_generate(target, tiny.PROMPTS, LENGTH)
    plain = alone(target, tiny.PROMPTS)
    assert texts(plain) == expected

    chains, branches = tiny.Oracle(plain), tiny.Oracle(plain, decoys=True)
    for drafter, min_acceptance in [(chains, 4), (branches, 4), (random_trees(target, plain), 1.5)]:
        drafted = run(Engine(target, drafter, EngineConfig(kv_cache=SMALL_PAGES, max_num_tokens=24)), tiny.PROMPTS)
        assert texts(drafted) == expected and tiny.acceptance(drafted).length > min_acceptance

    engine = Engine(target, tiny.Oracle(plain, 2, True), EngineConfig(kv_cache=replace(SMALL_PAGES, max_tokens=68)))
    assert texts(run(engine, tiny.PROMPTS)) == expected and engine.scheduler.preemptions

    engine = Engine(target, tiny.RandomDrafter(), EngineConfig(kv_cache=SMALL_PAGES))
    (first,) = run(engine, [LONG_PROMPT])
    later = [LONG_PROMPT, [*LONG_PROMPT, 7, 8], [*first.tokens, 7, 8]]
    hits = run(engine, later)
    assert [request.num_cached_tokens for request in hits] == [40, 40, 40 + LENGTH]
    assert texts(hits) == hf_generate(target, later, LENGTH)


@pytest.mark.parametrize("family", hybrids.FAMILIES)
def test_packed_texts_have_the_hidden_states_of_each_alone(family, load):
    target = load(family)
    samples = [torch.tensor(prompt) for prompt in tiny.PROMPTS]
    taps = [1, 2, target.num_layers]
    packed = target.read(torch.cat(samples), list(map(len, samples)), taps, fused=True)
    stock = target.source.load_model(attn_implementation="eager")
    each = [stock(sample[None], output_hidden_states=True).hidden_states for sample in samples]
    for tap in taps:
        torch.testing.assert_close(packed[tap], torch.cat([states[tap][0] for states in each]), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_self_check_catches_a_state_that_is_not_committed(family, dtype, folder_of, monkeypatch):
    tiny.load(folder_of(family), dtype)
    monkeypatch.setattr(RecurrentStore, "commit", lambda *_: None)
    with pytest.raises(InputError, match="differ from transformers'"):
        tiny.load(folder_of(family), dtype)


@pytest.mark.parametrize("name", ["ngram", "suffix", "lookahead", "recycle", "head+ngram"])
def test_a_seed_gives_one_text_with_any_drafter_and_draft_size(name, load):
    target = load(QWEN)
    params = SamplingParams(LENGTH, ignore_eos=True, temperature=0.3, seed=5)
    drafter = tiny.drafter(name, target)
    config = EngineConfig(max_num_tokens=24, max_batch_size=3, adaptive_draft=True)
    engine = Engine(target, drafter, config, draft_size_policy=ErraticBudget(drafter.size, 0))
    assert texts(run(engine, tiny.PROMPTS, params)) == texts(alone(target, tiny.PROMPTS, params))


@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("family", [QWEN, "lfm2"])
def test_a_hybrid_that_drafts_for_itself_is_always_right(family, top_k, load):
    """With the second policy, the draft model has to catch up after pauses."""
    target = load(family, "float64")
    params = SamplingParams(13, ignore_eos=True)
    expected = texts(alone(target, tiny.PROMPTS, params))
    depth = 3 if top_k == 1 else 2

    def drafter():
        return DraftModelDrafter(target.source.name, depth, 0, top_k, 3 if top_k == 1 else 12)

    drafted = run(Engine(target, drafter(), EngineConfig(max_num_tokens=24)), tiny.PROMPTS, params)
    assert texts(drafted) == expected and tiny.acceptance(drafted).length == depth + 1

    paused = drafter()
    engine = Engine(target, paused, EngineConfig(adaptive_draft=True), draft_size_policy=Erratic(paused.size, 0))
    assert texts(run(engine, tiny.PROMPTS, params)) == texts(run(engine, tiny.PROMPTS, params)) == expected


@pytest.mark.parametrize("skipped", [0, 1])
def test_a_skipped_layer_leaves_the_others_their_own_states_and_pages(skipped, folder_of):
    """A layer that adds nothing can be skipped at no loss, so every draft is accepted."""
    target = tiny.load(folder_of(QWEN))
    for name, weight in target._layers[skipped].named_parameters():
        if any(part in name for part in ("o_proj", "out_proj", "down_proj")):
            weight.zero_()
    params = SamplingParams(13, ignore_eos=True)
    drafted = run(Engine(target, SelfSpeculativeDrafter([skipped], 3, 0)), tiny.PROMPTS, params)
    assert texts(drafted) == texts(alone(target, tiny.PROMPTS, params)) and tiny.acceptance(drafted).length == 4


def test_replay_takes_the_steps_of_live_decoding(load):
    target = load(QWEN)
    params = replace(GREEDY, seed=0)
    plain = alone(target, tiny.PROMPTS, params)
    steps = Replay.generate(target, tiny.PROMPTS, params, [0, 1, 2]).steps(random_trees(target, plain))
    live = tiny.decode(target, random_trees(target, plain), tiny.PROMPTS, params)
    assert sorted(step.emitted for step in steps) == sorted(n for r in live for n in r.acceptance.steps.elements())


def test_where_a_prompt_can_go_on_from(load):
    target = load(QWEN)
    engine = Engine(target, None, EngineConfig(kv_cache=SMALL_PAGES, max_num_tokens=16))
    for prompt, num_cached in [
        (LONG_PROMPT[:39], 0),
        ([*LONG_PROMPT[:39], 3], 38),  # the end of a prompt, inside a page
        ([*LONG_PROMPT[:36], 3, 3], 28),  # A template has rewritten the tail.
        ([*LONG_PROMPT[:18], 4, 4], 0),  # The pages are there, and the state is not.
        ([*LONG_PROMPT[:18], 5, 5], 16),  # The request before has saved it.
    ]:
        (request,) = run(engine, [prompt])
        assert request.num_cached_tokens == num_cached and [request.tokens] == texts(alone(target, [prompt]))


def test_replies_to_one_prompt_prefill_it_once(load):
    requests = run(Engine(load(QWEN)), [LONG_PROMPT] * 3)
    assert [request.num_cached_tokens for request in requests] == [0, 40, 40]
    assert texts(requests) == texts(alone(load(QWEN), [LONG_PROMPT])) * 3


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("end", ["length", "token", "string"])
def test_the_next_turn_is_right_however_a_reply_ended(end, overlap, load):
    target = load(QWEN)
    (whole,) = alone(target, [LONG_PROMPT])
    words = [token for token in whole.reply[2:] if target.source.tokenizer.decode([token]).isascii()]
    stops = {"token": {"stop_token_ids": [words[0]]}, "string": {"stop": [target.source.tokenizer.decode(words[:1])]}}
    drafter = DraftModelDrafter(target.source.name, 3, 0)
    engine = Engine(target, drafter, EngineConfig(kv_cache=SMALL_PAGES, overlap=overlap))
    (first,) = run(engine, [LONG_PROMPT], replace(GREEDY, **stops.get(end, {})))
    assert first.finish_reason == ("length" if end == "length" else "stop")
    (second,) = run(engine, [[*first.tokens, 7]])
    assert [second.tokens] == texts(alone(target, [[*first.tokens, 7]]))
    assert second.num_cached_tokens == len(first.tokens) - 1 or end == "string"


@pytest.mark.parametrize("num_saved", [0, 1, 3])
def test_saved_states_are_evicted_without_harm(num_saved, load, monkeypatch):
    monkeypatch.setattr(recurrent_states, "MIN_SAVED_STATES", num_saved)
    target = load(QWEN)
    prompts = [[*LONG_PROMPT[: 9 + 8 * (n % 4)], n // 8] for n in range(16)] + [LONG_PROMPT] * 2
    config = EngineConfig(kv_cache=SMALL_PAGES, max_batch_size=2, max_num_tokens=16, overlap=True)
    params = SamplingParams(3, ignore_eos=True)
    requests = run(Engine(target, None, config), prompts, params)
    assert texts(requests) == texts(alone(target, prompts, params))
    assert any(request.num_cached_tokens for request in requests) == (num_saved > 1)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("stage", ["before", "after"])
def test_a_step_that_runs_out_of_memory_around_its_commit_changes_no_text(stage, overlap, load):
    target = load(QWEN)
    prompts = [LONG_PROMPT[:11], LONG_PROMPT[:11], [8, 3]]
    expected = texts(alone(target, prompts))
    for failing_step in range(4):
        engine = Engine(target, None, EngineConfig(kv_cache=SMALL_PAGES, overlap=overlap))
        states = engine.runner.states
        countdown = iter(range(failing_step, -1000, -1))

        def commit(*args, commit=states.commit, countdown=countdown):
            fails = next(countdown) == 0
            if stage == "after" or not fails:
                commit(*args)
            if fails:
                raise torch.OutOfMemoryError

        states.commit = commit
        assert texts(run(engine, prompts)) == expected and engine.num_steps_out_of_memory == 1
        if failing_step != 1:  # That step copies a page for the second request, which then starts again.
            assert bool(engine.scheduler.preemptions) == (stage == "after")


@pytest.mark.parametrize(("family", "name"), [(QWEN, "head"), ("lfm2", "layer-skip")])
def test_graphs_with_padding_and_overlap_give_the_same_text(family, name, graph_device, folder_of):
    target = tiny.load(folder_of(family))
    drafter = tiny.drafter(name, target) if name == "head" else SelfSpeculativeDrafter([0], 2, 0)
    params = SamplingParams(6, ignore_eos=True)
    sizes = {"max_batch_size": 2, "max_seq_len": 32, "max_num_tokens": 8}
    engine = Engine(target, drafter, EngineConfig(cuda_graphs=CudaGraphConfig([2]), overlap=True, **sizes))
    prompts = [tiny.PROMPTS[0], tiny.PROMPTS[1], LONG_PROMPT[:11]]
    expected = tiny.decode(target, None, prompts, params, cuda_graphs=None)
    assert texts(run(engine, prompts, params)) == texts(expected)
    assert engine.graphs.target.replays and engine.graphs.drafter.replays


@pytest.mark.parametrize("family", [QWEN, "lfm2"])
def test_a_step_has_no_host_sync(family, folder_of, reference_only):
    target = tiny.load(folder_of(family), "float32")
    engine = Engine(target, tiny.drafter("head", target), EngineConfig(overlap=True))
    running = engine.run(engine.request(prompt, GREEDY) for prompt in tiny.PROMPTS[:2])
    next(running)
    engine.submit(engine.request([5, 9, 7, 4], GREEDY))
    engine.scheduler.admit()
    plan = engine.planner.plan(engine._schedule())
    assert plan.chunks and plan.propose and plan.state_saves
    with NoCopies(), NoValueDependence():
        engine.runner.step(plan)


@pytest.mark.gpu
def test_the_engine_decodes_on_the_triton_kernels(load, folder_of, request):
    params = SamplingParams(4, ignore_eos=True)
    plain = alone(load(QWEN), tiny.PROMPTS[:1], params)
    request.getfixturevalue("kernel_device")
    target = tiny.load(folder_of(QWEN), "float32")
    drafted = tiny.decode(target, tiny.Oracle(plain, 2, decoys=True), tiny.PROMPTS[:1], params)
    assert texts(drafted) == texts(plain)
