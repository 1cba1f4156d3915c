"""Tests `minutes` on a simulated clock, on which a generated chat and a step each take a fixed time."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import trainer
from decode import InputError
from tests.support.chats import user, write
from tests.support.stopped_runs import stopped_fit
from trainer import run, time_budget
from trainer.callbacks.validation import Validation
from trainer.cli import main
from trainer.config.loader import load_multi_head_config
from trainer.data.generation.local import LocalReplyGenerator
from trainer.training.forecast import GENERATION_SHARE
from trainer.training.optimizer import Muon

REPLY_SECONDS = 1
STEP_SECONDS = 10
RESERVED_SECONDS = 20
MINUTES = 6


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0, step_seconds=STEP_SECONDS)
    generate = LocalReplyGenerator.__call__
    step = Muon.step

    def timed_generate(self, jobs):
        for result in generate(self, jobs):
            clock.now += REPLY_SECONDS
            yield result

    def timed_step(self, *args, **kwargs):
        clock.now += clock.step_seconds
        return step(self, *args, **kwargs)

    def seconds(work, device):
        start = clock.now
        work()
        return clock.now - start

    for module in (main, run, time_budget):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(time_budget, "seconds", seconds)
    monkeypatch.setattr(LocalReplyGenerator, "__call__", timed_generate)
    monkeypatch.setattr(Muon, "step", timed_step)
    monkeypatch.setattr(Validation, "seconds_needed", lambda _: RESERVED_SECONDS)
    return clock


def plan_of(folder):
    return json.loads((folder / "plan.json").read_text())


@pytest.mark.parametrize("has_data", [False, True])
def test_the_run_fills_its_budget(has_data, recipe_file, clock, tmp_path):
    keys = {"minutes": MINUTES, "train.feature_cache_gib": 1}
    if has_data:
        keys["data.path"] = write(tmp_path / "rows.jsonl", [{"messages": user(f"Q{n}")} for n in range(1000)])
    trainer.fit(recipe_file, tmp_path / "run", keys)

    assert 0 <= 60 * MINUTES - RESERVED_SECONDS - (clock.now - 1) < STEP_SECONDS
    generation_seconds = 60 * MINUTES * GENERATION_SHARE
    # An invented chat takes a prompt and a reply. The pilot's chats are kept.
    expected_chats = generation_seconds / REPLY_SECONDS if has_data else generation_seconds / (2 * REPLY_SECONDS)
    assert plan_of(tmp_path / "run")["chats"] == pytest.approx(expected_chats, rel=0.15)


def test_a_pilot_reserves_cache_only_for_its_own_follow_ups(recipe_file, clock, tmp_path):
    rows = [{"turns": [f"Q{n}", "And?"]} for n in range(20_000)]
    keys = {"minutes": 20, "train.feature_cache_gib": 0.1, "data.path": write(tmp_path / "rows.jsonl", rows)}
    trainer.fit(recipe_file, tmp_path / "run", keys | {"train.epochs": 1})
    assert plan_of(tmp_path / "run")["chats"] > 128


@pytest.mark.parametrize(("cache_gib", "is_limit"), [(0.002, True), (1, False)])
def test_a_cache_that_limits_the_chats_is_named(cache_gib, is_limit, recipe_file, clock, tmp_path, capsys):
    trainer.fit(recipe_file, tmp_path, {"minutes": 20, "train.epochs": 1, "train.feature_cache_gib": cache_gib})
    assert ("raise train.feature_cache_gib" in " ".join(capsys.readouterr().err.split())) == is_limit


def test_chats_and_epochs_that_are_given_with_it_are_limits(recipe_file, clock, tmp_path):
    trainer.fit(
        recipe_file, tmp_path, {"minutes": 600, "data.chats": 12, "train.epochs": 2, "train.batch_tokens": 4096}
    )
    assert (plan_of(tmp_path)["chats"], plan_of(tmp_path)["steps"]) == (12, 2)


def test_a_resumed_run_keeps_its_choices_on_a_slower_machine(recipe_file, clock, tmp_path, monkeypatch):
    command = ["fit", "--recipe", recipe_file, "--minutes", str(MINUTES), "--resume", "--output"]
    main.main([*command, str(tmp_path / "whole")])
    stopped_fit([*command, str(tmp_path / "stopped")], step=4)
    plan = tmp_path / "stopped/plan.json"
    intact = plan.read_text()
    plan.write_text(intact.replace('"steps": ', '"steps": 1'))
    with pytest.raises(InputError, match=r"plan\.json is missing or damaged"):
        main.main([*command, str(tmp_path / "stopped")])

    plan.write_text(intact)
    clock.step_seconds *= 3
    monkeypatch.setattr(time_budget, "recipe_checksum", lambda _: "that of a later release with more keys")
    main.main([*command, str(tmp_path / "stopped")])
    heads = (load_file(tmp_path / name / "head/model.safetensors") for name in ("whole", "stopped"))
    torch.testing.assert_close(*heads, atol=0, rtol=0)


def test_chats_that_an_interrupted_run_left_do_not_count_as_generated_in_no_time(recipe_file, clock, tmp_path):
    trainer.fit(recipe_file, tmp_path, {"minutes": MINUTES})
    for checkpoint in tmp_path.glob("*.ckpt"):
        checkpoint.unlink()
    shutil.rmtree(tmp_path / "head")
    start = clock.now
    trainer.fit(recipe_file, tmp_path, {"minutes": 2 * MINUTES}, resume=True)
    assert 0 <= 120 * MINUTES - RESERVED_SECONDS - (clock.now - start) < STEP_SECONDS
    assert plan_of(tmp_path)["steps"] > 20


def test_the_real_measurements_give_a_run_that_has_no_time_left_one_step(recipe_file, tmp_path, capsys):
    trainer.fit(recipe_file, tmp_path, {"minutes": 1e-6})
    assert (plan_of(tmp_path)["chats"], plan_of(tmp_path)["steps"]) == (64, 1)
    assert "leave no time to train" in capsys.readouterr().err


def test_minutes_replace_the_size_of_a_base_recipe(recipe_file):
    recipe = load_multi_head_config(recipe_file, ["--minutes", "5"]).shared
    assert (recipe.minutes, recipe.data.chats, recipe.train.epochs) == (5, None, None)
