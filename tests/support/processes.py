"""Runs `fit` in processes of its own, on the CPU."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile

TRAINER = ["-m", "trainer"]
PATIENCE = 300  # the seconds after which a run counts as hung
_reservations = []


def free_port():
    """Reserves a port until this process ends, so that the kernel gives it to no other test.

    A server can still bind it, because both sockets allow reuse and this one never listens.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _reservations.append(reservation)
    return str(reservation.getsockname()[1])


@contextmanager
def started(*arguments, **variables):
    """Yields a Python process whose `finish()` returns its status and output. Its children end with the context."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables
    env.pop("WANDB_SERVICE", None)  # the tests' own, in which a killed run would stay open
    with TemporaryFile("w+") as output:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )

        def finish():
            process.wait(PATIENCE)
            output.seek(0)
            return process.returncode, output.read()

        process.finish = finish
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
