"""Tests how the server starts, queues, survives failures and drains."""

import asyncio
import math
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from benchmarks import serve_load
from benchmarks.serve_load import MODEL, read_metrics, wait_until_idle
from decode import LLM, InputError, SamplingParams
from decode.cli.main import main
from decode.cli.serve import listen
from heads.formats.native import SavedHead
from spec_common.recording import Recording
from tests.support.gate import PATIENCE, gated, until
from tests.support.serving import BATCH, ENDLESS, QUEUE, connect, disconnecting_client, serving

GREEDY = {"model": MODEL, "prompt": "Hi", "temperature": 0}  # Its reply does not end with its first token.

pytestmark = [
    pytest.mark.usefixtures("nothing_is_left"),
    pytest.mark.filterwarnings("ignore:deprecated"),  # The client calls /v1/completions deprecated.
]


def test_a_full_queue_is_a_429_until_there_is_room(http, llm, url):
    body = {"prompt": "Hi", "max_tokens": 2}
    with ThreadPoolExecutor(1) as pool, gated(llm.engine_thread.engine):
        held = pool.submit(http.post, "/v1/completions", json=body | {"n": BATCH + QUEUE - 1})
        until(lambda: llm.engine_thread.load)
        refused = http.post("/v1/completions", json=body | {"n": 2})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert read_metrics(url)["requests_waiting"] == BATCH + QUEUE - 1
    assert held.result().status_code == http.post("/v1/completions", json=body | {"n": 2}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_request(stream, llm, url):
    before = read_metrics(url)
    with gated(llm.engine_thread.engine):
        with disconnecting_client(url, ENDLESS | {"stream": stream}):
            until(lambda: llm.engine_thread.engine.busy)
        until(lambda: llm.engine_thread._cancellations)
    until(lambda: (read_metrics(url) - before)["replies_total:cancelled"] == 1)
    assert not any(name.startswith("errors") for name in read_metrics(url) - before)


@pytest.mark.parametrize("stream", [False, True])
def test_logits_that_are_not_finite_are_an_error_for_that_client_alone(stream, client, http, llm, caplog):
    embeddings = llm.engine_thread.engine.target.model.get_input_embeddings().weight.data
    row = embeddings[299].clone()
    embeddings[299] = math.nan
    try:
        with pytest.raises(openai.APIError, match="logits were not finite") as raised:
            list(client.completions.create(model=MODEL, prompt=[[5], [299]], n=2, max_tokens=1, stream=stream))
        good, bad = llm.generate([[5], [299]], SamplingParams(1))
        with pytest.raises(InputError, match="not finite"):
            list(llm.generate_async([299], streaming=stream))
    finally:
        embeddings[299] = row
    assert (raised.value.type, raised.value.code) == ("server_error", "non_finite_logits")
    assert (good.error, good.outputs[0].length, bad.outputs[0].finish_reason) == (None, 1, "error")
    assert "not finite" in str(bad.error) and "not finite" in caplog.text
    assert http.get("/health").is_success


def test_a_failed_step_spares_the_queue(llm, monkeypatch):
    def fail_once(*_):
        monkeypatch.undo()
        raise RuntimeError

    monkeypatch.setattr(llm.engine_thread.engine.runner, "step", fail_once)
    outputs = [llm.engine_thread.prepare([5 + n], SamplingParams(4, ignore_eos=True)) for n in range(BATCH + QUEUE)]
    llm.engine_thread.submit(outputs)
    until(lambda: all(output.finished for output in outputs))
    assert [output.outputs[0].finish_reason for output in outputs] == ["error"] * BATCH + ["length"] * QUEUE


@pytest.mark.parametrize("broken", ["step", "draft_size_policy.choose"])  # With the second, prefill still works.
def test_a_failed_step_is_an_error_for_its_clients_and_several_are_bad_health(broken, client, http, llm, monkeypatch):
    with monkeypatch.context() as patch:
        engine = llm.engine_thread.engine
        owner, _, name = broken.rpartition(".")
        patch.setattr(getattr(engine, owner, engine), name, lambda *_: {}["a secret"])
        for stream in (False, True, False):
            assert http.get("/health").is_success
            with pytest.raises(openai.APIError, match="failed with KeyError") as raised:
                list(client.completions.create(**GREEDY, stream=stream))
            assert "secret" not in str(raised.value)
        assert http.get("/health").status_code == 503
    assert client.completions.create(**GREEDY, max_tokens=2) and http.get("/health").is_success


def test_replies_that_outlast_the_drain_end_with_an_error(llama_folder, monkeypatch):
    monkeypatch.setattr("decode.server.launch.ERROR_DELIVERY_SECONDS", PATIENCE)
    llm = LLM(llama_folder)
    with serving(llm, drain_seconds=0) as (url, server), connect(url) as client, ThreadPoolExecutor(1) as pool:
        with gated(llm.engine_thread.engine):
            stream = client.completions.create(**GREEDY, stream=True)
            whole = pool.submit(client.completions.create, **GREEDY)
            until(lambda: llm.engine_thread.load == 2)
            server.should_exit = True
            until(lambda: llm.engine_thread.closed)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert whole.exception().status_code == 503


@pytest.mark.slow
def test_the_command_serves_many_clients_reloads_and_drains(llama_folder, head_folder, tmp_path, monkeypatch):
    head_folder = shutil.copytree(head_folder, tmp_path / "head")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    flags = ["--model", str(llama_folder), "--drafter", f"{head_folder}+ngram", "--dtype", "float64"]
    flags += ["--record", str(tmp_path / "rows"), "--drain-seconds", str(PATIENCE)]
    with serve_load.running_server(*flags, "--kv-cache-tokens", "512") as (process, url), connect(url) as client:
        assert url.startswith("http://127.0.0.1:")
        load = serve_load.LoadTest(url, process.pid, serve_load.make_jobs(4, 24))
        asyncio.run(load.run(clients=12, requests=36))
        assert set(load.outcomes) == {"equal", "left"}
        metrics = wait_until_idle(url)
        assert metrics["kv_cache_free_pages"] == metrics["kv_cache_pages"]
        assert asyncio.run(serve_load.send_bad_requests(url))

        (first,) = client.models.retrieve(MODEL).heads
        changed = SavedHead.load(head_folder)
        next(changed.head.parameters()).data += 1
        (head_folder / "model.safetensors").write_bytes(b"half a copy")
        process.send_signal(signal.SIGHUP)
        until(lambda: read_metrics(url)["head_loads_total:failed"])
        assert client.models.retrieve(MODEL).heads == [first]
        changed.save(head_folder)
        process.send_signal(signal.SIGHUP)
        until(lambda: read_metrics(url)["head_loads_total:succeeded"])
        (second,) = client.models.retrieve(MODEL).heads
        assert second["path"] == first["path"] == str(head_folder) and second != first
        assert read_metrics(url)[f"head_info:{head_folder}:{second['weights_hash']}"] == 1

        stream = client.completions.create(model=MODEL, prompt="", stream=True, extra_body=ENDLESS)
        process.terminate()
        assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
        assert process.wait(PATIENCE) == 0
    assert len(list(Recording(tmp_path / "rows").rows())[-1].reply) == ENDLESS["max_tokens"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Cannot listen on 127.0.0.1, port"),
        (["--port", "70000"], "--port is 70000"),
        (["--api-key", ""], "is empty"),
        (["--max-queue", "-1"], "--max-queue is -1"),
        (["--max-logprob-tokens", "0"], "--max-logprob-tokens is 0"),
        (["--drain-seconds", "nan"], "--drain-seconds is nan"),
        (["--response-template", "hermess"], "Give one of hermes, "),
        (["--fixed-draft"], "Add --drafter"),
    ],
)
def test_a_bad_flag_or_a_port_in_use_is_refused_before_the_model_is_read(flags, message):
    with listen("127.0.0.1", 0) as taken, pytest.raises(InputError, match=message):
        main(["serve", "--model", "./no/such/folder", "--port", str(taken.getsockname()[1]), *flags])
