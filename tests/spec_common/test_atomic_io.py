"""Tests the permissions of written files, and what a killed writer leaves behind."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from spec_common.atomic_io import atomic_dir, atomic_file, discard_pending, write_text
from spec_common.errors import InputError


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def export(folder, text):
    with atomic_dir(folder) as pending:
        (pending / "file").write_text(text)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)])
def test_files_follow_the_umask_and_linked_ones_keep_their_mode(umask, mode, tmp_path, request):
    earlier_umask = os.umask(umask)
    request.addfinalizer(lambda: os.umask(earlier_umask))
    for name in ("hard", "soft"):
        (tmp_path / name).touch(0o400)
    with atomic_file(tmp_path / "weights") as pending:
        save_file({"a": torch.ones(1)}, pending)
    with atomic_dir(tmp_path / "folder") as pending:
        save_file({"a": torch.ones(1)}, pending / "weights")
        (pending / "hard").hardlink_to(tmp_path / "hard")
        (pending / "soft").symlink_to(tmp_path / "soft")
    modes = [(tmp_path / name).stat().st_mode & 0o777 for name in ("weights", "folder/weights", "hard", "soft")]
    assert modes == [mode, mode, 0o400, 0o400]
    assert (tmp_path / "folder").stat().st_mode & 0o777 == 0o777 & ~umask


def test_a_write_removes_what_was_abandoned_and_nothing_else(tmp_path):
    live, killed = tmp_path / "live", tmp_path / "killed"
    with atomic_file(live / "a") as pending:
        pending.write_text("a")
        shutil.copytree(live, killed)  # Nobody holds the lock of a copy, as after a kill.
        write_text(live / "b", "b")
    assert names(live) == ["a", "b"]
    (killed / ".a.0123abcd.partial").write_text("The first release left files like this one.")
    (killed / ".notes.partial").write_text("This one is the user's.")
    write_text(killed / "b", "b")
    assert names(killed) == [".notes.partial", "b"]


def test_a_kill_or_an_error_between_the_two_renames_loses_nothing(tmp_path, monkeypatch):
    live, killed = tmp_path / "live", tmp_path / "killed"
    export(live / "out", "old")
    replace = Path.replace

    def fail_the_second_rename(path, target):
        if path.name == "new":
            shutil.copytree(live, killed)
            raise OSError(errno.EIO, "Input/output error")
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="What was there is unchanged"):
        patch.setattr(Path, "replace", fail_the_second_rename)
        export(live / "out", "new")
    assert not (killed / "out").exists()
    discard_pending(killed)
    for folder in (live, killed):
        assert names(folder) == ["out"]
        assert (folder / "out/file").read_text() == "old"


def test_without_locks_only_old_folders_are_removed(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    old = tmp_path / ".c.0123abcd.partial"
    old.mkdir()
    (old / "lock").touch()
    os.utime(old, (0, 0))
    with atomic_file(tmp_path / "a") as pending:
        pending.write_text("a")
        write_text(tmp_path / "b", "b")
    assert names(tmp_path) == ["a", "b"]
