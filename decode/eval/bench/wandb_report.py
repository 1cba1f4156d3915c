"""A report as a W&B run. W&B never asks for a login: without one it records offline."""

import os
from pathlib import Path
from typing import Any

from decode.eval.bench.tables import Report, rows_of
from spec_common.wandb_run import start_run


def log_report(report: Report, project: str, plot: Path | None) -> None:
    """Call it once the timing is over, since W&B's service takes its share of the cores."""
    import wandb

    config = {key: value for key, value in report.items() if key not in ("plain", "drafters", "peers")}
    with start_run(Path(os.environ.get("WANDB_DIR", "")), project=project, job_type="bench", config=config) as run:
        figures = {row["name"]: _figures(row) for row in rows_of(report)}
        columns = list(figures["plain"])
        table = wandb.Table(["name", *columns], [[name, *map(row.get, columns)] for name, row in figures.items()])
        run.log({f"{name}/{key}": value for name, row in figures.items() for key, value in row.items()})
        run.log({"table": table} | ({"plot": wandb.Image(str(plot))} if plot and plot.suffix == ".png" else {}))


def _figures(row: dict[str, Any]) -> dict[str, float]:
    """Its numbers, with those of each category and stage."""
    flat = row | dict(zip(("speedup_low", "speedup_high"), row["speedup_interval"] or (), strict=False))
    for key in ("speedup_by_category", "acceptance_by_category", "stage_seconds"):
        flat |= {f"{key}/{name}": value for name, value in (row.get(key) or {}).items()}
    return {key: value for key, value in flat.items() if isinstance(value, int | float)}
