"""Watches the ranks that `fit` started itself, and ends the run with the reason when one of them dies."""

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from subprocess import Popen

from decode.parallel.local_processes import describe_death
from spec_common.console import print_exit_message

# A rank that exits with a status has reported an error, with which the watchdog ends rank 0 within this time.
REPORTING_SECONDS = 10


class Children:
    """Watches the processes of rank 1 and above. There are none under torchrun or srun, which report deaths."""

    def __init__(self, processes: Sequence[Popen]) -> None:
        self.processes = processes
        self.done = threading.Event()
        self.exit_lock = threading.Lock()

    @contextmanager
    def watching(self) -> Iterator[None]:
        for rank, process in enumerate(self.processes, start=1):
            threading.Thread(target=self._wait_for, args=(rank, process), daemon=True).start()
        try:
            yield
        except BaseException:
            self.done.set()
            self._kill_all()  # they would go on waiting for rank 0
            raise
        self.done.set()

    def _wait_for(self, rank: int, process: Popen) -> None:
        status = process.wait()
        if status == 0:
            return
        grace_seconds = REPORTING_SECONDS if status > 0 else 0
        if self.done.wait(grace_seconds):
            return
        self.exit_lock.acquire()  # it is never released, so only the first death is reported
        remedy = "Free some or lower parallel.ranks, then add" if status == -signal.SIGKILL else "Add"
        print_exit_message(f"error: {describe_death(rank, status)} {remedy} --resume to continue.")
        self._kill_all()
        os._exit(1)  # the main thread may be in a collective, which no exception reaches

    def _kill_all(self) -> None:
        for process in self.processes:
            process.kill()
