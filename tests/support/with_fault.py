"""Runs `python -m trainer`, and injects the fault FAULT into rank 1 in the step FAULT_STEP.

Step 0 is the preparation of the data.
"""

import os
import signal

from spec_common.console import run_command
from trainer.cli.main import main
from trainer.data.prepare import Preparation
from trainer.distributed import watchdog
from trainer.training.module import HeadModule


def inject_fault(ranks, step):
    if ranks.rank == 1 and step == int(os.environ["FAULT_STEP"]):
        if os.environ["FAULT"] == "error":
            raise ZeroDivisionError("division by zero")
        os.kill(os.getpid(), signal.Signals[os.environ["FAULT"]])


def samples(preparation, *args, original=Preparation.samples):
    if (os.environ["FAULT"], os.environ["FAULT_STEP"]) == ("SIGKILL", "0"):
        preparation.ranks.gather()  # Until it gets here, rank 1 may be silent only because it is slow.
        watchdog.SILENCE_SECONDS = 2
    inject_fault(preparation.ranks, 0)
    return original(preparation, *args)


def training_step(module, *args, original=HeadModule.training_step):
    inject_fault(module.ranks, module.step + 1)
    return original(module, *args)


if __name__ == "__main__":
    if os.environ["FAULT"] == "SIGKILL":  # The death must be reported first, however busy the machine is.
        watchdog.LAUNCHER_SECONDS = 60
    Preparation.samples = samples
    HeadModule.training_step = training_step
    run_command(main)
