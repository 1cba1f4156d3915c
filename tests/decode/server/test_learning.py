"""The server records what it finishes, runs a learner that gives way to requests, and loads what that publishes."""

import errno
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import pytest
import torch

from benchmarks.serve_load import MODEL
from decode import LLM, InputError, SamplingParams
from decode.cli.args import build_parser
from decode.cli.learning import Learning
from decode.cli.main import main
from decode.core import hardware
from decode.drafters.registry import parse_drafter
from decode.model.checkpoint import ModelCheckpoint
from decode.server import head_reload, learner, recorder
from decode.verify.rejection import RejectionSampling
from spec_common.recording import Recording
from tests.support.gate import PATIENCE, gated, until
from tests.support.serving import connect, serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The states of processes are read from /proc.")

STAND_IN = Path(__file__).parents[2] / "support" / "stand_in_learner.py"
CHAT = [{"role": "user", "content": "Hi"}]
REQUEST = {"model": MODEL, "prompt": [5, 9, 77], "max_tokens": 12, "temperature": 0}


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path, caplog):
    """Puts the stand-in where `python -m trainer` finds it first."""
    (tmp_path / "path").mkdir()
    shutil.copy(STAND_IN, tmp_path / "path" / "trainer.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "path"))
    monkeypatch.setattr(head_reload, "WATCH_SECONDS", 0.005)
    monkeypatch.setattr(learner, "FIRST_RESTART_SECONDS", 0.01)
    monkeypatch.setattr(learner, "STOPPING_SECONDS", PATIENCE)
    caplog.set_level(logging.INFO, "decode")


def learning_for(model, *flags):
    args = build_parser().parse_args(["serve", "--model", str(model), *map(str, flags)])
    configs = parse_drafter(args.drafter) if args.drafter else []
    return Learning(args, configs, lambda: ModelCheckpoint(model, "float64")), configs


def read_metric(registry, name):
    """Returns a metric's value. A label's value follows a colon in `name`."""
    samples = (sample for family in registry.collect() for sample in family.samples)
    values = {":".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}
    return values.get(f"headstart_{name}", 0)


@contextmanager
def served(model, *flags, **options):
    learning, configs = learning_for(model, *flags)
    with (
        learning.claiming_folder(),
        LLM(model, speculative_config=configs, dtype="float64", adaptive_draft=False, **options) as llm,
        serving(llm) as (url, server),
        learning.running(llm, server.service),
        connect(url) as client,
    ):
        yield SimpleNamespace(
            llm=llm,
            service=server.service,
            client=client,
            metric=partial(read_metric, server.service.metrics.registry),
            complete=lambda **fields: client.completions.create(**REQUEST | fields),
            heads=lambda: [head["path"] for head in client.models.retrieve(MODEL).heads],
        )


def nth_start(run, count):
    def whole_lines():
        return (run / "starts").read_text().split("\n")[:-1] if (run / "starts").exists() else []

    until(lambda: len(whole_lines()) >= count)
    return json.loads(whole_lines()[count - 1])


def states(start):
    """Returns the states of a learner and of its child: T is stopped, and Z is dead."""
    found = set()
    for pid in (start["pid"], start["child"]):
        try:
            found.add(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0])
        except (FileNotFoundError, ProcessLookupError):
            found.add("Z")
    return found


def test_only_finished_replies_are_recorded_and_their_options_reproduce_them(llama_folder, tmp_path):
    with served(llama_folder, "--record", tmp_path / "rows") as server:
        server.complete(max_tokens=0, echo=True, logprobs=1)
        engine_thread = server.llm.engine_thread
        with gated(engine_thread.engine) as iterations:
            iterations.release(2)
            server.complete(stream=True, max_tokens=300, extra_body={"ignore_eos": True}).close()
            # The cancellation waits behind the gate, unless it came in time for one of those iterations.
            until(lambda: engine_thread._cancellations or not engine_thread.load)
        until(lambda: server.metric("replies_total:cancelled"))
        choices = server.complete(temperature=0.8, top_p=0.9, n=2, extra_body={"return_token_ids": True}).choices
        server.client.chat.completions.create(model=MODEL, messages=CHAT, max_completion_tokens=4)
        until(lambda: server.metric("recorded_replies_total:written") == 3)
        recording = Recording(tmp_path / "rows")
        *sampled, chat = recording.rows()
        assert [row.reply for row in sampled] == [choice.token_ids for choice in choices]
        for row in sampled:
            params = SamplingParams(12, row.temperature, row.top_k, row.top_p, row.seed)
            assert server.llm.generate(row.prompt, params).outputs[0].token_ids == row.reply
        assert chat.temperature == 1
        assert (recording.target.model, recording.target.dtype) == (str(llama_folder), "float64")


def test_serving_outlasts_a_disk_that_is_full_or_hangs(llama_folder, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with served(llama_folder, "--record", tmp_path / "rows") as server:
        writer = server.service.recorder.writer
        with monkeypatch.context() as patch:
            patch.setattr(writer, "_shard_for", full)
            server.complete(n=3)
            until(lambda: server.metric("recorded_replies_total:failed") == 3)
        assert server.metric("recording_failing") == 1 and caplog.text.count("No space left") == 1
        server.complete()
        until(lambda: server.metric("recorded_replies_total:written"))
        assert server.metric("recording_failing") == 0 and "lost: 3" in caplog.text

        is_hanging, is_back = Event(), Event()

        def hang(_):
            is_hanging.set()
            is_back.wait(PATIENCE)

        monkeypatch.setattr(recorder, "MAX_UNWRITTEN", 2)
        monkeypatch.setattr(writer, "_make_room", hang)
        server.complete()
        assert is_hanging.wait(PATIENCE)  # From now on, nothing leaves the queue.
        server.complete(n=5)
        until(lambda: server.metric("recorded_replies_total:failed") == 6)
        assert server.metric("recording_failing") == 1 and caplog.text.count("cannot keep up") == 1
        is_back.set()
        until(lambda: server.metric("recorded_replies_total:written") == 4)
    assert len(list(Recording(tmp_path / "rows").rows())) == 4


@pytest.mark.slow
def test_published_heads_are_loaded_and_the_last_one_after_a_restart(llama_folder, head_folder, tmp_path, caplog):
    run = tmp_path / "learn" / "run"
    with served(llama_folder, "--learn", run.parent) as server:
        text = server.complete().choices[0].text
        first = nth_start(run, 1)
        assert first["arguments"] == ["learn", "--from", str(run.parent / "recording"), "--output", str(run)]
        assert os.getpriority(os.PRIO_PROCESS, first["child"]) == 19
        assert server.heads() == []
        (run / "publish").symlink_to(head_folder)
        until(lambda: server.heads() == [str(run / "published" / "000001")])
        assert server.complete().choices[0].text == text
        until(lambda: server.metric("spec_decode_num_drafts_total"))
        assert server.metric("kv_cache_free_pages") == server.metric("kv_cache_pages") > 0

        (run / "publish").symlink_to(tmp_path / "path")  # It is no head.
        until(lambda: server.metric("head_loads_total:failed"))
        (run / "publish").symlink_to(head_folder)
        until(lambda: server.metric("head_loads_total:succeeded") == 2)
        assert server.metric("head_loads_total:failed") == 1
    until(lambda: states(first) == {"Z"})
    assert run.stat().st_mode & 0o077 == 0 and "Learner: Waiting for requests." in caplog.text

    flags = "--learn", run.parent, "--drafter", f"{head_folder}+ngram", "--learn-recipe", "mine.yaml"
    with served(llama_folder, *flags, acceptance=RejectionSampling()) as server:
        assert server.heads() == [str(run / "published" / "000003")]
        assert nth_start(run, 2)["arguments"][5:] == ["--recipe", "mine.yaml", "--train.warm_start", str(head_folder)]
    assert "each new head changes the text" in caplog.text


@pytest.mark.slow
def test_the_learner_gives_way_and_is_restarted_unless_its_input_is_bad(llama_folder, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("HEADSTART_API_KEY", "secret")
    run = tmp_path / "learn" / "run"
    with served(llama_folder, "--learn", run.parent) as server:
        first = nth_start(run, 1)
        assert "HEADSTART_API_KEY" not in first["variables"]
        with gated(server.llm.engine_thread.engine):
            stream = server.complete(stream=True)
            until(lambda: states(first) == {"T"})
            os.kill(first["pid"], signal.SIGKILL)
            until(lambda: states(first) == {"Z"} and caplog.text.count("The learner has started") == 2)
            pid = server.service.learner._group.pid
            until(lambda: states({"pid": pid, "child": pid}) == {"T"})
        assert list(stream)[-1].choices[0].finish_reason
        assert nth_start(run, 2)["pid"] == pid
        assert server.metric("learner_paused_seconds_total") > 0
        assert "killed by signal 9" in caplog.text

        for count, message in enumerate(["KeyError: 1", f"error: {os.strerror(errno.ENOSPC)}"], start=3):
            (run / "exit").symlink_to(message)
            nth_start(run, count)
        until(lambda: server.metric("learner_up") == 1)
        assert "starts again in 0.04 s" in caplog.text
        (run / "exit").symlink_to("error: train.lr is -1.")
        until(lambda: "is not started again" in caplog.text)
        assert ("decode.server.learner", logging.ERROR, "Learner: error: train.lr is -1.") in caplog.record_tuples
        assert (server.metric("learner_up"), server.metric("learner_restarts_total")) == (0, 3)
        assert server.complete().choices[0].finish_reason


@pytest.mark.slow
def test_a_stopped_learner_does_not_outlive_a_killed_server(tmp_path):
    program = (
        "import os, sys; from decode.server.process_group import ProcessGroup; "
        "group = ProcessGroup(sys.argv[1:], os.environ); input()"
    )
    # With SIGHUP ignored, as under nohup, the signal that the system sends to an orphaned group does not end it.
    command = ["nohup", sys.executable, "-c", program, sys.executable, STAND_IN, "--output", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, cwd=STAND_IN.parents[2]) as server:
        start = nth_start(tmp_path, 1)
        os.killpg(start["pid"], signal.SIGSTOP)
        until(lambda: states(start) == {"T"})
        server.kill()
    until(lambda: states(start) == {"Z"})


def test_a_learner_has_room_on_a_shared_gpu_or_has_its_own(monkeypatch):
    assert learning_for("model", "--learn", "a")[0].kv_cache_fraction == 0.9
    monkeypatch.setattr(hardware, "default_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    shared, _ = learning_for("model", "--learn", "a", "--gpus", 2)
    assert (shared.kv_cache_fraction, shared.learner_command()[-2:]) == (0.3, ["--target.gpus", "2"])
    assert learning_for("model", "--learn", "a", "--kv-cache-fraction", 0.5)[0].kv_cache_fraction == 0.5
    own, _ = learning_for("model", "--learn", "a", "--learn-gpu", 2)
    assert (own.kv_cache_fraction, own.learner_environment()["CUDA_VISIBLE_DEVICES"]) == (0.9, "7")

    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "two nodes")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    flags = "model", "--learn", "a", "--tensor-parallel-size", 4
    assert learning_for(*flags)[0].learner_command()[-2:] == ["--target.gpus", "2"]
    assert learning_for(*flags, "--learn-gpu", 2)[0].learner_environment()["CUDA_VISIBLE_DEVICES"] == "7"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--record", ""], "--record is empty"),
        (["--learn", "a", "--record", "b"], "in its own folder"),
        (["--record", "a", "--learn-recipe", "b"], "needs --learn"),
        (["--max-record-bytes", "9999"], "needs --record or --learn"),
        (["--record", "a", "--max-record-bytes", "0"], "is 0. Set it to 4096"),
        (["--learn", "a", "--learn-gpu", "0"], "--learn-gpu is 0"),
        (["--learn", "a", "--drafter", "mtp"], "cannot start from --drafter mtp"),
        (["--watch-head", "a", "--drafter", "./b+./c"], "names 2 heads"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_read(flags, message):
    with pytest.raises(InputError, match=message):
        main(["serve", "--model", "./no/such/folder", *flags])
