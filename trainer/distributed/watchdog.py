"""Ends every rank with the first error of any, rather than leave the others waiting in a collective."""

import os
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch.distributed as dist

from spec_common.console import explain, print_last_words, printable
from spec_common.errors import first_line
from trainer.distributed.collectives import Ranks

POLL_SECONDS = 0.25
# Whichever rank exits first has its launcher kill the rest, so each waits this long for them to say why.
LAST_WORDS_SECONDS = 5
# Generous, since a rank's pulse stops while a library holds the interpreter's lock, or its node swaps.
SILENCE_SECONDS = 300
# A killed rank breaks the others' collectives. Whoever started it knows the true cause, and has this long to say so.
LAUNCHER_SECONDS = 1
LEADER_IS_GONE = (
    "rank 0 is gone. If it printed no error it was killed, most often by SIGKILL when its machine ran out of memory. "
    "Add --resume to go on."
)


class Pulse:
    """Finds a rank that died without a word. Each listens to the next, so the store's load is small."""

    def __init__(self, store: dist.Store, ranks: Ranks) -> None:
        self.store, self.rank, self.neighbour = store, ranks.rank, (ranks.rank + 1) % ranks.count
        self.heard = self.missed = 0

    def beat(self) -> None:
        self.store.add(f"pulse/{self.rank}", 1)
        heard = self.store.add(f"pulse/{self.neighbour}", 0)
        self.heard, self.missed = heard, self.missed + 1 if heard == self.heard else 0

    @property
    def neighbour_is_gone(self) -> bool:
        """By this rank's beats and not by a clock, which nodes disagree on, and which runs on in a suspended job."""
        return self.missed * POLL_SECONDS > SILENCE_SECONDS


class Watchdog:
    def __init__(self, ranks: Ranks, speaks: bool) -> None:
        """One rank of each node `speaks`, so that every node's log holds the cause once."""
        assert ranks.store is not None
        self.ranks, self.speaks = ranks, speaks
        # A connection of its own, which a wait on the main thread does not hold.
        self.store: dist.Store = ranks.store.clone()  # type: ignore[attr-defined]
        self.ending, self.done = threading.Lock(), threading.Event()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """All ranks leave it together."""
        thread = threading.Thread(target=self._watch, daemon=True)
        thread.start()
        try:
            yield
            self.ranks.gather()
        except KeyboardInterrupt:
            self._end(f"rank {self.ranks.rank} was interrupted. Add --resume to go on.", status=130)
        except Exception as error:
            if explain(error) is None:
                time.sleep(LAUNCHER_SECONDS)
            cause = explain(error) or f"{type(error).__name__}: {first_line(error)}"
            self._end(f"on rank {self.ranks.rank}: {cause}", None if explain(error) else traceback.format_exc())
        self.done.set()
        thread.join()
        # The leader may host the store, and must outlive the others' last use of it.
        self._wait_for_all("left", patient=self.ranks.leads)

    def _watch(self) -> None:
        pulse = Pulse(self.store, self.ranks)
        with suppress(dist.DistError):
            while not self.store.check(["error"]):
                if self.done.wait(POLL_SECONDS):
                    return
                pulse.beat()
                if pulse.neighbour_is_gone:
                    self._end(
                        f"rank {pulse.neighbour} has been silent for {SILENCE_SECONDS} seconds. "
                        "Check whether its node is down or ran out of memory, then add --resume to go on."
                    )
        self._end(LEADER_IS_GONE)

    def _end(self, message: str, details: str | None = None, status: int = 1) -> NoReturn:
        """`message` gives way to an earlier one, of which it is then only a consequence."""
        self.ending.acquire()
        speaks = self.speaks
        try:
            first = self.store.compare_set("error", "", printable(message)).decode()
        except dist.DistError:  # the store has gone with the leader, so rank 1 speaks for the leader's node
            first = message if self.ranks.leads else LEADER_IS_GONE
            speaks = speaks or self.ranks.rank == 1
        if details and first == printable(message):
            print_last_words(details.rstrip())
        if speaks:
            print_last_words(f"error: {first}")
        self._wait_for_all("ended", patient=True)
        time.sleep(POLL_SECONDS * self.ranks.leads)  # it may host the store, which the others are still asking
        os._exit(status)  # the main thread may be in a collective, which no exception reaches

    def _wait_for_all(self, counter: str, patient: bool) -> None:
        deadline = time.monotonic() + LAST_WORDS_SECONDS
        with suppress(dist.DistError):
            self.store.add(counter, 1)
            while patient and self.store.add(counter, 0) < self.ranks.count and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS / 10)
