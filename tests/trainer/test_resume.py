"""Tests that however a run ends, `--resume` gives the weights of an uninterrupted one, bit for bit."""

import os
import random
import resource
import shutil
import signal
import time
from datetime import datetime
from pathlib import Path

import pytest
import torch

from decode import InputError
from tests.support import tiny
from tests.support.chats import CHAT, write
from tests.support.processes import PATIENCE, TRAINER, started
from tests.support.stopped_runs import stopped_fit
from tests.support.wandb_file import charts
from trainer.callbacks.checkpoint import Checkpoints
from trainer.cli import main
from trainer.data.shards import read_shard
from trainer.run_dir import RunDir
from trainer.training.module import HeadModule

ROWS = [{"messages": [{"role": "user", "content": f"Q{n}"}, *CHAT[1:], *CHAT]} for n in range(26)]


def state(run):
    checkpoint = torch.load(run / "last.ckpt")
    return {key: checkpoint[key] for key in ("heads", "moments", "step")}


def assert_same(found, expected):
    torch.testing.assert_close(state(found), state(expected), atol=0, rtol=0)
    assert (found / "head/model.safetensors").read_bytes() == (expected / "head/model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def fit(recipe_file, tmp_path_factory):
    """Yields a function that makes the arguments of a ten-step run, whose loss is random as with dropout."""
    data = write(tmp_path_factory.mktemp("data") / "chats.jsonl", ROWS)
    original = HeadModule.losses
    flags = ["--data.path", data, "--data.chats=26", "--train.accumulate=2", "--validation.timed_prompts=1", "--resume"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HeadModule, "losses", lambda *args: original(*args) * (1 + torch.rand(())))
        yield lambda run, *more: ["fit", "--recipe", recipe_file, "--output", str(run), *flags, *more]


@pytest.fixture(scope="module")
def unbroken(fit, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    main.main(fit(run))
    assert state(run)["step"] == 10
    return run


@pytest.fixture(scope="module")
def after_four(fit, tmp_path_factory):
    run = tmp_path_factory.mktemp("stopped")
    stopped_fit(fit(run), step=4)
    return run


@pytest.fixture
def run(after_four, tmp_path):
    return shutil.copytree(after_four, tmp_path / "run", symlinks=True)


def test_ten_steps_equal_four_and_six_in_one_wandb_run(fit, run, unbroken, capsys):
    assert state(run)["step"] == 4
    metrics = (run / "metrics.jsonl").read_bytes()
    (run / "metrics.jsonl").write_bytes(b"\xff" + metrics.replace(b"1", b"3"))
    for _ in ("resumed", "already finished"):
        main.main(fit(run))
        assert_same(run, unbroken)
    assert metrics and (run / "metrics.jsonl").read_bytes().startswith(metrics)
    first, second = capsys.readouterr().out.split("What is a comet?")[:2]
    assert first.strip('"\n') == second.strip('"\n')
    for key in ("train/loss", "train/share_of_peak_lr", "val/acceptance_length"):
        assert charts(run)[key] == charts(unbroken)[key]
    first_start, second_start = run.glob("wandb/offline-run-*/run-*.wandb")
    assert first_start.name == second_start.name  # It holds the run's id.


def test_ctrl_c_saves_first_and_restores_the_signal_handler(fit, run):
    handler = signal.getsignal(signal.SIGINT)
    stopped_fit(fit(run), step=7, number=signal.SIGINT)
    assert state(run)["step"] == 7 and signal.getsignal(signal.SIGINT) == handler


@pytest.mark.parametrize("damage", ["cut", "zeroed", "missing"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, fit, run, unbroken, capsys):
    last = run / "last.ckpt"
    data = last.read_bytes()
    half = last.stat().st_size // 2
    tail = bytes(1000) + data[half + 1000 :] if damage == "zeroed" else b""
    last.write_bytes(data[:half] + tail)
    if damage == "missing":  # killed between the two renames
        last.unlink()
    stopped_fit(fit(run), step=5)
    assert "Resuming after step 3" in capsys.readouterr().err
    assert torch.load(run / "previous.ckpt")["step"] == 3
    main.main(fit(run))
    assert_same(run, unbroken)


def test_with_no_intact_checkpoint_nothing_is_overwritten(fit, run):
    for checkpoint in run.glob("*.ckpt"):
        checkpoint.write_bytes(b"PK")
    with pytest.raises(InputError, match="Every checkpoint is damaged"):
        main.main(fit(run))


def test_a_full_disk_leaves_the_last_good_checkpoint(fit, run, unbroken, monkeypatch):
    before = (run / "last.ckpt").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    original = Checkpoints.save

    def save(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
        try:
            original(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"Cannot write .*last.ckpt.*--resume"):
        patch.setattr(Checkpoints, "save", save)
        main.main(fit(run))
    assert (run / "last.ckpt").read_bytes() == before and not list(run.rglob("*.partial"))
    main.main(fit(run))
    assert_same(run, unbroken)


def test_changes_are_named_and_refused_if_they_change_what_is_learnt(fit, run, capsys):
    with pytest.raises(InputError, match=r"train.lr was 0.01 and is now 0.5; seed was 0 and is now 1\.") as refused:
        main.main(fit(run, "--train.lr=0.5", "--seed=1", "--train.checkpoint_steps=1", "--validation.timed_prompts=7"))
    assert f"--recipe {run / 'recipe.yaml'} --output {run}," in str(refused.value)
    stopped_fit(fit(run, "--train.checkpoint_steps=1"), step=6)
    assert "train.checkpoint_steps was 3 and is now 1" in capsys.readouterr().err


def test_changed_data_is_refused_and_the_run_keeps_its_own(fit, run, after_four, request):
    data = fit(run)[fit(run).index("--data.path") + 1]
    request.addfinalizer(lambda: write(Path(data), ROWS))
    write(Path(data), ROWS[1:])
    with pytest.raises(InputError, match="data has changed"):
        main.main(fit(run))
    for kept in [*after_four.glob("data/*"), after_four / "validation.jsonl"]:
        assert (run / kept.relative_to(after_four)).read_bytes() == kept.read_bytes()


def test_a_template_that_includes_the_date_keeps_that_of_the_first_start(fit, tmp_path, monkeypatch):
    model = tiny.save_model(tmp_path / "model", template="{{ strftime_now('%d %b') }}" + tiny.CHATML)
    for step, day in [(2, 24), (4, 25)]:
        clock = type("Clock", (datetime,), {"now": lambda day=day: datetime(2024, 3, day)})
        for module in ("trainer.run_dir", "transformers.utils.chat_template_utils"):
            monkeypatch.setattr(f"{module}.datetime", clock)
        stopped_fit(fit(tmp_path / "run", f"--target.model={model}"), step)
    sample, *_ = read_shard(next(tmp_path.glob("run/data/replies-*")))
    assert tiny.tokenizer().decode(sample.tokens).startswith("24 Mar")


def test_neither_written_data_nor_a_live_run_is_overwritten(fit, run):
    with RunDir(run).claimed(), pytest.raises(InputError, match="Another run is using"):
        main.main(fit(run))
    for checkpoint in run.glob("*.ckpt"):
        checkpoint.unlink()
    with pytest.raises(InputError, match="Add --resume"):
        main.main([word for word in fit(run) if word != "--resume"])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_five_kills_at_random_moments(recipe_file, tmp_path):
    """Each kill comes a little after some file has appeared or changed, so that it falls within the work."""
    flags = ["--data.chats=140", "--data.batch_size=16", "--train.checkpoint_steps=1", "--train.feature_cache_gib=1"]
    command = [*TRAINER, "fit", "--recipe", recipe_file, *flags, "--resume", "--output"]
    run = tmp_path / "run"
    delays = random.Random(0)

    def stamps(pattern):
        return {
            (entry.name, entry.inode()) for entry in os.scandir(run / pattern[0]) if entry.name.startswith(pattern[1])
        }

    (run / "data").mkdir(parents=True)
    statuses = []
    for pattern in [("data", "prompts"), ("data", "replies"), *[(".", "last.ckpt")] * 3]:
        before = stamps(pattern)
        deadline = time.monotonic() + PATIENCE
        with started(*command, run) as process:
            while stamps(pattern) == before and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.002)
            time.sleep(delays.uniform(0, 0.2))
            process.kill()
            status, text = process.finish()
        assert status in (-signal.SIGKILL, 0), text  # A fast machine may finish before the last kills.
        statuses.append(status)
    assert -signal.SIGKILL in statuses
    for folder in (run, tmp_path / "unbroken"):
        with started(*command, folder) as process:
            assert process.finish()[0] == 0
    assert_same(run, tmp_path / "unbroken")
    assert not list(run.rglob("*.partial"))
