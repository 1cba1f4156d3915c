"""Tests a run that trains several heads from one forward pass of the target."""

import contextlib
import io
import json

import pytest
import torch
import yaml

from decode import HeadDecodingConfig, InputError, MTPDecodingConfig
from decode.cli import main as decode_cli
from decode.drafters.registry import parse_drafter
from decode.drafters.tree_builder import DynamicTreeBuilder, StaticTreeBuilder
from decode.model.target import Target
from heads.formats.native import SavedHead
from tests.support.chats import write
from tests.support.wandb_file import charts
from trainer.cli import main
from trainer.training.module import HeadModule

HEADS = {
    "eagle3": {"train": {"lr": 0.02}},
    "medusa": {"head": {"kind": "medusa", "depth": 3}, "tree": {"static": True}, "loss": {"ce": 1}},
    "block": {"head": {"kind": "dflash", "layers": 1, "block_size": 4}, "train": {"anchor_stride": 2}},
}


@pytest.fixture(scope="module")
def recipe(recipe_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    rows = [{"prompt": f"Q{n}", "category": ["maths", "a/b c"][n % 2]} for n in range(24)]
    data = {"path": write(folder / "chats.jsonl", rows)}
    values = {"base": recipe_file, "data": data, "train": {"epochs": 6}, "validation": {"prompts": 6}, "heads": HEADS}
    (folder / "several.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    return str(folder / "several.yaml")


def fit(recipe, output, *flags):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        main.main(["fit", "--recipe", recipe, "--output", str(output), *flags])
    return text.getvalue()


@pytest.fixture(scope="module")
def finished(recipe, tmp_path_factory):
    """Returns the run, its output, and how many passes the target made over training batches."""
    run = tmp_path_factory.mktemp("run")
    passes = []
    read = Target.read
    with pytest.MonkeyPatch.context() as patch:
        # A head's first weights take a few passes over texts of their own.
        patch.setattr(
            Target, "hidden_states_of_one", lambda target, text, tap: read(target, text, [len(text)], [tap])[tap]
        )
        patch.setattr(Target, "read", lambda *args, **options: passes.append(1) or read(*args, **options))
        return run, fit(recipe, run), len(passes)


def test_the_target_runs_once_a_step(finished):
    run, _, passes = finished
    assert passes == torch.load(run / "last.ckpt")["step"]


def test_each_chart_shows_what_bench_measures(finished, llama_folder, tmp_path):
    run = finished[0]
    logged = charts(finished[0])
    drafters = [f"--drafter={run}/heads/{name}" for name in HEADS]
    files = [f"--questions={run}/validation.jsonl", f"--json={tmp_path}/out.json"]
    decode_cli.main(["bench", f"--model={llama_folder}", *drafters, *files, "--max-tokens=16"])
    for name, served in zip(HEADS, json.loads((tmp_path / "out.json").read_text())["drafters"], strict=True):
        assert max(logged[f"{name}/val/acceptance_length"]) == served["acceptance_length"]
        assert logged[f"{name}/train/loss"][-1] < logged[f"{name}/train/loss"][0]
        parts = [logged[f"{name}/val/acceptance_in_{category}"][-1] for category in ("maths", "a_b_c")]
        assert min(parts) <= logged[f"{name}/val/acceptance_length"][-1] <= max(parts)


def test_the_run_ends_with_a_table_and_a_plot(finished, recipe):
    run, text, _ = finished
    rows = json.loads((run / "results.json").read_text())["heads"]
    assert {row["name"] for row in rows} == set(HEADS)
    for row in rows:
        (line,) = (line for line in text.splitlines() if f" {row['name']} " in line)
        assert f"{row['acceptance_length']:.3f}" in line and f"{row['speedup']:.2f}x" in line
        assert row["training_minutes"] > 0
    speedups = {row["name"]: row["speedup"] for row in rows}
    speedups |= {f"{row['name']}+ngram": row["speedup_with_ngram"] or 0 for row in rows}
    assert f"heads/{max(speedups, key=speedups.get)} " in text.splitlines()[-1]
    assert (run / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert fit(str(run / "recipe.yaml"), run, "--resume") == text


def test_a_head_ends_as_it_would_alone_also_after_an_interruption(finished, recipe, tmp_path, monkeypatch):
    flags = ["--heads.eagle3=null", "--heads.medusa=null", "--resume"]
    step = HeadModule.training_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(HeadModule, "training_step", lambda self, *args: step(self, *args) | {"": 0 / (self.step - 5)})
        fit(recipe, tmp_path, *flags)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("trainer.reporting.results.measure", lambda *args: 0 / 0)
        fit(recipe, tmp_path, *flags)
    fit(recipe, tmp_path, *flags)
    alone, beside = (SavedHead.load(run / "heads/block").head.state_dict() for run in (tmp_path, finished[0]))
    torch.testing.assert_close(alone, beside, atol=0, rtol=0)


def test_a_static_tree_is_served_unless_another_is_asked_for(finished, llama):
    def tree_builder(**options):
        config = HeadDecodingConfig(speculative_model=finished[0] / "heads/medusa", **options)
        return config.build(llama.source.spec).tree_builder_for(1)

    assert isinstance(tree_builder(), StaticTreeBuilder) and isinstance(
        tree_builder(use_dynamic_tree=True), DynamicTreeBuilder
    )
    with pytest.raises(InputError, match="longer than the 3 that this medusa head"):
        tree_builder(max_draft_len=4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Add --resume"),
        (["--resume", "--heads.medusa=null"], r"heads was \['eagle3', 'medusa', 'block'\] and is now"),
        (["--resume", "--heads.block.loss.tv=1"], "heads.block.loss.tv was 0.0 and is now 1.0"),
    ],
)
def test_an_earlier_run_is_not_overwritten(flags, message, finished, recipe):
    with pytest.raises(InputError, match=message):
        fit(recipe, finished[0], *flags)


def test_the_run_s_folder_is_no_head_and_says_which_are(finished):
    with pytest.raises(InputError, match=r"several heads.*heads/block, .*heads/eagle3"):
        SavedHead.load(finished[0])


def test_a_head_in_a_folder_named_mtp_is_not_taken_for_the_target_s_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mtp").mkdir()
    assert parse_drafter("mtp", None, None, None) == [MTPDecodingConfig()]
    (tmp_path / "mtp/config.json").touch()
    assert parse_drafter("mtp", None, None, None) == [HeadDecodingConfig(speculative_model="mtp")]


def test_a_warm_start_from_another_kind_says_what_to_set(finished, recipe, tmp_path):
    with pytest.raises(InputError, match=r'For the head eagle3: .*set head\.kind to "medusa"'):
        fit(recipe, tmp_path, f"--heads.eagle3.train.warm_start={finished[0]}/heads/medusa")
