"""The W&B run. It never asks for a login: without one it records offline."""

import netrc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from lightning.pytorch.loggers import WandbLogger

from decode.console import log
from heads.errors import InputError, first_line
from trainer.recipe import Recipe


def logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").hosts
    except (OSError, netrc.NetrcParseError):
        return False


@contextmanager
def wandb_run(recipe: Recipe, folder: Path) -> Iterator[WandbLogger]:
    import wandb

    mode: Any = os.environ.get("WANDB_MODE") or "online"
    if mode == "online" and not logged_in():
        mode = "offline"
        log.print(f"No W&B login, so the run is recorded offline in {folder / 'wandb'}; `wandb sync` uploads it.")
    try:
        run = wandb.init(
            project=recipe.wandb.project,
            name=recipe.wandb.name or folder.resolve().name,
            dir=folder,
            mode=mode,
            config=asdict(recipe),
            # Capturing the console would take the terminal from the progress bars.
            settings=wandb.Settings(silent=True, console="off"),
        )
    except wandb.Error as error:
        raise InputError(f"W&B did not start: {first_line(error)} Mend that, or set WANDB_MODE=offline.") from error
    with run:
        if mode == "online":
            log.print(f"W&B: {run.url}")
        yield WandbLogger(experiment=run)
