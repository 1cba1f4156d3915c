"""A head is replaced while requests run. They keep their text, and are drafted as if it had been there all along."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest

from decode import LLM, HeadDecodingConfig, InputError, KvCacheConfig, NGramDecodingConfig, SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head import drafter as head_drafter
from decode.engine.config import EngineConfig
from decode.engine.drafter_update import update_drafter
from decode.engine.engine import Engine
from decode.engine.engine_thread import EngineThread
from decode.llm import loaded_heads
from heads.formats.native import SavedHead
from tests.support import hybrids, tiny
from tests.support.engines import assert_no_page_leaks
from tests.support.gate import PATIENCE, gated, until

PARAMS = SamplingParams(24, temperature=1.0, seed=3, ignore_eos=True)
PROMPTS = [list(range(10, 90)), [5, 9, 77]]


def save(folder, target, scale=1.0, **options):
    head = tiny.head(target, **options)
    for weight in head.parameters():
        weight.data *= scale
    SavedHead(head, target.weights_hash, asdict(TreeShape(3, 2, 6))).save(folder)
    return folder


@pytest.fixture(scope="module")
def other_folder(llama, tmp_path_factory):
    return save(tmp_path_factory.mktemp("other"), llama, scale=1.5, draft_vocab_size=150)


def make_llm(folder, head, dtype="float64", max_concurrency=None, **options):
    config = HeadDecodingConfig(speculative_model=head, max_concurrency=max_concurrency)
    return LLM(folder, speculative_config=config, adaptive_draft=False, dtype=dtype, max_batch_size=2, **options)


def record_drafts(llm):
    """Returns a dict that gains each tree's tokens, by the length of its context."""
    runner = llm.engine_thread.engine.runner
    draft = runner._drafts
    trees = {}

    def recorded(plan, batch, guide):
        selection = draft(plan, batch, guide)
        if plan.propose and not plan.chunks:
            trees.update(zip(batch.context_lens.tolist(), selection.tree.tokens.tolist(), strict=True))
        return selection

    runner._drafts = recorded
    return trees


def swap_midway(llm, folder, trees):
    """Loads a head after four iterations, clears `trees`, and returns the replies."""
    engine_thread = llm.engine_thread
    with ThreadPoolExecutor(1) as pool, gated(engine_thread.engine) as iterations:
        outputs = [engine_thread.prepare(prompt, PARAMS) for prompt in PROMPTS]
        engine_thread.submit(outputs)
        iterations.run_first(3)
        loading = pool.submit(llm.load_head, folder)
        until(lambda: engine_thread._calls or loading.done())
        iterations.release()
        loading.result(PATIENCE)
        assert not any(output.ended.done() for output in outputs)
        trees.clear()
    return [output.result(PATIENCE).outputs[0].token_ids for output in outputs]


def assert_swap_is_as_a_fresh_start(llama_folder, head_folder, other_folder, **options):
    fresh = make_llm(llama_folder, other_folder, **options)
    expected_trees = record_drafts(fresh)
    expected = [output.outputs[0].token_ids for output in fresh.generate(PROMPTS, PARAMS)]

    llm = make_llm(llama_folder, head_folder, **options)
    llm.generate(PROMPTS[0], PARAMS)  # The prefix cache now holds the old head's entries.
    trees = record_drafts(llm)
    assert swap_midway(llm, other_folder, trees) == expected
    shared = trees.keys() & expected_trees.keys()
    assert len(shared) > 20 and all(trees[length] == expected_trees[length] for length in shared)
    engine = llm.engine_thread.engine
    assert loaded_heads(engine.drafter) == loaded_heads(fresh.engine_thread.engine.drafter)
    assert_no_page_leaks(engine)
    return engine


@pytest.mark.parametrize("max_concurrency", [None, 8], ids=["prefills again", "catches up"])
def test_running_requests_get_the_new_heads_drafts(max_concurrency, llama_folder, head_folder, other_folder):
    assert_swap_is_as_a_fresh_start(llama_folder, head_folder, other_folder, max_concurrency=max_concurrency)


@pytest.mark.parametrize("max_concurrency", [None, 8], ids=["prefills again", "catches up"])
def test_a_target_with_recurrent_layers_keeps_its_states(max_concurrency, tmp_path):
    folder = hybrids.save(tmp_path / "model", next(iter(hybrids.FAMILIES)))
    target = tiny.load(folder)
    heads = [save(tmp_path / str(scale), target, scale, taps=[0, 1, 2]) for scale in (1.0, 1.5)]
    assert_swap_is_as_a_fresh_start(folder, *heads, max_concurrency=max_concurrency)


def test_graphs_are_captured_again(graph_device, llama_folder, head_folder, other_folder):
    engine = assert_swap_is_as_a_fresh_start(llama_folder, head_folder, other_folder, max_concurrency=8)
    assert engine.graphs.drafter.captured and engine.graphs.drafter.replays


def test_a_step_that_overlaps_is_read_first(llama):
    engine = Engine(llama, tiny.drafter("head", llama), EngineConfig(overlap=True))
    engine_thread = EngineThread(engine)
    output = engine_thread.prepare(PROMPTS[0], PARAMS)
    with ThreadPoolExecutor(1) as pool, gated(engine) as iterations:
        engine_thread.submit([output])
        iterations.run_first(3)
        updating = pool.submit(engine_thread.call_between_steps, lambda: update_drafter(engine, lambda: None))
        until(lambda: engine_thread._calls or updating.done())
    updating.result(PATIENCE)
    assert output.result(PATIENCE).outputs[0].token_ids == tiny.decode(llama, None, PROMPTS[:1], PARAMS)[0].reply


def test_the_old_head_is_freed(llama_folder, head_folder, other_folder):
    llm = make_llm(llama_folder, head_folder, dtype="float32")
    drafter = llm.engine_thread.engine.drafter
    old = [weakref.ref(drafter.trained_head), weakref.ref(drafter.head)]
    llm.generate(PROMPTS, PARAMS)
    llm.load_head(other_folder)
    gc.collect()
    assert [reference() for reference in old] == [None, None]
    llm.load_head()
    assert loaded_heads(drafter)[0].path == str(other_folder)


def test_a_head_that_fails_to_load_leaves_the_old_one(llama, llama_folder, head_folder, tmp_path, monkeypatch):
    llm = make_llm(llama_folder, head_folder)
    drafter = llm.engine_thread.engine.drafter
    before = dict(vars(drafter))
    for path, message in (
        (tmp_path / "missing", "no head at"),
        (save(tmp_path / "taps", llama, taps=[0, 1, 2]), r"has the taps \[0, 1, 2\]"),
        (save(tmp_path / "kind", llama, kind="medusa"), "has the kind medusa"),
        (save(tmp_path / "narrow", llama, draft_vocab_size=1), "top_k is 2"),
    ):
        with pytest.raises(InputError, match=message):
            llm.load_head(path)
    monkeypatch.setattr("decode.drafters.head.drafter.native_head", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llm.load_head(head_folder)
    assert vars(drafter).keys() == before.keys() and all(vars(drafter)[name] is before[name] for name in before)
    assert llm.generate(PROMPTS[1], PARAMS).outputs[0].length == 24


def add_midway(llm, folder):
    """Loads a first head after three iterations. Returns the outputs, and the error of loading."""
    engine_thread = llm.engine_thread
    with ThreadPoolExecutor(1) as pool, gated(engine_thread.engine) as iterations:
        outputs = [engine_thread.prepare(prompt, PARAMS) for prompt in [*PROMPTS, [7, 8]]]  # The third has to wait.
        engine_thread.submit(outputs)
        iterations.run_first(3)
        loading = pool.submit(llm.load_head, folder)
        until(lambda: engine_thread._calls or loading.done())
        assert not any(output.ended.done() for output in outputs)
        iterations.release()
        error = loading.exception(PATIENCE)
    return [output.result(PATIENCE) for output in outputs], error


def assert_first_head_keeps_the_text(folder, head, labels, config=None, **options):
    llm = LLM(folder, speculative_config=config, adaptive_draft=False, dtype="float64", max_batch_size=2, **options)
    expected = [output.outputs for output in llm.generate([*PROMPTS, [7, 8]], PARAMS)]
    old_cache = weakref.ref(llm.engine_thread.engine.cache.stores[0].runs[0][0])
    outputs, error = add_midway(llm, head)
    assert error is None and [output.outputs for output in outputs] == expected
    assert all(output.requests[0].acceptance.drafted > 20 for output in outputs)
    engine = llm.engine_thread.engine
    assert [part.label for part in engine.drafter.parts] == labels
    assert old_cache() is None
    assert_no_page_leaks(engine)
    return llm


@pytest.mark.parametrize(
    ("config", "labels"), [(None, ["head"]), (NGramDecodingConfig(is_public_pool=False), ["ngram", "head"])]
)
def test_a_first_head_joins_the_requests_under_way(config, labels, llama_folder, head_folder, other_folder):
    llm = assert_first_head_keeps_the_text(llama_folder, head_folder, labels, config)
    llm.load_head(other_folder)  # Its draft vocabulary is smaller.
    assert [identity.path for identity in loaded_heads(llm.engine_thread.engine.drafter)] == [str(other_folder)]


def test_a_first_head_joins_a_target_with_recurrent_layers(tmp_path):
    folder = hybrids.save(tmp_path / "model", next(iter(hybrids.FAMILIES)))
    assert_first_head_keeps_the_text(folder, save(tmp_path / "head", tiny.load(folder), taps=[0, 1, 2]), ["head"])


def test_a_request_that_fills_the_cache_still_fits_beside_a_first_head(llama_folder, head_folder):
    llm = LLM(llama_folder, kv_cache_config=KvCacheConfig(max_tokens=96))
    context = llm.engine_thread.engine.context
    output = llm.engine_thread.prepare(PROMPTS[0], SamplingParams(context - len(PROMPTS[0]), ignore_eos=True))
    llm.load_head(head_folder)
    assert llm.engine_thread.engine.context >= context
    llm.engine_thread.submit([output])
    assert output.result(PATIENCE).outputs[0].length == context - len(PROMPTS[0])


def test_requests_go_on_when_a_first_head_does_not_fit(llama_folder, head_folder, monkeypatch):
    llm = LLM(llama_folder, dtype="float64", max_batch_size=2)
    with pytest.raises(InputError, match="0 heads in use"):
        llm.load_head()
    expected = [output.outputs for output in llm.generate([*PROMPTS, [7, 8]], PARAMS)]
    monkeypatch.setattr(head_drafter, "native_head", lambda *_: bytearray(2**60))
    outputs, error = add_midway(llm, head_folder)
    assert isinstance(error, MemoryError) and [output.outputs for output in outputs] == expected
    assert not loaded_heads(llm.engine_thread.engine.drafter)


def test_a_head_is_packed_on_the_callers_thread(llama_folder, head_folder, monkeypatch):
    compile_head = head_drafter.compile_head
    threads = []

    def noting_thread(*arguments):
        threads.append(threading.current_thread())
        return compile_head(*arguments)

    monkeypatch.setattr(head_drafter, "compile_head", noting_thread)
    llm = LLM(llama_folder)
    llm.load_head(head_folder)
    llm.load_head()
    assert threads == [threading.current_thread()] * 2
