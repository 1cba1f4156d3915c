"""The W&B run. It never asks for a login: without one it records offline."""

import netrc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from lightning.pytorch.loggers import WandbLogger

from decode.console import log
from heads.errors import InputError, first_line
from trainer import results
from trainer.recipe import Lineup, chart


def logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").hosts
    except (OSError, netrc.NetrcParseError):
        return False


@contextmanager
def wandb_run(lineup: Lineup, folder: Path) -> Iterator[WandbLogger]:
    import wandb

    mode: Any = os.environ.get("WANDB_MODE") or "online"
    if mode == "online" and not logged_in():
        mode = "offline"
        log.print(f"No W&B login, so the run is recorded offline in {folder / 'wandb'}; `wandb sync` uploads it.")
    try:
        run = wandb.init(
            project=lineup.shared.wandb.project,
            name=lineup.shared.wandb.name or folder.resolve().name,
            dir=folder.resolve(),  # W&B's service may have been started in another folder
            mode=mode,
            config=lineup.as_dict(),
            # Capturing the console would take the terminal from the progress bars.
            settings=wandb.Settings(silent=True, console="off"),
        )
    except wandb.Error as error:
        raise InputError(f"W&B did not start: {first_line(error)} Mend that, or set WANDB_MODE=offline.") from error
    with run:
        if mode == "online":
            log.print(f"W&B: {run.url}")
        yield WandbLogger(experiment=run)


def log_results(logger: WandbLogger, rows: Sequence[results.Row], plot: Path | None) -> None:
    for row in rows:
        logger.experiment.log({chart(row["name"], f"val/{key}"): row[key] for key in ("tokens_per_second", "speedup")})
        logger.experiment.summary[chart(row["name"], "best_acceptance_length")] = row["acceptance_length"]
    if plot:
        columns = ["name", *results.COLUMNS]
        logger.log_table("comparison/table", columns, [[row[key] for key in columns] for row in rows])
        logger.log_image("comparison/plot", [str(plot)])
