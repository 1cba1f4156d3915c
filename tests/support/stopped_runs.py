"""Stops a run midway with a signal."""

import os
import signal

import pytest

from trainer.cli import main
from trainer.training.module import HeadModule


def stopped_fit(arguments, step, number=signal.SIGTERM):
    """Runs `fit` in this process, and signals it so that it saves and stops after `step`."""
    original = HeadModule.on_train_batch_end

    def send(module, *args):
        if module.ends_step and module.step == step - 1:
            os.kill(os.getpid(), number)
        return original(module, *args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as end:
        patch.setattr(HeadModule, "on_train_batch_end", send)
        main.main(arguments)
    assert end.value.code == 128 + number
