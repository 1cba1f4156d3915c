"""`python -m trainer`, in which rank 1 meets the fault that FAULT names, in the step that FAULT_STEP names.

Step 0 is the writing of the data.
"""

import os
import signal

from spec_common.console import run_command
from trainer.cli.main import main
from trainer.data.prepare import Preparation
from trainer.distributed import watchdog
from trainer.training.module import HeadModule


def meet_fault(ranks, step):
    if ranks.rank == 1 and step == int(os.environ["FAULT_STEP"]):
        if os.environ["FAULT"] == "error":
            raise ZeroDivisionError("division by zero")
        os.kill(os.getpid(), signal.Signals[os.environ["FAULT"]])


def samples(preparation, *args, stock=Preparation.samples):
    if (os.environ["FAULT"], os.environ["FAULT_STEP"]) == ("SIGKILL", "0"):
        watchdog.SILENCE_SECONDS = 2
    meet_fault(preparation.ranks, 0)
    return stock(preparation, *args)


def training_step(module, *args, stock=HeadModule.training_step):
    meet_fault(module.ranks, module.step + 1)
    return stock(module, *args)


if __name__ == "__main__":
    Preparation.samples, HeadModule.training_step = samples, training_step
    run_command(main)
