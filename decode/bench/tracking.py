"""A report as a W&B run. W&B never asks for a login: without one it records offline."""

import os
from pathlib import Path
from typing import Any

from decode.bench.tables import Report, rows_of
from spec_common.console import log
from spec_common.errors import InputError, first_line

LOCAL_MODES = ("offline", "dryrun", "disabled")  # in these, wandb uploads nothing and needs no login
# wandb would otherwise wait without end for a server that has gone. `wandb sync` uploads what is left.
FINISH_SECONDS = 1800


def logged_in() -> bool:
    """Asks wandb whether it has credentials for the server in its settings. Nobody is prompted, and nothing is sent."""
    import wandb

    if wandb.run is not None:  # the caller's own run is open, and wandb.login would only warn
        return not wandb.run.offline
    settings = wandb.setup().settings
    was_silent = settings.silent
    settings.silent = True  # otherwise wandb asks the server for the user's name, to print it
    try:
        return wandb.login(prompt=False, verify=False)
    finally:
        settings.silent = was_silent


def start_run(folder: Path, **options: Any) -> Any:
    """Starts a run with the server, mode and credentials of wandb's own settings, or offline if there is no login."""
    import wandb

    try:
        configured = wandb.setup().settings
        # wandb reads the environment only once, and a program may set WANDB_MODE between two runs.
        mode: Any = os.environ.get("WANDB_MODE") or configured.mode
        if mode not in LOCAL_MODES and not logged_in():
            mode = "offline"
            log.print(f"No W&B login, so the run is recorded offline in {folder / 'wandb'}; `wandb sync` uploads it.")
        settings = wandb.Settings(
            silent=True,
            console="off",  # capturing it would take the terminal from the progress bars
            finish_timeout=configured.finish_timeout or FINISH_SECONDS,
        )
        # The path is absolute because W&B's service may have been started in another folder.
        run = wandb.init(dir=folder.resolve(), mode=mode, settings=settings, **options)
    except Exception as error:  # its service has errors of its own kinds
        cause = first_line(error).rstrip(".")
        raise InputError(f"W&B did not start: {cause}. Mend that, or set WANDB_MODE=offline.") from error
    if mode not in LOCAL_MODES:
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
