"""Keeps one checkpoint, the newest."""

import pickle
from pathlib import Path
from typing import Any

import lightning as L
import torch

from heads.errors import InputError, require
from heads.files import replacing

FORMAT_VERSION = 2


def read_checkpoint(path: Path) -> dict[str, Any] | None:
    """Mapped, so that looking at its notes costs nothing."""
    if not path.exists():
        return None
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = checkpoint["format_version"]
    except (OSError, RuntimeError, KeyError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is damaged. Delete it to train again from the start.") from error
    require(version <= FORMAT_VERSION, f"{path} was written by a later release. Upgrade Headstart.")
    require(version == FORMAT_VERSION, f"{path} is older than the first release. Delete it, and the head beside it.")
    return checkpoint


class Checkpoints(L.Callback):
    """Lightning's own callback writes in the temporary folder and then copies, which a crash can cut short."""

    def __init__(self, path: Path, every_steps: int, data_hash: str) -> None:
        self.path, self.every_steps, self.data_hash = path, every_steps, data_hash
        self.step = 0

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        step = trainer.global_step
        if step > self.step and (step % self.every_steps == 0 or step == trainer.max_steps):
            self.step = step
            with replacing(self.path) as draft:
                trainer.save_checkpoint(draft)

    def on_save_checkpoint(self, trainer: L.Trainer, module: L.LightningModule, checkpoint: dict) -> None:
        finished = trainer.global_step == trainer.max_steps
        checkpoint.update(format_version=FORMAT_VERSION, data_hash=self.data_hash, finished=finished)

    def on_load_checkpoint(self, trainer: L.Trainer, module: L.LightningModule, checkpoint: dict) -> None:
        # Other samples mean another draft vocabulary and another plan of batches.
        require(
            checkpoint["data_hash"] == self.data_hash,
            f"The data has changed since {self.path} was written. Restore it, or delete that file to start again.",
        )
        self.step = checkpoint["global_step"]
