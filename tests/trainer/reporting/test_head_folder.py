"""Tests that a run's head is replaced whole or not at all."""

import shutil
from pathlib import Path

import pytest

from heads.formats.native import SavedHead
from tests.support import tiny
from trainer.reporting.head_folder import save_with_card
from trainer.run_dir import RunDir


@pytest.mark.parametrize("name", ["", "second"])
def test_a_kill_at_any_rename_leaves_a_whole_head_and_the_users_files(name, llama, tmp_path, monkeypatch):
    tree = {"depth": 2, "top_k": 2, "tokens": 5}
    small, large = (SavedHead(tiny.head(llama, draft_vocab_size=size), None, tree) for size in (10, 20))
    run = RunDir(tmp_path / "run")
    save_with_card(small, run.head(name))
    (run.head(name) / "tuning.json").touch()
    (run.head(name) / "notes").mkdir()
    (run.head(name) / "notes/README.md").write_text("mine")

    killed = []
    rename = Path.replace

    def copy_and_rename(source, destination):
        killed.append(RunDir(shutil.copytree(run.path, tmp_path / str(len(killed)))))
        return rename(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_rename)
        save_with_card(large, run.head(name))
    assert killed and not (run.head(name) / "tuning.json").exists()
    for each in (*killed, run):
        with each.claimed():
            assert len(SavedHead.load(each.head(name)).head.d2t) == (20 if each is run else 10)
            assert (each.head(name) / "notes/README.md").read_text() == "mine"
