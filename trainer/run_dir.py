"""Names the files that a run keeps on disk, and checks that a run may start or resume there."""

import errno
import fcntl
import json
import re
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from spec_common.atomic_io import check_writable, discard_pending, write_json, write_text
from spec_common.checksums import json_checksum, verify_json, with_checksum
from spec_common.console import log
from spec_common.errors import InputError, require
from spec_common.recording import FOLDER_MODE
from spec_common.typed_config import flatten
from trainer.config.loader import load_multi_head_config, load_newest_that_fits
from trainer.config.multi_head import SINGLE_HEAD, MultiHeadConfig
from trainer.config.recipe_layers import EARLIER_RELEASES
from trainer.distributed.collectives import Ranks

# These keys say where and how fast a run goes, and not what it learns. The checksum of a stored recipe covers all the
# other keys, so adding a stored key to this list needs a new kind of checksum line.
FREE_TO_CHANGE = (
    "wandb.",
    "parallel.",
    "target.gpus",
    "target.tensor_parallel",
    "data.batch_size",
    "data.server",
    "train.checkpoint_",
    "train.compile",
    "train.feature_cache_gib",
    "validation.timed_prompts",
)
# A finished run is extended by raising these keys.
MAY_BE_RAISED = ("train.epochs", "data.chats", "data.rows")
# NFS remembers for up to a minute that a file was not there.
SHARED_DISK_TIMEOUT_SECONDS = 90
RECIPE_CHECKSUM = re.compile(rb"# checksum: ([0-9a-f]{8})")
RESULT_FIGURES = ("training_minutes", "acceptance_length", "tokens_per_second", "speedup")
Curves = dict[str, dict[int, float]]  # by chart, and then by step


class RunDir:
    """Represents a run's output folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.started = path / "started.txt"
        self.plan = path / "plan.json"
        self.data = path / "data"
        self.features = path / "features"
        self.questions = path / "validation.jsonl"
        self.checkpoint = path / "last.ckpt"
        self.previous_checkpoint = path / "previous.ckpt"
        self.results = path / "results.json"
        self.metrics = path / "metrics.jsonl"
        self.report = path / "report.html"
        self.plot = path / "comparison.png"
        self.lock = path / ".lock"

    def head(self, name: str) -> Path:
        return self.path / "head" if name == SINGLE_HEAD else self.path / "heads" / name

    def export(self, name: str, format_name: str) -> Path:
        return self.path / "export" / name / format_name

    def checkpoints(self) -> list[Path]:
        """Returns the checkpoint files that exist, newest first."""
        return [path for path in (self.checkpoint, self.previous_checkpoint) if path.exists()]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder against other runs. Only rank 0 calls it. The lock is freed however the process ends."""
        check_writable(self.lock)
        with self.lock.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # some network file systems have no locks at all
                require(
                    error.errno not in (errno.EAGAIN, errno.EACCES),
                    f"Another run is using {self.path}. Wait for it, or choose another --output.",
                )
            self._discard_partial_files()
            yield

    def _discard_partial_files(self) -> None:
        """Removes the half-written files that a killed run left, and puts back a head that it was replacing."""
        discard_pending(self.path)
        for name in ("data", "head", "heads", "export", "wandb"):
            discard_pending(self.path / name)
        for parent in (self.features, self.path / "heads", self.path / "export"):
            for folder in parent.glob("*/"):
                discard_pending(folder)

    def make_private(self) -> None:
        """Lets only the owner into the folder, as befits one that holds the text of a recording."""
        self.path.chmod(FOLDER_MODE)

    def check_shared(self, ranks: Ranks) -> None:
        """Checks that all ranks see the same folder, since they read each other's data and rank 0's checkpoint."""
        marker = secrets.token_hex(8)
        if ranks.leads:
            self.lock.write_text(marker)
        marker = ranks.gather(marker)[0]
        for _ in range(SHARED_DISK_TIMEOUT_SECONDS):
            with suppress(OSError):
                if self.lock.read_bytes() == marker.encode():
                    return
            time.sleep(1)
        raise InputError(
            f"{self.path} is not the same folder as on rank 0. Choose an --output on a disk that all nodes share."
        )

    def start_time(self, ranks: Ranks, resume: bool) -> datetime:
        """Returns when the run was first started, by rank 0's clock."""
        started = datetime.now().replace(microsecond=0)
        if ranks.leads:
            stored = self._stored_start_time() if resume else None
            started = stored or started
            # A damaged time stays for the user to fix, because the checkpoints' data may depend on it.
            if stored or not (self.started.exists() and self.checkpoints()):
                write_text(self.started, f"{started.isoformat()}\n{json_checksum(started.isoformat())}\n")
        return datetime.fromisoformat(ranks.gather(started.isoformat())[0])

    def _stored_start_time(self) -> datetime | None:
        if not self.started.exists():
            return None
        with suppress(OSError, ValueError):
            text, *checksums = self.started.read_text(encoding="ascii").split()
            if checksums in ([], [json_checksum(text)]):
                return datetime.fromisoformat(text)
        log.print(
            f"{self.started} is damaged, so a chat template that includes the date gets today's. If yours does, "
            "replace the file's contents with the time of the first start, as in 2025-03-24T09:30:00."
        )
        return None

    def load_recipe(self, name: str, overrides: Sequence[str] | Mapping[str, Any], resume: bool) -> MultiHeadConfig:
        """Loads a recipe, with an earlier release's shipped files if the stored run or the overrides need those."""
        stored, _ = self._read_recipe() if resume else (None, None)
        if stored is not None:
            # The same recipe is preferred to one that would extend the run.
            for can_extend, release in product((False, True), (None, *EARLIER_RELEASES)):
                with suppress(InputError):  # The overrides may suit only one release's recipe.
                    multi_head = load_multi_head_config(name, overrides, release)
                    if not _refused(stored, _settings(multi_head.as_dict()), can_extend):
                        return multi_head
        return load_newest_that_fits(name, overrides)

    def check_and_repair(self, multi_head: MultiHeadConfig, resume: bool, can_extend: bool = False) -> None:
        """Does what `check` does, and also deletes damaged results and rewrites a damaged recipe."""
        if resume and self.results.exists() and not self._has_intact_results():
            log.print(f"{self.results} is damaged, so the heads will be measured again.")
            self.results.unlink(missing_ok=True)
        recipe_needs_rewriting = self.check(multi_head, resume, can_extend)
        if recipe_needs_rewriting:
            self.save_recipe(multi_head)

    def check(self, multi_head: MultiHeadConfig, resume: bool, can_extend: bool = False) -> bool:
        """Refuses to overwrite a run without `resume`, or to resume one with another recipe. It writes nothing.

        With `can_extend`, the keys of `MAY_BE_RAISED` may be higher than they were.
        Returns True if the stored recipe is damaged, and its checksum shows that `multi_head` can replace it.
        """
        head_folders = [path for path in (self.path / "head", self.path / "heads") if path.exists()]
        trained = self.checkpoints() + head_folders
        require(
            resume or not (trained or any(self.data.glob("*"))),
            f"{self.path} holds an earlier run. Add --resume to continue it, or choose another --output.",
        )
        if not (resume and self.recipe.exists()):
            require(
                not trained, f"{self.path} has no {self.recipe.name}, so it cannot be resumed. Choose another --output."
            )
            return False
        stored, checksum = self._read_recipe()
        if stored is not None:
            self._check_changes(stored, _settings(multi_head.as_dict()), trained, can_extend)
            return False
        if checksum == recipe_checksum(multi_head.as_dict()):
            log.print(f"{self.recipe} is damaged, and will be written again.")
            return True
        require(
            not trained,
            f"{self.recipe} is damaged or was edited, and the recipe given is not known to be the one that trained "
            "the run. Resume with the recipe and flags that started it, restore the file, or choose another "
            "--output. If you know that the file is right, remove its checksum line.",
        )
        return False

    def _check_changes(
        self, before: Mapping[str, Any], after: Mapping[str, Any], trained: Sequence[Path], can_extend: bool
    ) -> None:
        """Reports changed settings. It refuses those that affect learning if `trained` lists any saved weights."""
        changes = _changes(before, after)
        refused = _refused(before, after, can_extend)
        hint = ""
        if refused.keys() & {*MAY_BE_RAISED, "minutes"}:
            hint = (
                f" To extend a run, let it finish, and then raise {' or '.join(MAY_BE_RAISED)}. "
                "If minutes sized it, name its head in the train.warm_start of a new run instead."
            )
        require(
            not (trained and refused),
            f"The run in {self.path} used a different recipe: {'; '.join(refused.values())}. "
            f"Resume with --recipe {self.recipe} --output {self.path}, or choose another --output. To retrain "
            f"there, keeping the data that still fits the recipe, first delete {' and '.join(map(str, trained))}."
            f"{hint}",
        )
        if changes:
            log.print(f"Resuming with changes: {'; '.join(changes.values())}.")

    def stored_settings(self) -> dict[str, Any]:
        """Returns the value of each key in the stored recipe, or nothing if that is damaged."""
        stored, _ = self._read_recipe()
        return stored or {}

    def _read_recipe(self) -> tuple[dict[str, Any] | None, str | None]:
        """Returns the stored settings, or None if they are damaged, and the stored checksum if there is one."""
        checksum = None
        with suppress(OSError, ValueError, TypeError, AttributeError, RecursionError, yaml.YAMLError):
            data = self.recipe.read_bytes()
            match = RECIPE_CHECKSUM.match(data)
            if match:
                checksum = match[1].decode()
            keys = yaml.safe_load(data)
            if keys and checksum in (None, recipe_checksum(keys)):
                return self._defaults() | _settings(keys), checksum
        return None, checksum

    def _defaults(self) -> dict[str, Any]:
        """Returns the stored settings with a default for each newer key, which describes what that run did."""
        with suppress(InputError):
            return _settings(load_multi_head_config(str(self.recipe)).as_dict())
        return {}

    def save_recipe(self, multi_head: MultiHeadConfig) -> None:
        keys = multi_head.as_dict()
        write_text(self.recipe, f"# checksum: {recipe_checksum(keys)}\n{yaml.safe_dump(keys, sort_keys=False)}")

    def save_results(self, rows: Sequence[Mapping[str, Any]], mtp_rows: Sequence[Mapping[str, Any]]) -> None:
        write_json(self.results, with_checksum({"heads": rows, "mtp": mtp_rows}))

    def _has_intact_results(self) -> bool:
        try:
            content = json.loads(self.results.read_bytes())
            verify_json(content)
            rows = content["heads"]
            has_heads = bool(rows) and all(self.head(row["name"]).is_dir() for row in rows)
            return has_heads and all(_is_number(row[key]) for row in rows for key in RESULT_FIGURES)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return False

    def read_metrics(self) -> str:
        """Returns the metrics so far, for a checkpoint to keep."""
        try:
            return self.metrics.read_text(encoding="ascii", errors="replace")
        except FileNotFoundError:
            return ""

    def read_curves(self) -> Curves:
        """Reads the undamaged lines of the metrics. Where a resumed run repeated a step, the last value is kept."""
        curves: Curves = {}
        for line in filter(_is_metrics_line, self.read_metrics().splitlines()):
            step, values = json.loads(line)
            for key, value in values.items():
                curves.setdefault(key, {})[step] = value
        return curves

    def restore_metrics(self, saved: str | None) -> None:
        """Puts back a checkpoint's metrics. A checkpoint of the first release has none, so the file's own are kept."""
        text = self.read_metrics() if saved is None else saved
        write_text(self.metrics, "".join(f"{line}\n" for line in text.splitlines() if _is_metrics_line(line)))


def _settings(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens a recipe. The order of the heads is a setting too, since it is the order of the run's tables."""
    return dict(flatten(keys), heads=list(keys.get("heads", ())))


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    """Describes each setting that has changed, by its key."""
    return {
        key: f"{key} was {before[key]} and is now {value}"
        for key, value in after.items()
        if before.get(key, value) != value
    }


def _refused(before: Mapping[str, Any], after: Mapping[str, Any], can_extend: bool) -> dict[str, str]:
    """Describes the changes with which a run that has trained cannot go on."""

    def is_raised(key: str) -> bool:
        if key not in MAY_BE_RAISED or not isinstance(before[key], int):
            return False
        return after[key] is None or after[key] > before[key]  # null is all

    changes = _changes(before, after).items()
    return {key: text for key, text in changes if not (_is_free_to_change(key) or (can_extend and is_raised(key)))}


def _is_free_to_change(key: str) -> bool:
    return key.startswith(FREE_TO_CHANGE) or key.endswith("export")


def recipe_checksum(keys: Mapping[str, Any]) -> str:
    """Covers only the keys that decide what is learnt, so that the user may edit the others."""
    return json_checksum({key: value for key, value in _settings(keys).items() if not _is_free_to_change(key)})


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _is_metrics_line(line: str) -> bool:
    try:
        step, values = json.loads(line)
        return isinstance(step, int) and all(map(_is_number, values.values()))
    except (ValueError, TypeError, AttributeError):
        return False
