"""Lets SIGTERM and Ctrl-C stop all ranks together after the current step, so that a checkpoint can be saved."""

import os
import signal
import threading
from typing import Any

import torch

from trainer.distributed.collectives import Ranks


class StopRequest:
    """Records a stop signal until the end of the step. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.signal = 0  # the signal that any rank received, or 0
        self.earlier_handlers: dict[int, Any] = {}

    def listen(self) -> None:
        """Replaces Lightning's handler, which would start a collective at whatever point the signal arrives."""
        if threading.current_thread() is not threading.main_thread():  # no other thread may set a handler
            return
        self.earlier_handlers = {
            number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)
        }

    def stop_listening(self) -> None:
        """Restores the earlier SIGINT handler. Lightning has already done so, except after an error."""
        if signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, self.earlier_handlers[signal.SIGINT])

    def on_any_rank(self, ranks: Ranks) -> bool:
        """Tells whether any rank has received a signal. It is a collective."""
        received = int(ranks.stack(torch.tensor([self.signal])).max())
        self.signal = self.signal or received
        return received > 0

    def _handle(self, number: int, _: Any) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.signal and os.environ.get("LOCAL_RANK", "0") == "0":
            # This avoids print, whose lock the interrupted code may hold.
            os.write(2, b"\nSaving after this step, then stopping. A second Ctrl-C stops at once.\n")
        self.signal = number
