"""Tests whole runs on targets that ship an MTP module."""

import json

import pytest

import trainer
from decode import LLM, MTPDecodingConfig, SamplingParams
from decode.core.tree import TreeShape
from decode.model.checkpoint import ModelCheckpoint
from tests.support import exports, mtp_modules, tiny
from trainer.reporting import native_mtp
from trainer.run_dir import RunDir

SMALL_RUN = {
    **{"target.dtype": "float32", "data.path": None, "data.split": "train", "data.temperature": 0},
    **{"data.chats": 48, "data.max_length": 96, "data.max_prompt_tokens": 4, "data.max_reply_tokens": 16},
    **{"train.batch_tokens": 512, "train.accumulate": 1, "train.epochs": 6, "train.lr": 3e-3},
    **{"validation.prompts": 4, "validation.max_tokens": 16, "validation.times": 1, "validation.timed_prompts": 1},
}
PREDICTABLE = {"initializer_range": 0.01, "sharpness": 60}
PARAMS = SamplingParams(16, ignore_eos=True)


def fine_tune(model, run, **changes):
    trainer.fit("mtp_deepseek", run, {"target.model": str(model), **SMALL_RUN, **changes})
    return json.loads(RunDir(run).results.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_a_hybrids_module_is_fine_tuned_and_goes_back_into_its_checkpoint(family, tmp_path):
    """The exported checkpoint's shipped module must score in a later run what the head scored in its own."""
    model = mtp_modules.save(tmp_path, family, layer_types=["linear_attention", "full_attention"], **PREDICTABLE)
    first = fine_tune(model, tmp_path / "run", export="vllm")
    (head,), (shipped,) = first["heads"], first["mtp"]
    assert head["acceptance_length"] > shipped["acceptance_length"] + 0.1

    exported = tmp_path / "run/export/vllm"
    (reshipped,) = fine_tune(exported, tmp_path / "again", **{"train.epochs": 1})["mtp"]
    assert reshipped["acceptance_length"] == head["acceptance_length"]

    plain = LLM(model, dtype="float32").generate(tiny.PROMPTS, PARAMS)
    drafted = LLM(exported, speculative_config=MTPDecodingConfig(), dtype="float32", adaptive_draft=False)
    assert [each.outputs for each in drafted.generate(tiny.PROMPTS, PARAMS)] == [each.outputs for each in plain]


def test_fit_reports_the_module_with_its_chain_and_with_the_heads_tree(recipe_file, tmp_path, capsys):
    model = mtp_modules.save(tmp_path, "glm4_moe")
    trainer.fit(recipe_file, tmp_path / "run", {"target.model": str(model), "train.epochs": 1})
    run = RunDir(tmp_path / "run")
    rows = json.loads(run.results.read_text())["mtp"]
    assert [row["name"] for row in rows] == [native_mtp.CHAIN, native_mtp.SAME_TREE]
    printed = capsys.readouterr().out
    for row in rows:
        assert f"{row['name']}: acceptance length {row['acceptance_length']:.3f}" in printed
        assert f"{row['name']}</th><td>{row['acceptance_length']:.3f}" in run.report.read_text()


def test_a_module_that_is_missing_or_cannot_be_read_is_left_out(tmp_path, capsys):
    model = mtp_modules.save(tmp_path, "glm4_moe")
    exports.edit_tensors(model, lambda tensors: tensors.pop(f"{mtp_modules.GLM_PARTS[0]}.weight"))
    for folder, is_explained in ((tmp_path / "layer", False), (model, True)):
        assert native_mtp.drafters(ModelCheckpoint(folder).spec, TreeShape(2, 2, 4)) == {}
        assert ("enorm.weight is missing" in capsys.readouterr().err) == is_explained


@pytest.mark.parametrize(("speedup", "recommends"), [(1.2, True), (1.4, False)])
def test_the_module_is_recommended_only_if_its_own_chain_was_faster(speedup, recommends):
    rows = [
        {"name": native_mtp.CHAIN, "acceptance_length": 2, "speedup": 1.3},
        {"name": native_mtp.SAME_TREE, "acceptance_length": 3, "speedup": 1.5},
    ]
    assert ("--drafter mtp" in " ".join(native_mtp.comparison(rows, speedup))) == recommends
