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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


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
