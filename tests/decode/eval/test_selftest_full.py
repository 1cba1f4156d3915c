"""Tests `selftest --full` on the tiny shapes, and how it treats stages that fail, crash or hang."""

import json
import logging
import os
import signal
import sys
import tempfile
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from decode import InputError
from decode.cli import selftest_full
from decode.cli.main import main
from decode.constants import SELFTEST_STAGES
from decode.core.request import Request
from decode.eval.selftest.full import runner, serving, stages
from decode.eval.selftest.full.checkpoint import write_checkpoint
from decode.eval.selftest.full.job import SIZES, Job, make_check
from decode.eval.selftest.full.load import CheckFailed, Load
from decode.eval.selftest.full.runner import Stage
from decode.eval.selftest.full.training import fit_command, training_checks
from decode.eval.selftest.model_sizes import MODELS
from decode.llm import LLM
from tests.support.gate import until
from trainer.config.loader import load_multi_head_config

CPU = torch.device("cpu")


@pytest.fixture
def full(tmp_path, monkeypatch):
    """Returns a function that runs the command. It must leave nothing in the temporary folder."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield lambda *flags: main(["selftest", "--full", "--shapes=tiny", f"--json={tmp_path / 'report.json'}", *flags])
    assert not list(scratch.glob("headstart-selftest-*"))


def read_report(tmp_path):
    report = json.loads((tmp_path / "report.json").read_text())
    return report["passed"], {stage["name"]: stage for stage in report["stages"]}


def by_name(checks):
    return {check["name"]: check for check in checks}


def script(name, code, **options):
    return Stage(name, [sys.executable, "-S", "-c", code], share=1, **options)


def noting_pid(path):
    """Returns a line of code with which a process names itself in a link, which appears whole."""
    return f"os.symlink(str(os.getpid()), {str(path)!r})"


def has_ended(pid_link):
    try:
        process = psutil.Process(int(os.readlink(pid_link)))
        return process.status() == psutil.STATUS_ZOMBIE  # In a container, nothing may collect an orphan.
    except psutil.NoSuchProcess:
        return True


def control_clock(monkeypatch, after_sleep, monotonic=time.monotonic):
    """Lets a test act while the runner waits for its stages, and not while it is starting them."""

    def sleep(seconds):
        time.sleep(seconds)
        after_sleep()

    monkeypatch.setattr(runner, "time", SimpleNamespace(sleep=sleep, monotonic=monotonic))


@pytest.mark.slow
def test_the_whole_programme_passes(full, tmp_path, capsys):
    full()
    passed, results = read_report(tmp_path)
    assert passed and tuple(results) == SELFTEST_STAGES
    assert [result["status"] for result in results.values()] == ["skipped"] * 2 + ["passed"] * 4
    assert by_name(results["basic"]["checks"])["a right draft"]["figures"]["acceptance_length"] > 1
    served = by_name(results["serving"]["checks"])
    assert served["a long context"]["figures"]["prompt_tokens"] == SIZES["tiny"].long_prompt_length
    assert served["rising load"]["figures"]["requests"] == 2 * SIZES["tiny"].batch_size
    trained = by_name(results["training"]["checks"])
    assert len(trained["phases"]["figures"]) == 5 and min(trained["phases"]["figures"].values()) >= 0
    assert trained["steps"]["figures"]["steps"] > 1 and trained["steps"]["figures"]["model_flop_use"] > 0
    assert "training" in capsys.readouterr().out


@pytest.mark.slow
def test_it_goes_on_after_an_error_a_crash_and_a_hang(full, tmp_path, monkeypatch):
    hanging_child = tmp_path / "child"
    beside = tmp_path / "beside"
    hang = f"import os, time\nif os.fork() == 0: {noting_pid(hanging_child)}\ntime.sleep(600)"
    skipped_seconds = 0

    def skip_to_the_limit():
        nonlocal skipped_seconds
        if hanging_child.is_symlink() and beside.is_symlink() and has_ended(beside):
            skipped_seconds = 1200  # The stage that hangs has a third of an hour, or a little less.

    control_clock(monkeypatch, skip_to_the_limit, lambda: time.monotonic() + skipped_seconds)
    wrong = [make_check("sum", {}, "it is wrong")]
    groups = [
        [script("error", "raise SystemExit('no room')"), script("crash", "import os; os.kill(os.getpid(), 9)")],
        [script("hang", hang), script("beside", f"import os; {noting_pid(beside)}")],
        [script("wrong", "", read_checks=lambda: wrong), script("dependent", "", needs="error")],
        [script("last", "", needs="beside")],
    ]
    monkeypatch.setattr(selftest_full, "plan_stages", lambda *_: groups)
    with pytest.raises(InputError, match=r"did not pass: error, crash, hang, wrong\."):
        full("--minutes=60")
    passed, results = read_report(tmp_path)
    assert not passed
    assert {name: result["status"] for name, result in results.items()} == {
        **dict.fromkeys(["error", "crash", "wrong"], "failed"),
        **{"hang": "timed out", "dependent": "skipped", "beside": "passed", "last": "passed"},
    }
    assert results["error"]["reason"] == "no room" and "signal 9" in results["crash"]["reason"]
    assert results["error"]["output"] == ["no room"]
    until(lambda: has_ended(hanging_child))


@pytest.mark.slow
def test_sigterm_ends_the_stage_and_keeps_the_report_so_far(full, tmp_path, monkeypatch):
    second = tmp_path / "second"
    code = f"import os, time; {noting_pid(second)}; time.sleep(600)"

    def terminate_once_started():
        if second.is_symlink():
            signal.raise_signal(signal.SIGTERM)

    control_clock(monkeypatch, terminate_once_started)
    monkeypatch.setattr(selftest_full, "plan_stages", lambda *_: [[script("first", "")], [script("second", code)]])
    with pytest.raises(KeyboardInterrupt):
        full()
    passed, results = read_report(tmp_path)
    assert not passed and list(results) == ["first"]
    assert has_ended(second)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    made = Job(tmp_path_factory.mktemp("job"), "tiny", "float32")
    write_checkpoint(made)
    return made


def test_serving_names_the_checks_that_a_wrong_engine_fails_and_frees_each_model(job, monkeypatch):
    emit = Request.emit
    targets = []

    def emit_other_tokens(request, tokens, *rest):
        return emit(request, tokens if request.params.logprobs else [token ^ 1 for token in tokens], *rest)

    def only_llm(*args, **options):
        assert not any(target() for target in targets)
        logging.getLogger("decode.engine").warning("A graph cannot be captured.")
        llm = LLM(*args, **options)
        targets.append(weakref.ref(llm.engine_thread.engine.target))
        return llm

    monkeypatch.setattr(Request, "emit", emit_other_tokens)
    monkeypatch.setattr(serving, "LLM", only_llm)
    serving.check_serving(job)
    failed = [check["name"] for check in json.loads(job.results("serving").read_text()) if not check["passed"]]
    with_good_drafts = [f"good drafts: {name}" for name in ("batch 1", "batch 4", "rising load")]
    assert failed == ["rising load", "greedy replies", *with_good_drafts, "warnings"]


def test_graphs_must_be_replayed_and_stay_as_they_were_at_start():
    graphs = SimpleNamespace(captured={1: None}, replays=0)
    engine = SimpleNamespace(graphs=graphs, context=1024, target=SimpleNamespace(device=CPU))
    load = Load(SimpleNamespace(engine_thread=SimpleNamespace(engine=engine)), SIZES["tiny"])
    with pytest.raises(CheckFailed, match="no graph was replayed"):
        load.graphs()
    graphs.replays = 5
    assert load.graphs() == {"graphs": 1, "replays": 5}
    graphs.captured[2] = None
    with pytest.raises(CheckFailed, match="changed under load"):
        load.graphs()


def test_a_killed_run_is_read_as_far_as_it_got(tmp_path):
    job = Job(tmp_path, "tiny", "float32")
    job.run.mkdir()
    for name, seconds in {"started.txt": 100, "recipe.yaml": 103, "metrics.jsonl": 104}.items():
        (job.run / name).write_text('[1, {"train/lo')
        os.utime(job.run / name, (seconds, seconds))
    assert training_checks(job) == [
        make_check("phases", {"loading_seconds": 3}, "generating did not finish"),
        make_check("steps", {}, "no step was logged"),
    ]


@pytest.mark.parametrize("shapes", MODELS)
def test_each_size_has_a_valid_recipe(shapes, tmp_path):
    job = Job(tmp_path, shapes, "bfloat16")
    command = fit_command(job)
    recipe_flag, _output_flag, *overrides = command[command.index("fit") + 1 :]
    recipe = load_multi_head_config(recipe_flag.removeprefix("--recipe="), overrides).shared
    assert recipe.data.max_length <= recipe.train.batch_tokens
    assert recipe.tree.tokens == job.sizes.tree.tokens and recipe.head.draft_vocab_size <= MODELS[shapes].vocab_size


def test_a_stage_brings_what_it_needs_and_a_gpu_runs_tests_that_exist(tmp_path):
    job = Job(tmp_path, "tiny", "float32")
    groups = stages.plan_stages(job, CPU, ["training"])
    assert [[stage.name for stage in group] for group in groups] == [["checkpoint"], ["training"]]
    (tests,) = stages.plan_stages(job, torch.device("cuda"), ["kernel-tests", "engine-tests"])
    for stage in tests:
        paths = [Path(stage.folder, argument) for argument in stage.command if argument.startswith("tests/")]
        assert not stage.reason_to_skip and paths and all(path.is_dir() for path in paths)


def test_bad_flags_and_too_little_disk_are_refused(full, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="need --full"):
        main(["selftest", "--stage=serving", f"--json={tmp_path / 'report.json'}"])
    with pytest.raises(InputError, match="--minutes is nan"):
        full("--minutes=nan")
    with pytest.raises(InputError, match="nothing was tested"):
        full("--stage=kernel-tests")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match="Set TMPDIR"):
        full()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(InputError, match="Unset TRITON_INTERPRET"):
        full()
