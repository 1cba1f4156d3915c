"""Lets a finished run take more epochs or more rows.

A run's first *round* is the whole run as it was first asked for. Each later round is a warm start from the run's best
head, with a new optimizer and a learning-rate schedule of its own. Its steps continue the run's numbering.
"""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spec_common.console import log
from spec_common.errors import InputError, require
from trainer.checkpoint_file import Checkpoint, read_checkpoint
from trainer.config.data_config import DataConfig
from trainer.config.first_rows import is_hub_name, local_files, log_nothing
from trainer.config.schema import Recipe
from trainer.data.sampler import Step, plan_steps
from trainer.data.shards import Samples
from trainer.run_dir import MAY_BE_RAISED, RunDir

FILES = "files"  # Beside the keys of `MAY_BE_RAISED`, a round's size has the hash of the local data under this one.


class Learnt(NamedTuple):
    """Describes what a run had been trained on when it last finished. Checkpoints store the fields by name."""

    epochs: int
    weights_hash: str  # the target's
    samples_hash: str
    checksums: Tensor | None  # of the samples; None in a checkpoint of the first release


@dataclass(frozen=True)
class Round:
    """Describes the round that a run is in, or is about to begin."""

    size: dict[str, Any]  # how much was asked for
    first_step: int = 0  # how many steps the run had taken when the round began
    earlier: Learnt | None = None  # None in the first round
    is_new: bool = False  # whether it is a later round that has no checkpoint yet
    finished: "Round | None" = None  # for a new round, the one before it, unless that was stopped

    def check_can_train(self, run: RunDir, weights_hash: str) -> None:
        """Refuses a later round that could not be compared with the earlier ones."""
        assert self.earlier
        require(
            weights_hash == self.earlier.weights_hash,
            f"The target has changed since the run in {run.path} finished, so it cannot be extended. "
            "Choose another --output, and name this run's head in train.warm_start.",
        )
        require(
            run.questions.exists(),
            f"{run.questions} is missing, and the run needs its held-out prompts to be extended. "
            "Restore it, or choose another --output and name this run's head in train.warm_start.",
        )

    def given(self, samples: Samples, recipe: Recipe) -> "Round":
        """Returns this round, or the finished one before it if the data turns out to give the same samples."""
        if not (self.finished and self.earlier):
            return self
        if (samples.hash, recipe.train.epochs) != (self.earlier.samples_hash, self.earlier.epochs):
            return self
        log.print("The data gives the same samples as before, so there is nothing more to train on.")
        return self.finished

    def plan(self, samples: Samples, recipe: Recipe) -> list[Step]:
        """Returns the run's steps up to the end of this round. Those of earlier rounds are empty."""
        if self.earlier is None:
            return plan_steps(samples.lengths, samples.labels, recipe.train, recipe.seed)
        passes = self.passes(samples, recipe)
        # The steps are planned over a list in which a sample appears once for each of its passes.
        listed = [index for index, count in enumerate(passes) for _ in range(count)]
        lengths = [samples.lengths[index] for index in listed]
        labels = [samples.labels[index] for index in listed]
        steps = plan_steps(lengths, labels, replace(recipe.train, epochs=1), recipe.seed + self.first_step)
        return [[]] * self.first_step + [[[listed[place] for place in batch] for batch in step] for step in steps]

    def passes(self, samples: Samples, recipe: Recipe) -> list[int]:
        """Returns how often a later round uses each sample: until it has had `train.epochs`, and at least once.

        That one pass keeps the head from forgetting the old samples while it learns the new ones.
        """
        assert self.earlier and recipe.train.epochs
        epochs = recipe.train.epochs
        remaining = max(1, epochs - self.earlier.epochs)
        if samples.hash == self.earlier.samples_hash:
            return [remaining] * len(samples)
        known = set() if self.earlier.checksums is None else set(self.earlier.checksums.tolist())
        return [remaining if checksum in known else epochs for checksum in samples.checksums]

    def stored(self, samples: Samples) -> dict[str, Any]:
        """Returns what a checkpoint keeps of the round."""
        return {
            "size": self.size,
            "first_step": self.first_step,
            "earlier": self.earlier._asdict() if self.earlier else None,
            "checksums": torch.tensor(samples.checksums.tolist(), dtype=torch.int64),
        }


def can_extend(recipe: Recipe, path: Path | None) -> bool:
    """Tells whether the run of this checkpoint may take more epochs or rows, which needs it to have finished once."""
    if path is None or recipe.minutes:
        return False
    checkpoint = read_checkpoint(path)
    return bool(checkpoint["finished"] or checkpoint.get("round", {}).get("earlier"))


def choose_round(recipe: Recipe, run: RunDir, path: Path | None) -> Round:
    """Returns the round of the checkpoint at `path`, or a new one if the recipe or the data's files ask for more."""
    size = {key: _value(recipe, key) for key in MAY_BE_RAISED} | {FILES: _hash_files(recipe.data)}
    if path is None:
        return Round(size)
    checkpoint = read_checkpoint(path)
    stored = checkpoint.get("round") or _round_of_first_release(run, size)
    earlier = Learnt(**stored["earlier"]) if stored["earlier"] else None
    current = Round(size, stored["first_step"], earlier)
    if not _differ(stored["size"], size):
        return current
    if not can_extend(recipe, path):
        if checkpoint["finished"]:
            log.print(
                "The data has changed, but a run that minutes sized cannot be extended. "
                "To train on it, choose another --output, and name this run's head in train.warm_start."
            )
        return current
    if not checkpoint["finished"]:  # A stopped round is given up, though any better head that it saved is kept.
        return Round(size, checkpoint["step"], earlier, is_new=True)
    return Round(size, checkpoint["step"], _learnt(checkpoint, stored), is_new=True, finished=current)


def _round_of_first_release(run: RunDir, size: dict[str, Any]) -> dict[str, Any]:
    """Describes a checkpoint that stores no round. It is not known which files that run read."""
    settings = run.stored_settings()
    stored_size = {key: settings.get(key, size[key]) for key in MAY_BE_RAISED} | {FILES: None}
    return {"size": stored_size, "first_step": 0, "earlier": None, "checksums": None}


def _learnt(checkpoint: Checkpoint, stored: dict[str, Any]) -> Learnt:
    weights_hash, _, samples_hash = checkpoint["data_hash"].rpartition(" ")
    checksums = stored["checksums"]
    # The copy does not depend on the checkpoint's file, which is memory-mapped and will be replaced.
    checksums = None if checksums is None else checksums.clone()
    return Learnt(stored["size"]["train.epochs"], weights_hash, samples_hash, checksums)


def _differ(before: dict[str, Any], after: dict[str, Any]) -> bool:
    files_differ = None not in (before[FILES], after[FILES]) and before[FILES] != after[FILES]
    return files_differ or any(before[key] != after[key] for key in MAY_BE_RAISED)


def _value(recipe: Recipe, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(recipe, section), name)


def _hash_files(data: DataConfig) -> str | None:
    """Returns a hash of the local data's contents, or None if there is none or it cannot be read."""
    digests = []
    try:
        for source in data.sources:
            for path in [] if is_hub_name(source.path) else local_files(source, log_nothing):
                with path.open("rb") as file:
                    digests.append(hashlib.file_digest(file, "sha256").digest())
    except (InputError, OSError):  # A finished run's data may be gone. If it is needed, its reader reports that.
        return None
    return hashlib.sha256(b"".join(digests)).hexdigest() if digests else None
