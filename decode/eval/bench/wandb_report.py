"""Logs a benchmark's report as a W&B run. It never asks for a login: without one, the run is recorded offline."""

import os
from pathlib import Path
from typing import Any

from decode.eval.bench.tables import Report, rows_of
from spec_common.wandb_run import start_run


def log_report(report: Report, project: str, plot: Path | None) -> None:
    """Logs the report. Call it only after all timing, because W&B's background service uses the CPU."""
    import wandb

    config = {key: value for key, value in report.items() if key not in ("plain", "drafters", "peers")}
    with start_run(Path(os.environ.get("WANDB_DIR", "")), project=project, job_type="bench", config=config) as run:
        metrics = {row["name"]: _metrics(row) for row in rows_of(report)}
        columns = list(metrics["plain"])
        table = wandb.Table(["name", *columns], [[name, *map(row.get, columns)] for name, row in metrics.items()])
        run.log({f"{name}/{key}": value for name, row in metrics.items() for key, value in row.items()})
        media: dict[str, Any] = {"table": table}
        if plot and plot.suffix == ".png":
            media["plot"] = wandb.Image(str(plot))
        run.log(media)


def _metrics(row: dict[str, Any]) -> dict[str, float]:
    """Returns a row's numbers as a flat dict, with those of each category and stage."""
    flat = dict(row)
    if row["speedup_interval"]:
        flat["speedup_low"], flat["speedup_high"] = row["speedup_interval"]
    for key in ("speedup_by_category", "acceptance_by_category", "stage_seconds"):
        flat |= {f"{key}/{name}": value for name, value in (row.get(key) or {}).items()}
    return {key: value for key, value in flat.items() if isinstance(value, int | float)}
