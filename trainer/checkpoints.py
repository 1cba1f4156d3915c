"""Keeps one checkpoint, the newest."""

from pathlib import Path
from typing import Any

import lightning as L

from heads.errors import require
from heads.files import replacing

FORMAT_VERSION = 1


class Checkpoints(L.Callback):
    """Lightning's own writes in the system's temporary folder and then copies, which a crash can cut short."""

    def __init__(self, path: Path, every_steps: int) -> None:
        self.path, self.every_steps = path, every_steps
        self.step = 0

    def on_train_start(self, trainer: L.Trainer, *_: Any) -> None:
        self.step = trainer.global_step
        if not self.path.exists():  # so that a folder with a head always has a checkpoint
            self._save(trainer)

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        step = trainer.global_step
        if step > self.step and (step % self.every_steps == 0 or step == trainer.max_steps):
            self._save(trainer)

    def on_save_checkpoint(self, trainer: L.Trainer, module: L.LightningModule, checkpoint: dict) -> None:
        checkpoint["format_version"] = FORMAT_VERSION

    def on_load_checkpoint(self, trainer: L.Trainer, module: L.LightningModule, checkpoint: dict) -> None:
        require(
            checkpoint["format_version"] <= FORMAT_VERSION,
            f"{self.path} was written by a later release. Upgrade Headstart.",
        )

    def _save(self, trainer: L.Trainer) -> None:
        self.step = trainer.global_step
        with replacing(self.path) as draft:
            trainer.save_checkpoint(draft)
