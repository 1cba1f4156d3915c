"""Starts rank 1 and above on this machine, and says how one of them has ended.

Each runs `python -m decode.parallel`. multiprocessing would run the user's script again in each of them, and that
script may have no `__main__` guard. The ranks meet through a file, and then talk only over the loopback interface.
"""

import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import rmtree
from subprocess import Popen, TimeoutExpired
from tempfile import mkdtemp
from typing import Self

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.subprocess_handler import get_subprocess_handler

from decode.parallel.lifeline import RankFailure

POLL_SECONDS = 0.05
DEATH_SECONDS = 1  # A process may close its connections this long before its status can be read.
EXIT_SECONDS = 2  # how long the ranks have to exit before they are killed


class LocalProcesses:
    """Owns the processes of the other ranks. They are in sessions of their own, so Ctrl-C reaches only the first."""

    def __init__(self) -> None:
        self._folder = Path(mkdtemp(prefix="headstart-ranks-"))
        self.store = store_in(self._folder)
        self._processes: dict[int, Popen] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end(patience=0)
        rmtree(self._folder, ignore_errors=True)

    def start(self, size: int, device_type: str, num_threads: int) -> None:
        """Waits until the ranks have imported their libraries. A process group would not notice one that dies first."""
        # They import what this process would, whatever has changed its path.
        variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OMP_NUM_THREADS": str(num_threads)}
        for rank in range(1, size):
            arguments = "-P", "-m", "decode.parallel", self._folder, device_type, rank, size, os.getpid()
            handler = get_subprocess_handler(sys.executable, arguments, variables, "", "", rank)  # "" is our own output
            self._processes[rank] = handler.proc
        while not self.store.check([ready_key(rank) for rank in self._processes]):
            if death := self._first_death():
                raise RankFailure(death)
            time.sleep(POLL_SECONDS)

    def describe_loss(self) -> str:
        """Says why the connection to the ranks has broken."""
        deadline = time.monotonic() + DEATH_SECONDS
        while not self._first_death() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return self._first_death() or "A rank has stopped answering. Check whether the machine is swapping."

    def end(self, patience: float = EXIT_SECONDS) -> None:
        """Kills the ranks that have not exited within `patience` seconds."""
        deadline = time.monotonic() + patience
        for process in self._processes.values():
            with suppress(TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.kill()
            process.wait()

    def _first_death(self) -> str | None:
        """A rank exits with 0 when it ends because another has."""
        for rank, process in self._processes.items():
            if status := process.poll():
                return describe_death(rank, status)
        return None


def store_in(folder: Path) -> dist.Store:
    return dist.FileStore(str(folder / "store"), -1)


def ready_key(rank: int) -> str:
    return f"ready/{rank}"


@contextmanager
def loopback_only() -> Iterator[None]:
    """The process groups that are made inside this block listen only on this machine's own address."""
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    before = {name: os.environ.get(name) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    os.environ.update(dict.fromkeys(before, loopback))
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def describe_death(rank: int, status: int) -> str:
    """`status` is Popen's, which is minus the number of a signal."""
    if status > 0:
        return f"Rank {rank} exited with status {status}. Read its output above."
    if status == -signal.SIGKILL:
        return f"Rank {rank} was killed by SIGKILL, which most often means that the machine ran out of memory."
    names = {known.value: known.name for known in signal.Signals}
    return f"Rank {rank} was killed by {names.get(-status, f'signal {-status}')}."
