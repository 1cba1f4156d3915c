"""Names the files in a learner's folder, publishes heads there, and keeps its checkpoint."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from heads.formats.native import SavedHead, head_folder
from spec_common.atomic_io import atomic_dir, atomic_file, discard_pending
from spec_common.console import log
from spec_common.errors import require
from trainer.checkpoint_file import read_checkpoint, version_if_intact, write_checkpoint
from trainer.reporting.head_folder import save_with_card
from trainer.run_dir import RunDir

FORMAT_VERSION = 1
KEPT_HEADS = 4  # A server may still be loading an earlier head, and a user may want to go back to one.


class LearnerFolder:
    """Represents the folder that `learn --output` names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.start = path / "start"  # the head that learning began from
        self.published = path / "published"
        self.head = path / "head"  # a link to the newest published head
        self.checkpoint = path / "learner.ckpt"
        self.metrics = path / "metrics.jsonl"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder against other runs, and makes it private, since it will hold users' text."""
        run = RunDir(self.path)
        require(
            not run.recipe.exists() and (self.head.is_symlink() or not self.head.exists()),
            f"{self.path} is the folder of a fit. Choose another --output, and give its head as --train.warm_start.",
        )
        # Until it has a first head, a learner's folder has only hidden files and W&B's.
        others = [path for path in self.path.glob("[!.]*") if path.name != "wandb"]
        require(
            self.start.is_dir() or not others,
            f"{self.path} holds other files than a learner's. Choose a new folder or an empty one for --output.",
        )
        with run.claimed():
            run.make_private()
            discard_pending(self.published)
            yield

    def has_published(self, name: str) -> bool:
        """Tells whether `name` leads to one of this learner's own heads."""
        return head_folder(name).resolve().parent == self.published.resolve()

    def save_start(self, saved: SavedHead) -> None:
        with atomic_dir(self.start) as pending:
            saved.save(pending)

    def publish(self, saved: SavedHead) -> Path:
        """Writes the head to a folder of its own, and then points `head` at that with one rename."""
        earlier = sorted(self.published.glob("[0-9]" * 6))
        number = int(earlier[-1].name) + 1 if earlier else 1
        folder = self.published / f"{number:06d}"
        save_with_card(saved, folder)
        link = self.path / ".head"
        link.unlink(missing_ok=True)
        link.symlink_to(folder.relative_to(self.path))
        link.replace(self.head)
        for old in earlier[: 1 - KEPT_HEADS]:
            shutil.rmtree(old, ignore_errors=True)
        return folder

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        with atomic_file(self.checkpoint) as pending:
            write_checkpoint({"format_version": FORMAT_VERSION, **state}, pending)

    def load_checkpoint(self) -> dict[str, Any] | None:
        """Returns None if there is no checkpoint, or a damaged one. The published head and the recording replace it."""
        if not self.checkpoint.exists():
            return None
        version = version_if_intact(self.checkpoint)
        if version is None:
            log.print(f"{self.checkpoint} is damaged, so learning goes on from the serving head and the recording.")
            return None
        require(version <= FORMAT_VERSION, f"{self.checkpoint} was written by a later release. Upgrade Headstart.")
        return read_checkpoint(self.checkpoint)
