"""Starts a W&B run as wandb's own settings ask. It never prompts for a login: without one, it records offline."""

import os
from pathlib import Path
from typing import Any

from spec_common.console import log
from spec_common.errors import InputError, first_line

LOCAL_MODES = ("offline", "dryrun", "disabled")  # In these, wandb uploads nothing and needs no login.
# wandb would otherwise wait forever for a server that has gone. `wandb sync` uploads what is left.
FINISH_SECONDS = 1800


def logged_in() -> bool:
    """Asks wandb whether it has credentials for the server in its settings. Nobody is prompted, and nothing is sent."""
    import wandb

    if wandb.run is not None:  # The caller's own run is open, and wandb.login would only warn.
        return not wandb.run.offline
    settings = wandb.setup().settings
    was_silent = settings.silent
    settings.silent = True  # Otherwise wandb asks the server for the user's name, to print it.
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
            console="off",  # Capturing it would take the terminal from the progress bars.
            finish_timeout=configured.finish_timeout or FINISH_SECONDS,
        )
        # The path is absolute because W&B's service may have been started in another folder.
        run = wandb.init(dir=folder.resolve(), mode=mode, settings=settings, **options)
    except Exception as error:  # W&B's service has its own exception classes.
        cause = first_line(error).rstrip(".")
        raise InputError(f"W&B did not start: {cause}. Fix that, or set WANDB_MODE=offline.") from error
    if mode not in LOCAL_MODES:
        log.print(f"W&B: {run.url}")
    return run
