import asyncio
import ctypes
import gc
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import psutil
import pytest
import torch

from decode import LLM, HeadDecodingConfig, InputError, NGramDecodingConfig, SamplingParams
from decode.engine.engine import Engine
from tests.support import tiny
from tests.support.gate import PATIENCE, gated, is_empty, until

SHORT, LONG = SamplingParams(12, 0.8, seed=3, ignore_eos=True), SamplingParams(250, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(llama_folder):
    ngrams = NGramDecodingConfig(is_public_pool=False)  # or a reply that is asked for again would take one step
    with LLM(llama_folder, speculative_config=ngrams, adaptive_draft=False, dtype="float64") as made:
        yield made


@pytest.fixture(autouse=True)
def nothing_is_left(llm):
    yield
    until(lambda: not engine_threads())
    assert is_empty(llm.engine_thread.engine) and not llm.engine_thread.load


def engine_threads():
    return [thread for thread in threading.enumerate() if thread.name == "headstart-engine"]


def test_a_stream_is_cumulative_and_its_diffs_add_up(llm):
    params = SamplingParams(12, 0.8, seed=3, ignore_eos=True, logprobs=2)
    whole, texts, tokens, logprobs = llm.generate("Hi", params).outputs[0], [], [], []
    with gated(llm.engine_thread.engine) as iterations:
        iterations.release()
        for result in llm.generate_async("Hi", params, streaming=True):
            reply = result.outputs[0]
            texts, tokens, logprobs = (
                [*texts, reply.text_diff],
                tokens + reply.token_ids_diff,
                logprobs + reply.logprobs_diff,
            )
            assert ("".join(texts), tokens, logprobs) == (reply.text, reply.token_ids, reply.logprobs)
            assert result.finished == (reply.length == 12) == bool(reply.finish_reason)
            iterations.release()
    assert reply == whole and len(texts) > 3 and list(result) == []
    assert reply.cumulative_logprob == pytest.approx(sum(e[t].logprob for t, e in zip(tokens, logprobs, strict=True)))


def test_a_slow_reader_gets_everything_at_once(llm):
    result = llm.generate_async("Hi", SHORT, streaming=True)
    until(lambda: not llm.engine_thread.load)
    result.ended.result(PATIENCE)
    assert [step.outputs[0].text_diff for step in result] == [llm.generate("Hi", SHORT).outputs[0].text]


def test_it_can_be_awaited_and_iterated_in_an_event_loop(llm):
    async def stream():
        return "".join([step.outputs[0].text_diff async for step in llm.generate_async("Hi", SHORT, streaming=True)])

    async def main():
        with gated(llm.engine_thread.engine):
            waited = llm.generate_async("Hi", SHORT)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waited.aresult(), 0.01)
        return await asyncio.gather(stream(), waited, llm.generate_async("Hi", SHORT).aresult())

    text, *results = asyncio.run(main())
    assert {text, *(result.outputs[0].text for result in results)} == {llm.generate("Hi", SHORT).outputs[0].text}


def test_without_streaming_nothing_changes_until_the_end(llm):
    with gated(llm.engine_thread.engine) as iterations:
        result = llm.generate_async("Hi", SHORT)
        iterations.release(2)
        until(lambda: len(result.requests[0].reply) > 1)
        with pytest.raises(TimeoutError, match="abort"):
            result.result(0.01)
        assert not (result.finished or result.outputs[0].token_ids or result._update.done())
    until(lambda: result.finished)
    assert [step.outputs[0].length for step in result] == [12]


@pytest.mark.parametrize("overlap", [False, True])
def test_an_abort_keeps_what_was_generated_and_spares_the_others(overlap, llm, llama, monkeypatch):
    monkeypatch.setattr(llm.engine_thread.engine, "overlap", overlap)
    with gated(llm.engine_thread.engine) as iterations:
        dropped, kept = llm.generate_async("Ho", LONG, streaming=True), llm.generate_async("Hi", SHORT)
        iterations.release(1 + overlap)  # With overlap, an iteration reads the step before its own.
        next(dropped).abort()
        unborn = llm.generate_async("Ha", LONG)
        unborn.abort()
    reply = dropped.result(PATIENCE).outputs[0]
    assert reply.finish_reason == unborn.result(PATIENCE).outputs[0].finish_reason == "cancelled"
    assert 0 < reply.length < 20
    assert (
        kept.result(PATIENCE).outputs[0].token_ids == tiny.decode(llama, None, [kept.prompt_token_ids], SHORT)[0].reply
    )


def test_callers_on_many_threads_share_a_batch(llm, llama):
    with ThreadPoolExecutor(len(tiny.PROMPTS)) as pool, gated(llm.engine_thread.engine) as iterations:
        calls = [pool.submit(llm.generate, prompt, SHORT) for prompt in tiny.PROMPTS]
        until(lambda: llm.engine_thread.load == len(calls))
        iterations.release(2)
        until(lambda: len(llm.engine_thread.engine.scheduler.running) == len(calls))
    expected = tiny.decode(llama, None, tiny.PROMPTS, SHORT)
    assert [call.result().outputs[0].token_ids for call in calls] == [request.reply for request in expected]


def test_ctrl_c_cancels_the_requests_of_generate(llm, monkeypatch):
    engine = llm.engine_thread.engine
    running = []

    def interrupted_wait(futures):
        iterations.run_first(1)
        running.extend(engine.scheduler.running)
        raise KeyboardInterrupt

    monkeypatch.setattr("decode.llm.as_completed", interrupted_wait)
    with gated(engine) as iterations, pytest.raises(KeyboardInterrupt):
        llm.generate(["Hi", "Ho"], LONG)
    until(lambda: not llm.engine_thread.load)
    assert [request.finish_reason for request in running] == ["cancelled"] * 2


@pytest.mark.parametrize("methods", [["propose"], ["on_target_logits"], ["prepare_inputs", "release"]])
def test_a_step_that_raises_fails_its_requests_and_not_the_next(methods, llm, monkeypatch):
    expected = llm.generate("Hi", SHORT).outputs
    with monkeypatch.context() as patch:
        for method in methods:
            patch.setattr(llm.engine_thread.engine.drafter, method, lambda *_: 1 / 0)
        stream = llm.generate_async("Ho", LONG, streaming=True)
        for wait in (lambda: llm.generate(["Hi", "Ha"], SHORT), lambda: list(stream)):
            with pytest.raises(ZeroDivisionError):
                wait()
    assert stream.finished and stream.outputs[0].finish_reason == "error"
    assert llm.generate("Hi", SHORT).outputs == expected


def test_a_cancellation_that_raises_loses_no_other(llm, monkeypatch):
    engine_thread = llm.engine_thread
    broken, running = engine_thread.prepare("Hi", LONG), engine_thread.prepare("Ho", LONG)

    def release(request):
        if request in broken.requests:
            raise ZeroDivisionError

    with gated(engine_thread.engine) as iterations:
        engine_thread.submit([broken, running])
        iterations.run_first(1)
        monkeypatch.setattr(engine_thread.engine.drafter, "release", release)
        waiting = llm.generate_async("Ha", LONG)
        broken.abort()
        waiting.abort()
    assert waiting.result(PATIENCE).outputs[0].finish_reason == "cancelled"


@pytest.mark.parametrize("streaming", [False, True])
def test_a_reply_that_cannot_be_published_ends_the_waiting_and_spares_the_others(streaming, llm, monkeypatch):
    engine_thread = llm.engine_thread
    broken = engine_thread.prepare("Ho", SamplingParams(12, 0.8, n=2, ignore_eos=True), streaming)
    other = engine_thread.prepare("Hi", SHORT)
    ended = []
    broken.on_end = ended.append
    monkeypatch.setattr(broken, "_progress", MappingProxyType(broken._progress))
    engine_thread.submit([broken, other])
    for wait in (lambda: broken.result(PATIENCE), lambda: list(broken)):
        with pytest.raises(TypeError, match="does not support item assignment"):
            wait()
    assert other.result(PATIENCE).outputs[0].length == 12
    assert [reply.finish_reason for reply in broken.outputs] == ["error"] * 2 and ended == [broken]


def test_a_drafter_may_fail_one_request(llm, monkeypatch):
    prepare_inputs = llm.engine_thread.engine.drafter.prepare_inputs

    def fail_one(step):
        for request in step.requests:
            if request.tokens[0] == 200:
                request.fail(KeyError("not this one"))
        return prepare_inputs(step)

    monkeypatch.setattr(llm.engine_thread.engine.drafter, "prepare_inputs", fail_one)
    good, bad = llm.generate([[5], [200]], SHORT)
    assert (good.outputs[0].length, bad.outputs[0].finish_reason, type(bad.error)) == (12, "error", KeyError)
    with pytest.raises(KeyError, match="not this one"):
        llm.generate([200], SHORT)


def passes_in_a_forked_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(PATIENCE)
    child.kill()
    return child.exitcode == 0


def test_a_child_forked_while_idle_generates_even_after_the_parent_ran_parallel_work(llm):
    done = llm.generate("Hi", SHORT)

    def check():
        torch.ones(2**17).exp()
        torch.set_num_threads(1)
        assert llm.generate("Hi", SHORT).outputs == done.result().outputs

    torch.set_num_threads(2)
    try:
        torch.ones(2**17).exp()
        assert passes_in_a_forked_child(check)
    finally:
        torch.set_num_threads(1)


def test_a_child_forked_during_a_request_refuses_and_the_parent_goes_on(llm):
    def check():
        for wait in (
            lambda: llm.generate("Ho"),
            lambda: llm.generate_async("Ho"),
            running.result,
            lambda: next(running),
            lambda: asyncio.run(running.aresult()),
            lambda: asyncio.run(running.__anext__()),
        ):
            with pytest.raises(InputError, match="forked"):
                wait()
        running.abort()
        llm.shutdown()

    with gated(llm.engine_thread.engine):
        running = llm.generate_async("Hi", SHORT, streaming=True)
        with llm.engine_thread._lock, running._lock:
            assert passes_in_a_forked_child(check)
    assert running.result(PATIENCE).outputs[0].length == 12


def test_shutdown_cancels_and_frees(llama_folder, monkeypatch):
    step = Engine.step
    # The request stalls after its first token, so that it cannot end before the shutdown.
    monkeypatch.setattr(Engine, "step", lambda engine: [] if engine.scheduler.running else step(engine))
    with LLM(llama_folder) as llm:
        result, model = llm.generate_async("Hi", LONG), weakref.ref(llm.engine_thread.engine.target.model)
    assert result.finished and result.outputs[0].finish_reason == "cancelled"
    assert model() is None and not engine_threads()
    llm.shutdown()
    with pytest.raises(InputError, match="shut down"):
        llm.generate("Hi")


def test_a_dropped_llm_finishes_its_requests_and_is_freed(llama_folder, head_folder):
    llm = LLM(llama_folder, speculative_config=HeadDecodingConfig(speculative_model=head_folder))
    result = llm.generate_async("Hi", SHORT)
    parts = [
        weakref.ref(part)
        for part in (llm.engine_thread.engine.target.lm_head, llm.engine_thread.engine.cache.stores[0])
    ]
    gc.disable()
    try:
        del llm
        assert result.result(PATIENCE).outputs[0].length == 12
        until(lambda: not engine_threads())
        assert [part() for part in parts] == [None, None]
    finally:
        gc.enable()


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "GOMP_parallel"), reason="needs GNU OpenMP")
def test_the_callers_openmp_team_is_gone_while_the_engine_runs(llm):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = threads()
    torch.set_num_threads(2)
    try:
        torch.ones(2**17).exp()
    finally:
        torch.set_num_threads(1)
    team = threads() - before
    llm.generate("Hi", SHORT)
    assert team
    until(lambda: team - threads())
