"""Finds the commit on the Hub that a model's revision names."""

from pathlib import Path

from transformers.utils.hub import extract_commit_hash

from decode.model.lora import CONFIG as ADAPTER_CONFIG
from heads.weights import find_file
from spec_common.errors import require


def find_commit(name: str, revision: str | None = None) -> str | None:
    """Returns the commit of a Hub model at a branch, tag or commit, by default main. A folder has none."""
    config = None if Path(name).exists() else find_file(name, "config.json", revision)
    return extract_commit_hash(str(config), None) if config else None


def pin_revision(name: str, revision: str) -> str:
    """Returns the commit of a revision that the user gave. Every file is read at it, since a branch may move."""
    require(
        isinstance(revision, str) and revision,
        f"revision is {revision!r}. Give a branch, a tag or a commit as text, or leave it out.",
    )
    require(
        not Path(name).exists(),
        f"revision is {revision!r}, and {name} is a folder, which has no revisions. "
        "Leave it out, or give the model's name on the Hub.",
    )
    require(
        not find_file(name, ADAPTER_CONFIG, revision),
        f"{name} is an adapter, and a revision is that of a base model. "
        "Name the base as the model and this as the adapter.",
    )
    commit = find_commit(name, revision)
    require(
        commit,
        f"There is no model at revision {revision!r} of {name}, on the Hub or in its cache. Check the name, the "
        "network, and the branch, tag or full commit; for a private or gated model, run `hf auth login`.",
    )
    return str(commit)
