"""A run's two newest checkpoints. Each is one file of whole tensors, so any number of ranks can resume from it."""

import random
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import lightning as L
import torch

from spec_common.atomic_io import atomic_file
from spec_common.console import log
from spec_common.errors import InputError, require
from trainer.callbacks.validation import Validation
from trainer.distributed.signals import StopRequest
from trainer.run_dir import RunDir
from trainer.training.module import EveryStep, HeadModule

FORMAT_VERSION = 3
DIRECTORY_ATTRIBUTE = 0x10  # This bit marks an entry of a zip file as a directory.
Checkpoint = dict[str, Any]


def newest_checkpoint(run: RunDir) -> Path | None:
    """Returns the newest checkpoint that is whole."""
    found = run.checkpoints()
    for path in found:
        version = _version_if_whole(path)
        if version is not None:
            require(version <= FORMAT_VERSION, f"{path} was written by a later release. Upgrade Headstart.")
            require(version == FORMAT_VERSION, f"{path} is older than the first release. Delete it, and its head.")
            return path
        log.print(f"{path} is damaged.")
    require(not found, f"No checkpoint is whole. Delete {' and '.join(map(str, found))} to train from the start.")
    return None


def _version_if_whole(path: Path) -> int | None:
    """Verifies the checksums of the zip file, which torch ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            # For an entry that is marked as a directory, torch returns uninitialised memory.
            has_directory = any(entry.external_attr & DIRECTORY_ATTRIBUTE for entry in archive.infolist())
            if has_directory or archive.testzip() is not None:
                return None
        return int(read_checkpoint(path)["format_version"])
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Make it readable, then run this again.") from error
    except MemoryError:
        raise
    except Exception:  # Damage makes zipfile, its decompressors and the unpickler raise errors of almost any type.
        return None


def read_checkpoint(path: Path) -> Checkpoint:
    """Mapped, so that a rank reads only its pieces."""
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


class Checkpoints(EveryStep):
    """List it last, so that a checkpoint holds what the other callbacks did in its step."""

    def __init__(self, run: RunDir, every_steps: int, data_hash: str, validation: Validation) -> None:
        self.run, self.every_steps, self.data_hash, self.validation = run, every_steps, data_hash, validation
        self.stop = StopRequest()
        self.last_is_whole = False
        self.random_state: dict[str, Any] | None = None

    def restore(self, module: HeadModule, path: Path) -> None:
        """Call it before the heads are sharded."""
        checkpoint = read_checkpoint(path)
        # Other samples mean another draft vocabulary and another plan of steps.
        require(
            checkpoint["data_hash"] == self.data_hash,
            f"The target or the data has changed since {path} was written. Restore it, or choose another --output.",
        )
        for name, head in module.heads.items():
            head.load_state_dict(checkpoint["heads"][name])
        module.step, module.optimizer.restored = checkpoint["step"], checkpoint["moments"]
        module.skipped_steps, module.bad_streaks = Counter(checkpoint["skipped"]), Counter(checkpoint["bad_streaks"])
        module.stopwatch.seconds.update(checkpoint["seconds"])
        self.validation.curves, self.last_is_whole = checkpoint["curves"], path == self.run.checkpoint
        self.random_state = checkpoint["random"][module.ranks.rank % len(checkpoint["random"])]
        if module.ranks.leads:
            self.run.restore_metrics(checkpoint.get("metrics"))
        log.print(f"Resuming after step {module.step} of {module.steps}, from {path}")

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.stop.listen()
        if self.random_state:
            _set_random_state(self.random_state, module.device)

    def teardown(self, *_: Any, **__: Any) -> None:
        self.stop.stop_listening()

    def on_exception(self, *_: Any) -> None:
        self.stop.stop_listening()

    def after_step(self, module: HeadModule) -> None:
        if self.stop.agreed(module.ranks):
            module.trainer.should_stop = True
        if module.trainer.should_stop or module.step % self.every_steps == 0 or module.step == module.steps:
            self.save(module)

    def save(self, module: HeadModule) -> None:
        checkpoint = {
            "format_version": FORMAT_VERSION,
            "data_hash": self.data_hash,
            "step": module.step,
            "finished": module.step == module.steps,
            "heads": {name: module.whole_weights(name) for name in module.heads},
            "moments": module.optimizer.whole_moments(),
            "skipped": dict(module.skipped_steps),
            "bad_streaks": dict(module.bad_streaks),
            "seconds": dict(module.stopwatch.seconds),
            "curves": self.validation.curves,
            "random": module.ranks.gather(_random_state(module.device)),
        }
        if not module.ranks.leads:
            return
        checkpoint["metrics"] = self.run.read_metrics()
        try:
            # A damaged last one must not push out the whole one before it.
            keep_as = self.run.previous_checkpoint if self.last_is_whole else None
            with atomic_file(self.run.checkpoint, keep_as) as pending:
                _write(checkpoint, pending)
        except InputError as error:
            raise InputError(f"{error} With --resume it goes on from the last checkpoint.") from error
        self.last_is_whole = True


def _write(checkpoint: Checkpoint, path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # on a full disk, torch's own clean-up fails too and hides the cause
            raise error.__context__ or error from None


def _random_state(device: torch.device) -> dict[str, Any]:
    cuda = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    return {"python": random.getstate(), "cpu": torch.get_rng_state().tolist(), "cuda": cuda}


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    torch.set_rng_state(torch.tensor(state["cpu"], dtype=torch.uint8))
    if state["cuda"] and device.type == "cuda":
        torch.cuda.set_rng_state(torch.tensor(state["cuda"], dtype=torch.uint8), device)
