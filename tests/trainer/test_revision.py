"""Tests that a target's revision is honoured and recorded. Offline, the Hub's client answers from its cache."""

import json
import shlex

import pytest
import torch
from huggingface_hub import constants

from decode import LLM, InputError, SamplingParams
from decode.cli import main as decode_main
from decode.model.checkpoint import ModelCheckpoint
from heads import build_head
from heads.formats.mtp_checkpoint import load_released, save_checkpoint
from heads.formats.native import SavedHead
from heads.models.mtp import MTPConfig
from tests.support import mtp_modules, tiny
from trainer.cli import main
from trainer.config.loader import load_multi_head_config

MODEL = "acme/model"
MAIN = "a" * 40
TAGGED = "b" * 40
GREEDY = SamplingParams(max_tokens=6, temperature=0)


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """Lays out an empty repository in the cache, with the branch main and the tag 2."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--acme--model"
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(MAIN)
    (repository / "refs/2").write_text(TAGGED)
    return repository / "snapshots"


@pytest.fixture
def tagged(snapshots):
    """Returns the tag's folder. The model on main has other sizes, weights, EOS token and template."""
    tiny.save_model(snapshots / MAIN, num_hidden_layers=2, template="main", eos_token_id=7)
    return tiny.save_model(snapshots / TAGGED, seed=1)


@pytest.mark.parametrize("revision", ["2", TAGGED])
def test_every_file_is_read_at_the_revision(revision, tagged):
    pinned = ModelCheckpoint(MODEL, revision=revision)
    assert (pinned.commit, pinned.num_layers, pinned.eos_ids) == (TAGGED, 6, {tiny.EOS})
    assert pinned.tokenizer.chat_template == tiny.CHATML
    assert pinned.weights_hash == ModelCheckpoint(tagged).weights_hash
    with LLM(MODEL, revision=revision) as by_name, LLM(tagged) as by_folder:
        assert by_name.generate("Hi", GREEDY).outputs == by_folder.generate("Hi", GREEDY).outputs


def test_without_a_revision_the_commit_of_main_is_recorded_and_not_pinned(tagged):
    spec = ModelCheckpoint(MODEL).spec
    assert (spec.num_layers, spec.commit, spec.pinned_commit) == (2, MAIN, None)


@pytest.mark.parametrize(("revision", "message"), [("3", "no model at revision '3'"), ("", "as text"), (2, "as text")])
def test_a_wrong_revision_is_refused(revision, message, tagged):
    with pytest.raises(InputError, match=message):
        LLM(MODEL, revision=revision)


def test_the_models_own_mtp_module_is_read_and_exported_at_the_revision(snapshots, tmp_path):
    folder = mtp_modules.save(tmp_path, "glm4_moe").rename(snapshots / TAGGED)
    tiny.save_model(snapshots / MAIN, num_hidden_layers=1)
    sources = ModelCheckpoint(MODEL, revision="2"), ModelCheckpoint(folder)
    by_name, by_folder = (build_head(MTPConfig(native=True), source.spec) for source in sources)
    load_released(by_name)
    load_released(by_folder)
    torch.testing.assert_close(by_name.state_dict(), by_folder.state_dict(), rtol=0, atol=0)
    (tmp_path / "export").mkdir()
    save_checkpoint(by_name, tmp_path / "export")
    assert (tmp_path / "export/config.json").read_text() == (folder / "config.json").read_text()


def test_a_head_records_the_commit_and_every_command_names_it(tagged, recipe_file, tmp_path, capsys):
    run = tmp_path / "run"
    flags = ["--target.model", MODEL, "--target.revision", "2", "--train.epochs", "1", "--output", str(run)]
    main.main(["fit", "--recipe", recipe_file, *flags])
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert command[command.index("--revision") + 1] == TAGGED
    decode_main.main([*command[3:], "--max-tokens", "2"])  # On main, the head would be refused for its sizes.

    saved = SavedHead.load(run / "head")
    assert (saved.training["recipe"]["target"]["revision"], saved.head.target.commit) == ("2", TAGGED)
    card = (run / "head/README.md").read_text()
    assert f"    revision 2\n    commit {TAGGED}\n" in card
    assert f"--revision {TAGGED}" in card

    def exported(engine, *flags):
        capsys.readouterr()
        main.main(["export", str(run), "--to", str(tmp_path / engine), "--format", engine, *flags])
        return capsys.readouterr()

    for engine in ("vllm", "sglang", "headstart"):
        assert f"--revision {TAGGED}" in exported(engine).out
    assert json.loads(shlex.split(exported("trtllm").out)[1])["revision"] == TAGGED
    assert "cannot name one" in " ".join(exported("speculators").err.split())
    assert "--revision" not in exported("headstart", "--model", str(tagged)).out
    assert TAGGED in exported("vllm", "--model", MODEL, "--revision", "2").out


def test_another_model_resets_the_revision_of_a_base_recipe(tmp_path):
    recipe = tmp_path / "pinned.yaml"
    recipe.write_text(f"target: {{model: {MODEL}, revision: v2}}\ndata: {{chats: 100}}")
    assert load_multi_head_config(str(recipe)).shared.target.revision == "v2"
    assert load_multi_head_config(str(recipe), {"target.model": "acme/other"}).shared.target.revision is None
