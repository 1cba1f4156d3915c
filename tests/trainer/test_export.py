import json
import shlex
import shutil

import pytest
import yaml
from huggingface_hub import HfApi, ModelCard, RepoUrl

from decode import InputError
from heads.formats.read import load_head
from heads.saved import SavedHead
from tests import exports, tiny
from tests.trainer.wandb_file import records
from trainer import cli, export


@pytest.fixture(scope="module")
def run(recipe_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a run")
    flags = ["--export", "[vllm, speculators]", "--wandb.log_head", "true", "--output", str(folder)]
    cli.main(["fit", "--recipe", recipe_file, *flags])
    return folder


def exported(head, folder, *flags):
    cli.main(["export", str(head), "--to", str(folder), *flags])


def test_a_recipe_exports_at_the_end_and_a_finished_run_can_add_one(run, recipe_file):
    cli.main(["fit", "--recipe", recipe_file, "--export", "trtllm", "--output", str(run), "--resume"])
    assert sorted(path.name for path in (run / "export").iterdir()) == ["speculators", "trtllm", "vllm"]
    assert load_head(run / "export/trtllm").training == SavedHead.load(run).training


def test_the_best_head_becomes_an_artifact(run):
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    (artifact,) = (record.artifact for record in records(log.read_bytes()) if record.artifact.type == "model")
    assert {entry.path for entry in artifact.manifest.contents} == {"README.md", "config.json", "model.safetensors"}


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_fit_refuses_an_impossible_export_before_it_loads_weights(flags, recipe_file, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.run.load_target", None)
    with pytest.raises(InputError, match=r"SGLang cannot run.*head\.taps from 1 to 5"):
        cli.main(
            ["fit", "--recipe", recipe_file, "--export=sglang", "--head.taps=[0,3]", f"--output={tmp_path}", *flags]
        )


def test_it_prints_the_line_that_serves_it(run, llama_folder, tmp_path, capsys):
    folder, lines = tmp_path / "it's here", {}
    for engine in ("vllm", "sglang", "trtllm"):
        exported(run, folder, "--format", engine)
        lines[engine] = shlex.split(capsys.readouterr().out)
    assert lines["vllm"][:4] == ["vllm", "serve", str(llama_folder), "--speculative-config"]
    assert json.loads(lines["vllm"][4]) == {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 3}
    assert lines["sglang"][5:9] == ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", str(folder)]
    assert yaml.safe_load(lines["trtllm"][1])["speculative_config"]["eagle3_layers_to_capture"] == [0, 2, 4]


def test_the_card_has_the_target_data_recipe_and_acceptance(run, tmp_path):
    saved = SavedHead.load(run)
    saved.head.target = type(saved.head.target)(**vars(saved.head.target) | {"name": "acme/chat-8b"})
    saved.training["recipe"]["data"]["path"] = "acme/chats"
    export.export(saved, "vllm", tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.base_model, card.data.datasets, card.data.tags[-2:]) == (
        "acme/chat-8b",
        ["acme/chats"],
        ["eagle3", "vllm"],
    )
    assert all(part in card.text for part in (f"{saved.training['acceptance_length']:.3f}", "vllm serve", "lr: 0.01"))
    assert ModelCard.load(run / "export/vllm/README.md").data.base_model is None  # a folder's name


def test_push_uploads_the_folder_and_a_failure_keeps_it(run, tmp_path, monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(HfApi, "create_repo", lambda _, name, **options: calls.append(options) or RepoUrl(name))
    monkeypatch.setattr(HfApi, "upload_folder", lambda _, **options: calls.append(options))
    exported(run, tmp_path / "a", "--push", "acme/head")
    assert calls[0]["private"] and (calls[1]["repo_id"], calls[1]["folder_path"]) == ("acme/head", tmp_path / "a")
    assert '"model": "acme/head"' in capsys.readouterr().out

    monkeypatch.setattr(HfApi, "upload_folder", lambda *_, **__: 1 / 0)
    with pytest.raises(InputError, match=r"is whole in .*hf auth login"):
        exported(run, tmp_path / "b", "--push", "acme/head")
    assert load_head(tmp_path / "b")


def test_nothing_but_an_earlier_export_is_replaced(run, tmp_path, monkeypatch):
    exported(run, tmp_path / "out", "--format", "headstart")
    exported(run, tmp_path / "out")
    shutil.copytree(run / "head", tmp_path / "head")
    before = (tmp_path / "out/config.json").read_text()
    with monkeypatch.context() as patch, pytest.raises(InputError, match="unchanged"):
        patch.setattr(export, "model_card", lambda *_: open(tmp_path / "no/such"))  # noqa: SIM115
        exported(run, tmp_path / "out", "--format", "speculators")
    (tmp_path / "out/notes.txt").write_text("mine")
    for folder in ("out", "head", "out/notes.txt"):
        with pytest.raises(InputError, match="Give --to a"):
            exported(run, tmp_path / folder)
    assert (tmp_path / "out/config.json").read_text() == before and len(list(tmp_path.iterdir())) == 2


def test_a_published_head_is_converted_for_another_engine(tmp_path, capsys):
    target = exports.save_target(tmp_path / "target")
    head = exports.export(tmp_path / "in", target, "vllm", "dflash", as_published=True, draft_vocab_size=None)
    with pytest.raises(InputError, match="Name it with --model"):
        exported(tmp_path / "in", tmp_path / "out")
    exported(tmp_path / "in", tmp_path / "out", "--model", target.source.name, "--format", "headstart")
    assert exports.logits(SavedHead.load(tmp_path / "out").head, target).equal(exports.logits(head, target))


def test_it_says_when_the_engine_will_draft_other_tokens(llama, tmp_path, capsys):
    export.export(exports.saved_head(llama, "vllm", "eagle"), "vllm", tmp_path / "out")
    assert "trained on 200 tokens" in capsys.readouterr().err


def test_it_says_when_the_engine_will_serve_other_weights(run, tmp_path, capsys):
    saved = SavedHead.load(run)
    saved.training["recipe"]["target"]["adapter"] = "acme/lora"
    export.export(saved, "vllm", tmp_path / "out")
    assert "LoRA adapter" in capsys.readouterr().err
    exported(run, tmp_path / "out", "--model", str(tiny.save_model(tmp_path / "other", seed=3)))
    assert "trained on other weights" in capsys.readouterr().err
