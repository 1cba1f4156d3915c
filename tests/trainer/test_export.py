"""Tests the `export` command, the recipe key of that name, and the model card."""

import json
import shlex
import shutil
import sys
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
import yaml
from huggingface_hub import HfApi, ModelCard, RepoUrl

from decode import InputError, SamplingParams
from decode.drafters.head.configs import HeadDecodingConfig
from decode.eval.prompts import read_questions
from heads.formats.load import load_head
from heads.formats.native import SavedHead
from spec_common.typed_config import flatten, nested
from tests.support import exports, tiny
from tests.support.wandb_file import records
from trainer import export
from trainer.cli import main
from trainer.reporting.model_card import model_card
from trainer.run_dir import RunDir

GGUF_HEAD_FLAGS = ["--head.taps=[1,3,5]", "--head.fc_norm=false", "--head.norm_output=false"]


@pytest.fixture(scope="module")
def run(recipe_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a run")
    flags = ["--export", "[vllm, speculators]", "--wandb.log_head", "true", "--output", str(folder)]
    main.main(["fit", "--recipe", recipe_file, *flags])
    return folder


def run_export(head, folder, *flags):
    main.main(["export", str(head), "--to", str(folder), *flags])


def test_a_recipe_exports_at_the_end_and_a_finished_run_can_add_one(run, recipe_file):
    main.main(["fit", "--recipe", recipe_file, "--export", "trtllm", "--output", str(run), "--resume"])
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
        main.main(
            ["fit", "--recipe", recipe_file, "--export=sglang", "--head.taps=[0,3]", f"--output={tmp_path}", *flags]
        )


def test_it_prints_the_serving_command(run, llama_folder, tmp_path, capsys):
    folder = tmp_path / "it's here"
    lines = {}
    for engine in ("vllm", "sglang", "trtllm"):
        run_export(run, folder, "--format", engine)
        lines[engine] = shlex.split(capsys.readouterr().out)
    assert lines["vllm"][:4] == ["vllm", "serve", str(llama_folder), "--speculative-config"]
    assert json.loads(lines["vllm"][4]) == {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 3}
    assert lines["sglang"][5:9] == ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", str(folder)]
    assert yaml.safe_load(lines["trtllm"][1])["speculative_config"]["eagle3_layers_to_capture"] == [0, 2, 4]


def test_the_card_has_the_target_data_recipe_and_acceptance(run, tmp_path):
    saved = SavedHead.load(run)
    saved.head.target = replace(saved.head.target, name="acme/chat-8b")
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
    assert "weights may reveal" not in card.text
    saved.training["recordings"] = ["acme/chats"]  # a relative path, which has since been deleted
    assert ModelCard(model_card(saved)).data.datasets is None


def test_push_uploads_the_folder_and_a_failure_keeps_it(run, tmp_path, monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(HfApi, "create_repo", lambda _, name, **options: calls.append(options) or RepoUrl(name))
    monkeypatch.setattr(HfApi, "upload_folder", lambda _, **options: calls.append(options))
    run_export(run, tmp_path / "a", "--push", "acme/head")
    assert calls[0]["private"] and (calls[1]["repo_id"], calls[1]["folder_path"]) == ("acme/head", tmp_path / "a")
    assert '"model": "acme/head"' in capsys.readouterr().out

    monkeypatch.setattr(HfApi, "upload_folder", lambda *_, **__: 1 / 0)
    with pytest.raises(InputError, match=r"is saved in .*hf auth login"):
        run_export(run, tmp_path / "b", "--push", "acme/head")
    assert load_head(tmp_path / "b")


def test_nothing_but_an_earlier_export_is_replaced(run, tmp_path, monkeypatch):
    run_export(run, tmp_path / "out", "--format", "headstart")
    run_export(run, tmp_path / "out")
    shutil.copytree(run / "head", tmp_path / "head")
    before = (tmp_path / "out/config.json").read_text()
    with monkeypatch.context() as patch, pytest.raises(InputError, match="unchanged"):
        patch.setattr(export, "model_card", lambda *_: open(tmp_path / "no/such"))  # noqa: SIM115
        run_export(run, tmp_path / "out", "--format", "speculators")
    (tmp_path / "out/notes.txt").write_text("mine")
    for folder in ("out", "head", "out/notes.txt"):
        with pytest.raises(InputError, match="Give --to a"):
            run_export(run, tmp_path / folder)
    assert (tmp_path / "out/config.json").read_text() == before and len(list(tmp_path.iterdir())) == 2


def test_a_published_head_is_converted_for_another_engine(tmp_path, capsys):
    target = exports.save_target(tmp_path / "target")
    head = exports.export(tmp_path / "in", target, "vllm", "dflash", as_published=True, draft_vocab_size=None)
    with pytest.raises(InputError, match="Name it with --model"):
        run_export(tmp_path / "in", tmp_path / "out")
    run_export(tmp_path / "in", tmp_path / "out", "--model", target.source.name, "--format", "headstart")
    assert exports.logits(SavedHead.load(tmp_path / "out").head, target).equal(exports.logits(head, target))


def test_it_says_when_the_engine_will_draft_other_tokens(llama, tmp_path, capsys):
    export.export(exports.saved_head(llama, "vllm", "eagle"), "vllm", tmp_path / "out")
    assert "trained on 200 tokens" in capsys.readouterr().err


def test_it_says_when_the_engine_will_serve_other_weights(run, tmp_path, capsys):
    saved = SavedHead.load(run)
    saved.training["recipe"]["target"]["adapter"] = "acme/lora"
    export.export(saved, "vllm", tmp_path / "out")
    assert "LoRA adapter" in capsys.readouterr().err
    run_export(run, tmp_path / "out", "--model", str(tiny.save_model(tmp_path / "other", seed=3)))
    assert "trained on other weights" in capsys.readouterr().err


def test_the_figure_beside_an_engines_command_is_that_of_its_chain(run, llama_folder):
    saved = SavedHead.load(run)
    target = tiny.load(llama_folder, "float32")
    prompts = [question.prompt(target.source) for question in read_questions(RunDir(run).questions)]
    drafter = HeadDecodingConfig(speculative_model=run, max_draft_len=3).build(target.source.spec)
    chain = tiny.acceptance(tiny.decode(target, drafter, prompts, SamplingParams(16))).length
    assert chain != saved.training["acceptance_length"]

    def beside_the_command():
        return model_card(saved, "vllm").partition("vllm serve")[2].partition("##")[0]

    assert f"chain of 3 tokens, with an acceptance length of **{chain:.3f}**" in beside_the_command()
    del saved.training["chain"]  # as the first release saved it
    assert "not measured" in beside_the_command() and "**" not in beside_the_command()


def test_no_value_in_a_heads_config_becomes_markup_in_its_card(run):
    saved = SavedHead.load(run)
    markup = "\n\n<script>\r```\n---\n# <script>"
    training = dict(flatten(saved.training))
    shown = 0
    for key in training:
        saved.training = nested(training | {key: markup})
        with suppress(InputError):
            lines = model_card(saved, "vllm").splitlines()
            assert all(line.startswith("    ") for line in lines if "<script>" in line or "```" in line), key
            shown += 1
    assert len(training) / 2 < shown < len(training)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_a_targets_name_is_one_argument_and_never_a_flag(engine, run):
    saved = SavedHead.load(run)
    saved.head.target = replace(saved.head.target, name="--unsafe $(id) 'a'")
    lines = model_card(saved, engine).splitlines()
    commands = [shlex.split(line) for line in lines if line.startswith(("    python", "    vllm", "    echo"))]
    assert [words.count("./--unsafe $(id) 'a'") for words in commands] == [1, 1]


def test_it_says_that_newer_vllm_has_no_medusa(llama, tmp_path, capsys):
    export.export(exports.saved_head(llama, "vllm", "medusa"), "vllm", tmp_path / "out")
    assert "have no Medusa" in capsys.readouterr().err


def test_a_conversion_keeps_a_heads_own_embeddings_or_is_refused(llama, tmp_path):
    exports.export(tmp_path / "in", llama, "speculators", "eagle3", as_published=True)
    run_export(tmp_path / "in", tmp_path / "copy", "--format=vllm")
    assert "embed_tokens.weight" not in exports.read_tensors(tmp_path / "copy")

    exports.edit_tensors(tmp_path / "in", lambda tensors: tensors["embed_tokens.weight"][-1].neg_())
    table = exports.read_tensors(tmp_path / "in")["embed_tokens.weight"]
    for name in ("vllm", "speculators", "headstart"):
        run_export(tmp_path / "in", tmp_path / name, f"--format={name}")
        assert torch.equal(load_head(tmp_path / name).head.embed_tokens, table)
    assert torch.equal(exports.read_tensors(tmp_path / "vllm")["embed_tokens.weight"], table)
    with pytest.raises(InputError, match="target's embeddings in place"):
        run_export(tmp_path / "in", tmp_path / "out", "--format=sglang")

    exports.export(tmp_path / "eagle", llama, "vllm", "eagle", as_published=True)
    exports.edit_tensors(tmp_path / "eagle", lambda tensors: tensors.update({"embed_tokens.weight": table}))
    with pytest.raises(InputError, match="would lose them"):
        run_export(tmp_path / "eagle", tmp_path / "out", f"--model={llama.source.name}")
    assert not (tmp_path / "out").exists()


def test_a_recipe_exports_a_gguf_with_its_command_and_card(recipe_file, tmp_path, capsys):
    pytest.importorskip("gguf")
    main.main(["fit", "--recipe", recipe_file, "--export=gguf", *GGUF_HEAD_FLAGS, f"--output={tmp_path}"])
    folder = tmp_path / "export/gguf"
    assert sorted(path.name for path in folder.iterdir()) == [".exported", "README.md", "head.gguf"]
    printed = capsys.readouterr()
    words = shlex.split(printed.out.splitlines()[-1])
    assert words[0] == "llama-server" and str(folder / "head.gguf") in words
    assert "Replace TARGET.gguf" in printed.err

    card = ModelCard.load(folder / "README.md")
    chain = SavedHead.load(tmp_path).training["chain"]
    assert card.data.library_name == "gguf"
    assert "--spec-draft-model ./head.gguf" in card.text and "Replace TARGET.gguf" in card.text
    assert f"chain of 3 tokens, with an acceptance length of **{chain['acceptance_length']:.3f}**" in card.text
    assert "decode generate" not in card.text  # Headstart cannot load this folder


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], r"llama\.cpp cannot run.*head\.fc_norm false"), (GGUF_HEAD_FLAGS, "pip install gguf")],
)
def test_fit_refuses_a_gguf_export_before_it_loads_weights(flags, message, recipe_file, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.run.load_target", None)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(InputError, match=message):
        main.main(["fit", "--recipe", recipe_file, "--export=gguf", f"--output={tmp_path}", *flags])
