"""Ends every rank with the first error of any rank, so that none is left waiting in a collective."""

import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch.distributed as dist

from spec_common.console import explain, print_exit_message, printable
from spec_common.errors import first_line
from trainer.distributed.collectives import Ranks

POLL_SECONDS = 0.25
# Whichever rank exits first has its launcher kill the rest, so each waits this long for them to print the cause.
EXIT_GRACE_SECONDS = 5
# This is generous, because a rank's heartbeat stops while a library holds the GIL, or while its node swaps.
SILENCE_SECONDS = 300
# A killed rank breaks the others' collectives. Whoever started it knows the true cause, and has this long to say so.
LAUNCHER_SECONDS = 1
RANK_ZERO_IS_GONE = (
    "rank 0 is gone. If it printed no error it was killed, most often by SIGKILL when its machine ran out of memory. "
    "Add --resume to continue."
)


class Heartbeat:
    """Detects a rank that died silently. Each rank watches only the next, which keeps the store's load small."""

    def __init__(self, store: dist.Store, ranks: Ranks) -> None:
        self.store = store
        self.rank = ranks.rank
        self.neighbour = (ranks.rank + 1) % ranks.count
        self.neighbour_beats = 0
        self.missed = 0

    def beat(self) -> None:
        self.store.add(f"heartbeat/{self.rank}", 1)
        beats = self.store.add(f"heartbeat/{self.neighbour}", 0)
        if beats == self.neighbour_beats:
            self.missed += 1
        else:
            self.missed = 0
        self.neighbour_beats = beats

    @property
    def neighbour_is_gone(self) -> bool:
        """Tells whether the next rank has been silent for too long.

        Time is counted in this rank's beats, because nodes' clocks disagree, and a clock runs on in a suspended job.
        """
        return self.missed * POLL_SECONDS > SILENCE_SECONDS


class Watchdog:
    """Polls the store for another rank's error, and publishes this rank's own."""

    def __init__(self, ranks: Ranks, prints_errors: bool) -> None:
        """Set `prints_errors` on one rank of each node, so that every node's log shows the cause once."""
        assert ranks.store is not None
        self.ranks = ranks
        self.prints_errors = prints_errors
        # The watchdog has its own connection, so that a wait on the main thread does not block it.
        self.store: dist.Store = ranks.store.clone()  # type: ignore[attr-defined]
        self.exit_lock = threading.Lock()
        self.done = threading.Event()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watches for errors inside the context, which all ranks leave together."""
        thread = threading.Thread(target=self._watch, daemon=True)
        thread.start()
        try:
            yield
            self.ranks.gather()
        except KeyboardInterrupt:
            self._end(f"rank {self.ranks.rank} was interrupted. Add --resume to continue.", status=128 + signal.SIGINT)
        except Exception as error:
            self._end_with_error(error)
        self.done.set()
        thread.join()
        # Rank 0 may host the store, and must outlive the others' last use of it.
        self._barrier("left", wait=self.ranks.leads)

    def _end_with_error(self, error: Exception) -> NoReturn:
        cause = explain(error)
        details = None
        if cause is None:
            time.sleep(LAUNCHER_SECONDS)
        if not cause:
            cause = f"{type(error).__name__}: {first_line(error)}"
            details = traceback.format_exc()
        self._end(f"on rank {self.ranks.rank}: {cause}", details)

    def _watch(self) -> None:
        heartbeat = Heartbeat(self.store, self.ranks)
        with suppress(dist.DistError):
            while not self.store.check(["error"]):
                if self.done.wait(POLL_SECONDS):
                    return
                heartbeat.beat()
                if heartbeat.neighbour_is_gone:
                    self._end(
                        f"rank {heartbeat.neighbour} has been silent for {SILENCE_SECONDS} seconds. "
                        "Check whether its node is down or ran out of memory, then add --resume to continue."
                    )
        self._end(RANK_ZERO_IS_GONE)

    def _end(self, message: str, details: str | None = None, status: int = 1) -> NoReturn:
        """Exits the process. If another rank has reported an error, that one is printed instead of `message`."""
        self.exit_lock.acquire()
        prints_errors = self.prints_errors
        try:
            first = self.store.compare_set("error", "", printable(message)).decode()
        except dist.DistError:  # the store has gone with rank 0, so rank 1 prints for that node
            first = message if self.ranks.leads else RANK_ZERO_IS_GONE
            prints_errors = prints_errors or self.ranks.rank == 1
        if details and first == printable(message):
            print_exit_message(details.rstrip())
        if prints_errors:
            print_exit_message(f"error: {first}")
        self._barrier("ended", wait=True)
        if self.ranks.leads:
            time.sleep(POLL_SECONDS)  # it may host the store, which the others are still polling
        os._exit(status)  # the main thread may be in a collective, which no exception reaches

    def _barrier(self, counter: str, wait: bool) -> None:
        """Counts this rank as arrived. With `wait`, it then waits a limited time for the others."""
        deadline = time.monotonic() + EXIT_GRACE_SECONDS
        with suppress(dist.DistError):
            self.store.add(counter, 1)
            while wait and self.store.add(counter, 0) < self.ranks.count and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS / 10)
