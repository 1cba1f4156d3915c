"""Logs metrics to W&B, and to the file from which the report is made."""

import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from spec_common.atomic_io import write_text
from spec_common.console import log
from spec_common.errors import is_installed, require
from spec_common.wandb_run import start_run
from trainer.config.multi_head import MultiHeadConfig, chart
from trainer.reporting import results
from trainer.reporting.gain import gain_of

STEP = "trainer/global_step"
RUN_ID = re.compile(r"[^:;,#?/\\']{1,128}")  # W&B reserves these characters


class MetricsLogger:
    """Writes metrics to a file and a W&B run. With neither, as on every rank but 0, it discards them."""

    def __init__(self, file: Path | None = None, run: Any = None) -> None:
        self.file = file
        self.run = run

    def log(self, values: Mapping[str, float], step: int) -> None:
        if self.file:
            with self.file.open("a", encoding="utf-8") as lines:
                lines.write(json.dumps([step, values]) + "\n")
        # The step is logged as a value, because W&B's own step refuses those that a resumed run repeats.
        if self.run:
            self.run.log({**values, STEP: step})

    def log_results(self, rows: Sequence[results.Row], plot: Path | None, mtp_rows: Sequence[results.Row] = ()) -> None:
        if not self.run:
            return
        import wandb

        for row in rows:
            self.run.log({chart(row["name"], f"val/{key}"): row[key] for key in ("tokens_per_second", "speedup")})
            self.run.summary[chart(row["name"], "best_acceptance_length")] = row["acceptance_length"]
            self._log_gain(row)
        for row in mtp_rows:
            for key in ("acceptance_length", "speedup"):
                self.run.summary[f"{row['name']}/{key}"] = row[key]
        if plot:
            columns: list[Any] = ["name", *results.COLUMNS]
            table = wandb.Table(columns, [[row[key] for key in columns] for row in rows])
            self.run.log({"comparison/table": table, "comparison/plot": wandb.Image(str(plot))})

    def _log_gain(self, row: results.Row) -> None:
        gain = gain_of(row)
        if gain is None:
            return
        values = {"before": gain.before, "after": gain.after, "is_clear": gain.is_clear}
        if gain.interval:
            values |= {"interval_low": gain.interval[0], "interval_high": gain.interval[1]}
        for key, value in values.items():
            self.run.summary[chart(row["name"], f"gain/{key}")] = value

    def log_heads(self, folders: Mapping[str, Path]) -> None:
        for name, folder in folders.items():
            self.run.log_artifact(str(folder), f"{name or 'head'}-{self.run.id}", type="model", aliases=["best"])


def run_id(folder: Path, resume: bool) -> str:
    """Returns the id of the W&B run, and keeps it in a file, since a run may die before it has a checkpoint."""
    id_file = folder / "wandb" / "id"
    chosen = _earlier_id(id_file) if resume else None
    chosen = chosen or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
    write_text(id_file, chosen)
    return chosen


def _earlier_id(id_file: Path) -> str | None:
    """Reads the saved id. If that is damaged, the name of the run that W&B recorded last still has it."""
    with suppress(OSError, UnicodeError):
        saved = id_file.read_text(encoding="utf-8").strip()
        if saved.isprintable() and RUN_ID.fullmatch(saved):
            return saved
    if not id_file.exists():
        return None
    records = list(id_file.parent.glob("*run-*/run-*.wandb"))
    if not records:
        log.print(f"{id_file} is damaged, so the charts continue in a new W&B run.")
        return None
    newest = max(records, key=lambda record: record.stat().st_mtime)
    return newest.stem.removeprefix("run-")


@contextmanager
def open_logger(multi_head: MultiHeadConfig, folder: Path, file: Path, resume: bool) -> Iterator[MetricsLogger]:
    """Yields a logger that writes to `file`, and also to W&B if that is installed."""
    if not is_installed("wandb"):
        require(not multi_head.shared.wandb.log_head, "wandb.log_head needs W&B. Run `pip install wandb`.")
        log.print("W&B is not installed, so the curves go only into the run's report.")
        yield MetricsLogger(file)
        return
    run = start_run(
        folder,
        id=run_id(folder, resume),
        resume="allow",  # offline too, where `wandb sync` reads it from the record
        allow_val_change=True,
        project=multi_head.shared.wandb.project,
        name=multi_head.shared.wandb.name or folder.resolve().name,
        config=multi_head.as_dict(),
    )
    run.define_metric("*", step_metric=STEP, step_sync=True)
    status = 1
    try:  # not `with run`, which prints a traceback for any error
        yield MetricsLogger(file, run)
        status = 0
    finally:
        run.finish(status)
