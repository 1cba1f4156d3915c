"""Tests the run's folder as a second rank finds it, and its small files after damage."""

import json
from datetime import datetime
from operator import attrgetter

import pytest
import torch.distributed as dist

from decode import InputError
from tests.support.damage import with_each_bit_flipped
from trainer.config.loader import load_multi_head_config
from trainer.config.recipe_layers import SHIPPED
from trainer.distributed.collectives import Ranks
from trainer.run_dir import RunDir

ROWS = [{"name": "", "training_minutes": 1.5, "acceptance_length": 2.25, "tokens_per_second": 80.0, "speedup": 1.25}]


def second_rank(rank_0_value):
    store = dist.HashStore()
    store.set("gather/1/0", json.dumps(rank_0_value))
    return Ranks(1, 2, store=store)


def test_every_rank_takes_rank_0_s_start_time(tmp_path):
    assert RunDir(tmp_path).start_time(second_rank("2024-03-24T23:59:59"), True) == datetime(2024, 3, 24, 23, 59, 59)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_a_run", [False, True])
def test_a_folder_that_is_not_rank_0_s_is_refused(has_a_run, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    if has_a_run:
        RunDir(tmp_path).check_shared(Ranks())
    with pytest.raises(InputError, match="a disk that all nodes share"):
        RunDir(tmp_path).check_shared(second_rank("mark"))


def test_a_shared_folder_may_show_rank_0_s_mark_late(tmp_path, monkeypatch):
    run = RunDir(tmp_path)
    contents = ["mark", "an earlier mark"]
    monkeypatch.setattr("time.sleep", lambda _: run.lock.write_text(contents.pop()))
    run.check_shared(second_rank("mark"))
    assert not contents


@pytest.fixture
def multi_head(recipe_file):
    return load_multi_head_config(recipe_file)


@pytest.fixture
def trained(multi_head, tmp_path):
    run = RunDir(tmp_path)
    run.save_recipe(multi_head)
    (tmp_path / "head").mkdir()
    run.checkpoint.touch()
    return run


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_damaged_recipe_is_restored_from_the_one_given_and_is_never_trained_with(trained, multi_head):
    whole = trained.recipe.read_bytes()
    edit(trained.recipe, "lr: 0.01", "lr: 0.03")
    with pytest.raises(InputError, match=r"recipe\.yaml is damaged"):
        trained.check_and_repair(load_multi_head_config(str(trained.recipe)), resume=True)
    trained.check_and_repair(multi_head, resume=True)
    assert trained.recipe.read_bytes() == whole


def test_no_flipped_bit_in_the_recipe_lets_another_one_resume(trained, recipe_file):
    other = load_multi_head_config(recipe_file, ["--train.lr=0.03"])
    size = trained.recipe.stat().st_size
    setting = trained.recipe.read_text().index(" lr: 0.01")
    places = [*range(0, size, 199), *range(setting, setting + 10)]
    for _ in with_each_bit_flipped(trained.recipe, places):
        with pytest.raises(InputError, match=r"recipe\.yaml"):
            trained.check_and_repair(other, resume=True)


def test_keys_that_are_free_to_change_may_be_edited_in_the_stored_recipe(trained, capsys):
    edit(trained.recipe, "checkpoint_steps: 3", "checkpoint_steps: 5")
    trained.check_and_repair(load_multi_head_config(str(trained.recipe)), resume=True)
    assert not capsys.readouterr().err


def test_small_files_without_checksums_still_open(trained, multi_head):
    trained.recipe.write_text(trained.recipe.read_text().partition("\n")[2])
    trained.started.write_text("2024-03-24T23:59:59\n")
    trained.results.write_text(json.dumps({"heads": ROWS}))
    trained.check_and_repair(multi_head, resume=True)
    assert trained.results.exists()
    assert trained.start_time(Ranks(), resume=True) == datetime(2024, 3, 24, 23, 59, 59)


def test_no_flipped_bit_gives_another_start_time_silently(trained, capsys):
    started = trained.start_time(Ranks(), resume=False)
    for damaged in with_each_bit_flipped(trained.started):
        found = trained.start_time(Ranks(), resume=True)
        if "damaged" in capsys.readouterr().err:
            assert trained.started.read_bytes() == damaged
        else:
            assert found == started


def test_damaged_results_are_removed_so_that_they_are_measured_again(trained, multi_head):
    trained.recipe.write_text("seed: 0")  # A short recipe keeps the many checks quick.
    trained.save_results(ROWS, [])
    trained.check_and_repair(multi_head, resume=True)
    for _ in with_each_bit_flipped(trained.results, range(0, trained.results.stat().st_size, 3)):
        trained.check_and_repair(multi_head, resume=True)
        assert not trained.results.exists() or json.loads(trained.results.read_bytes())["heads"] == ROWS


def test_metrics_that_no_checkpoint_holds_lose_only_their_damaged_lines(trained):
    trained.metrics.write_bytes(b'[1, {"a": 2.5}]\n[2, {"a": \xb1}]\n[3, 4]\n[4, {"a": 1}]\n[5, {"a"')
    assert trained.read_curves() == {"a": {1: 2.5, 4: 1}}
    trained.restore_metrics(None)
    assert trained.metrics.read_text() == '[1, {"a": 2.5}]\n[4, {"a": 1}]\n'


def test_claiming_a_run_removes_what_a_kill_left_anywhere_in_it(tmp_path):
    for place in (".", "data", "features/a", "head", "heads/b", "export", "export/b", "wandb"):
        (tmp_path / place / ".name.0123abcd.partial").mkdir(parents=True)
    with RunDir(tmp_path).claimed():
        assert not list(tmp_path.rglob("*.partial"))


def test_overrides_that_fit_only_a_released_recipe_still_load(tmp_path, capsys):
    recipe = RunDir(tmp_path).load_recipe("eagle3_smollm135m.yaml", ["--train.batch_tokens=512"], resume=False).shared
    assert (recipe.train.batch_tokens, recipe.data.max_length) == (512, 512)
    assert "release 6a42b62" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "dropped"),
    [
        (["--export=eagle"], "head.head_dim"),
        (["--export=[vllm, eagle]"], "head.attention_heads"),
        (["--head.kind=medusa", "--train.depth=null", "--head.own_lm_head=true"], "train.freeze_output"),
        (["--train.optimizer=adamw"], "train.muon_rows"),
    ],
)
def test_a_flag_overtakes_the_shipped_key_that_contradicts_it(flags, dropped, tmp_path, capsys):
    def value(overrides):
        return attrgetter(dropped)(RunDir(tmp_path).load_recipe("eagle3_smollm135m", overrides, resume=False).shared)

    assert value([]) and not value(flags)
    assert "release" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["eagle3_smollm135m", "eagle3_smollm360m", "eagle3_llama8b", "eagle3_qwen3_8b"])
def test_a_run_of_a_released_recipe_resumes_with_its_own_settings(name, tmp_path):
    released = load_multi_head_config(name, release=SHIPPED / "earlier" / "6a42b62")
    assert released.shared.train.muon_rows is None and load_multi_head_config(name).shared.train.muon_rows
    RunDir(tmp_path).save_recipe(released)
    assert RunDir(tmp_path).load_recipe(name, [], resume=True) == released
