"""SIGTERM and Ctrl-C end a run after the step in hand, on all ranks at once, so that it can be saved."""

import os
import signal
import threading
from typing import Any

import torch

from trainer.distributed.collectives import Ranks


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0  # the number of the one that any rank got
        self.earlier_handlers: dict[int, Any] = {}

    def listen(self) -> None:
        """In place of Lightning's handler, which starts a collective wherever the signal finds the process."""
        if threading.current_thread() is not threading.main_thread():  # no other may set a handler
            return
        self.earlier_handlers = {
            number: signal.signal(number, self._heard) for number in (signal.SIGINT, signal.SIGTERM)
        }

    def stop_listening(self) -> None:
        """Lightning has by then put back the handlers that it found, except after an error."""
        if signal.getsignal(signal.SIGINT) == self._heard:
            signal.signal(signal.SIGINT, self.earlier_handlers[signal.SIGINT])

    def agreed(self, ranks: Ranks) -> bool:
        """A collective."""
        newest = int(ranks.stack(torch.tensor([self.signal])).max())
        self.signal = self.signal or newest
        return newest > 0

    def _heard(self, number: int, _: Any) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.signal and os.environ.get("LOCAL_RANK", "0") == "0":
            # Not print, whose lock the interrupted code may hold.
            os.write(2, b"\nSaving after this step, then stopping. A second Ctrl-C stops at once.\n")
        self.signal = number
