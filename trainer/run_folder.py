"""What a run keeps on disk."""

import errno
import fcntl
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import yaml

from decode.console import log
from heads.errors import InputError, require
from heads.files import check_writable, discard_pending, write_text
from heads.values import flatten
from trainer.lineup import SOLE_HEAD, Lineup
from trainer.ranks import Ranks

# Keys that say where and how fast a run goes, and not what it learns.
FREE_TO_CHANGE = (
    *("wandb.", "parallel.", "target.gpus", "data.batch_size", "data.server"),
    *("train.checkpoint_", "train.compile", "train.feature_cache_gib", "validation.timed_prompts"),
)
# NFS remembers for up to a minute that a file was not there.
SHARING_SECONDS = 90


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.started = path / "started.txt"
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
        return self.path / "head" if name == SOLE_HEAD else self.path / "heads" / name

    def export(self, name: str, format_name: str) -> Path:
        return self.path / "export" / name / format_name

    def checkpoints(self) -> list[Path]:
        """Those that exist, the newest first."""
        return [path for path in (self.checkpoint, self.previous_checkpoint) if path.exists()]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """For the leader. The system frees the lock however the process ends."""
        check_writable(self.lock)
        with self.lock.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # some network file systems have no locks at all
                require(
                    error.errno not in (errno.EAGAIN, errno.EACCES),
                    f"Another fit is running in {self.path}. Wait for it, or choose another --output.",
                )
            heads = [self.head(SOLE_HEAD), *self.path.glob("heads/*")]
            for folder in (self.path, self.data, *self.features.glob("*"), *heads):
                discard_pending(folder)
            yield

    def check_shared(self, ranks: Ranks) -> None:
        """Ranks read each other's data and the leader's checkpoint."""
        mark = secrets.token_hex(8)
        if ranks.leads:
            self.lock.write_text(mark)
        mark = ranks.gather(mark)[0]
        for _ in range(SHARING_SECONDS):
            with suppress(OSError):
                if self.lock.read_text() == mark:
                    return
            time.sleep(1)
        raise InputError(
            f"{self.path} is not the folder that rank 0 has. Choose an --output on a disk that all nodes share."
        )

    def start_time(self, ranks: Ranks, resume: bool) -> datetime:
        """When the run was first started, by the leader's clock."""
        started = datetime.now().replace(microsecond=0)
        if ranks.leads:
            if resume:
                with suppress(FileNotFoundError, ValueError):
                    started = datetime.fromisoformat(self.started.read_text().strip())
            write_text(self.started, f"{started.isoformat()}\n")
        return datetime.fromisoformat(ranks.gather(started.isoformat())[0])

    def check(self, lineup: Lineup, resume: bool) -> None:
        """Nothing is overwritten without `resume`, and weights only by the recipe that trained them."""
        trained = self.checkpoints() + [path for path in (self.path / "head", self.path / "heads") if path.exists()]
        require(
            resume or not (trained or any(self.data.glob("*"))),
            f"{self.path} holds an earlier run. Add --resume to go on with it, or choose another --output.",
        )
        earlier = self._earlier_recipe() if resume else None
        require(earlier or not trained, f"{self.path} has lost its {self.recipe.name}. Choose another --output.")
        if not earlier:
            return
        # The heads' order too, since it is that of the run's tables.
        before, after = (dict(flatten(keys), heads=list(keys.get("heads", ()))) for keys in (earlier, lineup.as_dict()))
        changes = {
            key: f"{key} was {before[key]} and is now {value}"
            for key, value in after.items()
            if before.get(key, value) != value
        }
        refused = [
            text for key, text in changes.items() if not (key.startswith(FREE_TO_CHANGE) or key.endswith("export"))
        ]
        require(
            not (trained and refused),
            f"The run in {self.path} had another recipe: {'; '.join(refused)}. "
            f"Resume with --recipe {self.recipe} --output {self.path}, or choose another --output. To train anew "
            f"there, keeping the data that still fits the recipe, first delete {' and '.join(map(str, trained))}.",
        )
        if changes:
            log.print(f"Resuming with changes: {'; '.join(changes.values())}.")

    def _earlier_recipe(self) -> dict | None:
        try:
            keys = yaml.safe_load(self.recipe.read_bytes())
        except (FileNotFoundError, yaml.YAMLError):
            return None
        return keys if isinstance(keys, dict) else None

    def save_recipe(self, lineup: Lineup) -> None:
        write_text(self.recipe, yaml.safe_dump(lineup.as_dict(), sort_keys=False))
