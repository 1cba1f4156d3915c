"""Sliding-window layers give back the pages that they no longer need, and the text stays the same."""

import random
from dataclasses import replace
from itertools import count

import pytest
import torch

from decode import KvCacheConfig, SamplingParams
from decode.drafters.lm.layer_skip import SelfSpeculativeDrafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.kv_cache.layout import KVLayer, WindowSize
from tests.support import tiny
from tests.support.engines import assert_no_page_leaks, without_room_for_added_drafts
from tests.support.families import SUPPORTED
from tests.support.reference import SMALL_PAGES

PAGE = 4
PARAMS = SamplingParams(16, ignore_eos=True)
TEXT = random.Random(0).choices(range(2, tiny.VOCAB_SIZE), k=250)
LAYER_TYPES = ["sliding_attention", "full_attention"]
MODELS = {
    "qwen3": {"num_hidden_layers": 2},  # on the fused layers
    "gemma4_text": {"num_hidden_layers": 4, "layer_types": LAYER_TYPES * 2, "num_kv_shared_layers": 2},
}


@pytest.fixture(scope="module")
def target(request, tmp_path_factory):
    family = getattr(request, "param", "qwen3")
    folder = tiny.save_model(tmp_path_factory.mktemp(family), family, **SUPPORTED[family] | MODELS[family])
    return tiny.load(folder, "float32")


def make_engine(target, drafter=None, max_tokens=None, **options):
    kv_cache = KvCacheConfig(max_tokens=max_tokens, tokens_per_block=PAGE)
    config = EngineConfig(kv_cache=kv_cache, max_batch_size=3, max_num_tokens=14, adaptive_draft=False, **options)
    with without_room_for_added_drafts():
        engine = Engine(target, drafter, config)
    assert engine.cache.window_size
    return engine


def with_every_page(target, prompts):
    """Pages this large leave the windowed layers nothing to save."""
    options = {"kv_cache": KvCacheConfig(tokens_per_block=320, enable_block_reuse=False)}
    assert not Engine(target, None, EngineConfig(**options)).cache.window_size
    return tiny.decode(target, None, prompts, PARAMS, **options)


def run(engine, prompts):
    requests = [engine.request(prompt, PARAMS) for prompt in prompts]
    list(engine.run(requests))
    assert_no_page_leaks(engine)
    assert not engine.scheduler.window_pool.holders
    return requests


def texts(requests):
    return [request.tokens for request in requests]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("target", MODELS, indirect=True)
def test_the_text_is_the_same_with_trees_preemption_and_prefix_hits(target, overlap):
    prompts = [TEXT[:70], TEXT[70:130], TEXT[130:150], TEXT[:70], TEXT[:70], TEXT[:66] + TEXT[200:], TEXT[:30], [7]]
    expected = with_every_page(target, prompts)
    drafter = tiny.RandomDrafter(4) if overlap else tiny.Oracle(expected, depth=2, decoys=True)
    engine = make_engine(target, drafter, max_tokens=168, overlap=overlap)
    requests = run(engine, prompts)
    assert texts(requests) == texts(expected)
    assert engine.scheduler.preemptions and any(request.num_cached_tokens for request in requests)


def test_a_long_text_needs_no_more_window_pages_than_a_short_one(target):
    engine = make_engine(target, SelfSpeculativeDrafter([0], 2, 0))
    request = engine.request(TEXT, PARAMS)
    held = [len(engine.scheduler.window_pool.holders) for _ in engine.run([request])]
    assert texts([request]) == texts(with_every_page(target, [TEXT]))
    assert max(held) <= 9
    assert sorted(keys.shape[1] - 1 for keys, _ in engine.runner.store.runs) == [
        engine.cache.window_size.pages,
        engine.cache.pool.capacity,
    ]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_long_draft_from_a_prediction_has_its_window_pages(target, overlap):
    params = SamplingParams(100, ignore_eos=True)
    (expected,) = tiny.decode(target, None, [TEXT[:30]], params)
    engine = Engine(target, None, EngineConfig(kv_cache=SMALL_PAGES, max_num_tokens=14, overlap=overlap))
    assert engine.cache.window_size
    (request,) = engine.complete([engine.request(TEXT[:30], replace(params, prediction=expected.reply))])
    assert request.tokens == expected.tokens and request.acceptance.length > 4


def test_a_prefix_is_reused_only_where_its_window_is_still_there(target):
    engine = make_engine(target)
    prompts = [TEXT, TEXT, TEXT[:42], TEXT[:42], TEXT[:41] + TEXT[:9]]
    requests = [run(engine, [prompt])[0] for prompt in prompts]
    assert texts(requests) == texts(with_every_page(target, prompts))
    # The third finds its pages but not their window. Its own then take their place.
    assert [request.num_cached_tokens for request in requests] == [0, 249, 0, 41, 40]


@pytest.mark.parametrize("target", ["gemma4_text"], indirect=True)
def test_a_step_that_runs_out_of_memory_loses_no_window(target, monkeypatch):
    prompts = [TEXT[:48], TEXT[:48], TEXT[50:120]]
    engine = make_engine(target)
    step = engine.runner.step
    attempts = count()

    def fail_often(plan, guide):
        if plan.page_updates.window_copies is not None or (plan.chunks and next(attempts) % 3 == 1):
            engine.runner.page_table.update(plan.page_updates)
            pool = engine.scheduler.window_pool
            evicted = pool.take(pool.free)
            engine.runner.store.layers[0].values[evicted] = torch.nan
            pool.release(evicted)
            raise MemoryError
        return step(plan, guide)

    monkeypatch.setattr(engine.runner, "step", fail_often)
    monkeypatch.setattr(engine.token_budget, "record_out_of_memory", lambda step: None)
    requests = run(engine, prompts[:1]) + run(engine, prompts[1:])
    assert texts(requests) == texts(with_every_page(target, prompts)) and engine.num_steps_out_of_memory > 2


def test_the_other_layers_get_the_memory_that_windows_save(monkeypatch):
    monkeypatch.setattr("decode.kv_cache.cache.free_bytes", lambda device: 12_000)
    config = KvCacheConfig(free_gpu_memory_fraction=0.5, tokens_per_block=5)
    cpu = torch.device("cpu")
    layers = [KVLayer(1, 1, 1, cpu, window=8)] * 5 + [KVLayer(1, 1, 1, cpu)]  # A page takes 20 bytes in each.
    sizes = [None, WindowSize(8, 2, pages=60), WindowSize(8, 2, pages=10)]
    assert [config.pages([layers], torch.bfloat16, 1000, size) for size in sizes] == [50, 50, 250]
