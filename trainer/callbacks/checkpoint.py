"""Saves a run's checkpoints, of which the newest two are kept, and restores training from one."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import torch

from spec_common.atomic_io import atomic_file
from spec_common.console import log
from spec_common.errors import InputError, require
from trainer.callbacks.baseline import Baseline
from trainer.callbacks.validation import Validation
from trainer.checkpoint_file import FORMAT_VERSION, Checkpoint, read_checkpoint, write_checkpoint
from trainer.distributed.signals import StopRequest
from trainer.run_dir import RunDir
from trainer.training.module import EveryStep, HeadModule
from trainer.training.optimizer import Moments


class TrainingState(NamedTuple):
    """Holds what a resumed run needs besides the weights.

    Our checkpoints store the fields by name, and those of a user's own Trainer store them as a list. So neither their
    names nor their order may change.
    """

    step: int
    moments: dict[str, Moments]
    curves: dict[str, list[tuple[float, float]]]
    baselines: dict[str, dict[str, Any]] | None = None  # The first release stored none.

    @classmethod
    def capture(cls, module: HeadModule, validation: Validation) -> "TrainingState":
        """Gathers the state. All ranks must call it."""
        baselines = {name: asdict(baseline) for name, baseline in validation.baselines.items()}
        return cls(module.step, module.optimizer.full_moments(), validation.curves, baselines)

    def restore(self, module: HeadModule, validation: Validation) -> None:
        module.step = self.step
        module.optimizer.restored = self.moments
        validation.curves = self.curves
        validation.baselines = {name: Baseline(**fields) for name, fields in (self.baselines or {}).items()}


class Checkpoints(EveryStep):
    """Saves a checkpoint every `every_steps` steps, at the last step, and when a signal stops the run.

    List it last, so that a checkpoint includes what the other callbacks did in its step.
    """

    def __init__(self, run: RunDir, every_steps: int, data_hash: str, validation: Validation) -> None:
        self.run = run
        self.every_steps = every_steps
        self.data_hash = data_hash
        self.validation = validation
        self.stop = StopRequest()
        self.last_is_intact = False
        self.random_state: dict[str, Any] | None = None
        self.round: dict[str, Any] = {}  # what `Round.stored` gives
        self.after_round_begins: Callable[[], None] | None = None

    def restore(self, module: HeadModule, path: Path) -> None:
        """Loads a checkpoint into the module. Call it before ZeRO shards the heads."""
        checkpoint = read_checkpoint(path)
        # Different samples would give a different draft vocabulary and different batches.
        require(
            checkpoint["data_hash"] == self.data_hash,
            f"The target or the data has changed since {path} was written. Restore it, or choose another --output.",
        )
        for name, head in module.heads.items():
            head.load_state_dict(checkpoint["heads"][name])
        state = TrainingState(**{key: checkpoint[key] for key in TrainingState._fields if key in checkpoint})
        state.restore(module, self.validation)
        module.bad_streaks = Counter(checkpoint["bad_streaks"])
        self._restore_history(module, checkpoint, path)
        log.print(f"Resuming after step {module.step} of {module.steps}, from {path}")

    def begin_round(self, module: HeadModule, path: Path, then: Callable[[], None]) -> None:
        """Continues a checkpoint's step count and charts, with the module's own weights and a new optimizer.

        The round gets a checkpoint before its first step. Rank 0 calls `then` once that is written.
        """
        module.step = module.first_step
        self._restore_history(module, read_checkpoint(path), path)
        self.after_round_begins = then
        log.print(
            f"Extending the run from its best head, by {module.steps - module.step} steps after step {module.step}"
        )

    def _restore_history(self, module: HeadModule, checkpoint: Checkpoint, path: Path) -> None:
        module.skipped_steps = Counter(checkpoint["skipped"])
        module.stopwatch.seconds.update(checkpoint["seconds"])
        self.last_is_intact = path == self.run.checkpoint
        self.random_state = checkpoint["random"][module.ranks.rank % len(checkpoint["random"])]
        if module.ranks.leads:
            self.run.restore_metrics(checkpoint.get("metrics"))

    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        self.stop.listen()
        if self.random_state:
            _set_random_state(self.random_state, module.device)
        if self.after_round_begins:
            self.save(module)
            if module.ranks.leads:
                self.after_round_begins()

    def teardown(self, *_: Any, **__: Any) -> None:
        self.stop.stop_listening()

    def on_exception(self, *_: Any) -> None:
        self.stop.stop_listening()

    def after_step(self, module: HeadModule) -> None:
        if self.stop.on_any_rank(module.ranks):
            module.trainer.should_stop = True
        if module.trainer.should_stop or module.step % self.every_steps == 0 or module.step == module.steps:
            self.save(module)

    def save(self, module: HeadModule) -> None:
        """Gathers a checkpoint, which rank 0 writes. All ranks must call it."""
        checkpoint = {
            "format_version": FORMAT_VERSION,
            "data_hash": self.data_hash,
            **TrainingState.capture(module, self.validation)._asdict(),
            "finished": module.step == module.steps,
            "round": self.round,
            "heads": {name: module.full_weights(name) for name in module.heads},
            "skipped": dict(module.skipped_steps),
            "bad_streaks": dict(module.bad_streaks),
            "seconds": dict(module.stopwatch.seconds),
            "random": module.ranks.gather(_random_state(module.device)),
        }
        if not module.ranks.leads:
            return
        checkpoint["metrics"] = self.run.read_metrics()
        try:
            # A damaged last.ckpt must not replace the intact previous.ckpt.
            keep_as = self.run.previous_checkpoint if self.last_is_intact else None
            with atomic_file(self.run.checkpoint, keep_as) as pending:
                write_checkpoint(checkpoint, pending)
        except InputError as error:
            raise InputError(f"{error} Then add --resume to continue from the last checkpoint.") from error
        self.last_is_intact = True


def _random_state(device: torch.device) -> dict[str, Any]:
    cuda = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    return {"python": random.getstate(), "cpu": torch.get_rng_state().tolist(), "cuda": cuda}


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, internal_state, gauss = state["python"]
    random.setstate((version, tuple(internal_state), gauss))
    torch.set_rng_state(torch.tensor(state["cpu"], dtype=torch.uint8))
    if state["cuda"] and device.type == "cuda":
        torch.cuda.set_rng_state(torch.tensor(state["cuda"], dtype=torch.uint8), device)
