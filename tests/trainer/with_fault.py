"""`python -m trainer`, in which rank 1 meets the fault that FAULT names, in the step that FAULT_STEP names."""

import os
import signal

from decode.console import run_command
from trainer.cli import main
from trainer.module import HeadModule

FAULTS = {"error": lambda: 0 / 0, "SIGTERM": lambda: os.kill(os.getpid(), signal.SIGTERM)}


def training_step(module, *args, stock=HeadModule.training_step):
    if module.ranks.rank == 1 and module.step + 1 == int(os.environ["FAULT_STEP"]):
        FAULTS[os.environ["FAULT"]]()
    return stock(module, *args)


if __name__ == "__main__":
    HeadModule.training_step = training_step
    run_command(main)
