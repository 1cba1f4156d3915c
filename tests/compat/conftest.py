"""Gives the compatibility tests each stored release, and copies of it that they may change."""

import shutil
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.compat import releases


@dataclass
class Resumed:
    """Holds a copy of a release's folder, after today's code has resumed each of its runs."""

    folder: Path
    wandb_names: dict[str, set[str]]


@pytest.fixture(scope="session", params=releases.RELEASES)
def release(request):
    """Returns the stored folder, which no test may write to."""
    return releases.FOLDER / request.param


@pytest.fixture(scope="session")
def recorded(release):
    return releases.read_json(release / "recorded.json")


@pytest.fixture
def in_a_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "release"))


@pytest.fixture(scope="session")
def resumed(release, recorded, tmp_path_factory):
    """The copy keeps each file's modification time, so a test can tell which files were written again."""
    folder = shutil.copytree(release, tmp_path_factory.mktemp("resumed") / "release")
    with chdir(folder):
        wandb_names = {run: releases.resume(run, command) for run, command in recorded["runs"].items()}
    return Resumed(folder, wandb_names)
