"""Tells every rank why any of them has ended, also while they are idle or stuck in a collective.

A thread on each rank gathers all the ranks' reasons to end, a few times a second. That fails at once if a process has
died. A rank that has an error stays until the others have heard of it, so that they do not blame the lost connection.
"""

import logging
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from threading import Event, Thread

import torch.distributed as dist

from decode.core.hardware import OUT_OF_MEMORY
from spec_common.console import explain
from spec_common.errors import InputError, first_line

THREAD_NAME = "headstart-lifeline"
INTERVAL_SECONDS = 0.25
DELIVERY_SECONDS = 0.1  # A rank keeps its connections for this long, so that the others can finish reading from them.
REPORT_SECONDS = 10  # how long a rank waits for the others to hear its reason
SHUT_DOWN = "The ranks have been shut down."


class RankFailure(InputError):
    """Says why the ranks of a sharded target have ended. Nothing can run on that target afterwards."""


class Lifeline:
    def __init__(self, timeout: timedelta, describe_loss: Callable[[], str], on_end: Callable[[str], None]) -> None:
        """All ranks must build it together. `describe_loss` gives the reason when a rank has died or timed out.

        `on_end` gets the reason, on the lifeline's thread.
        """
        self.reason: str | None = None  # why the ranks have ended
        self._rank = dist.get_rank()
        self._group = dist.new_group(timeout=timeout, backend="gloo")
        self._describe_loss = describe_loss
        self._on_end = on_end
        self._own_reason: str | None = None
        self._own_traceback: str | None = None
        self._has_own_reason = Event()
        self._thread = Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def end(self, reason: str = SHUT_DOWN) -> str:
        """Ends all ranks. Returns the first reason that any of them had."""
        self._own_reason = self._own_reason or reason
        self._has_own_reason.set()
        self._thread.join(REPORT_SECONDS)
        self.reason = self.reason or self._own_reason
        return self.reason

    def end_with_error(self, error: BaseException) -> str:
        """Does as `end`. If the error turns out to be the first, and looks like a bug, its traceback is logged."""
        if isinstance(error, Exception) and not explain(error):
            self._own_traceback = "".join(traceback.format_exception(error)).rstrip()
        return self.end(describe_error(self._rank, error))

    def _run(self) -> None:
        reasons: list[str | None] = [None] * dist.get_world_size(self._group)
        try:
            while not any(reasons):
                self._has_own_reason.wait(INTERVAL_SECONDS)
                dist.all_gather_object(reasons, self._own_reason, group=self._group)
            reason = next(filter(None, reasons))
        except RuntimeError:
            reason = self._describe_loss()
        self.reason = self.reason or reason
        if reason == self._own_reason and self._own_traceback:
            logging.getLogger(__name__).error(self._own_traceback)
        time.sleep(DELIVERY_SECONDS)
        self._on_end(self.reason)


def describe_error(rank: int, error: BaseException) -> str:
    if isinstance(error, OUT_OF_MEMORY):
        return (
            f"Rank {rank} ran out of memory, which the ranks of a sharded target cannot recover from. "
            "Lower free_gpu_memory_fraction, max_batch_size or max_num_tokens."
        )
    if isinstance(error, KeyboardInterrupt):
        return f"Rank {rank} was interrupted."
    if isinstance(error, InputError) and rank == 0:
        return str(error)
    return f"Rank {rank} failed: {explain(error) or f'{type(error).__name__}: {first_line(error)}'}"
