"""A report as a W&B run. W&B never asks for a login: without one it records offline."""

import netrc
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from decode.bench.tables import Report, rows_of
from decode.console import log
from heads.errors import InputError, first_line


def logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").hosts
    except (OSError, netrc.NetrcParseError):
        return False


def start_run(folder: Path, **options: Any) -> Any:
    import wandb

    mode: Any = os.environ.get("WANDB_MODE") or "online"
    if mode == "online" and not logged_in():
        mode = "offline"
        log.print(f"No W&B login, so the run is recorded offline in {folder / 'wandb'}; `wandb sync` uploads it.")
    # Capturing the console would take the terminal from the progress bars.
    settings = wandb.Settings(silent=True, console="off")
    try:  # W&B's service may have been started in another folder
        run = wandb.init(dir=folder.resolve(), mode=mode, settings=settings, **options)
    except Exception as error:  # its service has errors of its own kinds
        raise InputError(f"W&B did not start: {first_line(error)} Mend that, or set WANDB_MODE=offline.") from error
    if mode == "online":
        log.print(f"W&B: {run.url}")
    return run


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
