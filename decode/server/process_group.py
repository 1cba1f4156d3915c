"""Starts a command in a process group that has the lowest priority, and that cannot outlive this process."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

LOWEST_PRIORITY = 19
# The command waits for a line, so it starts only once it has its priority and its guard.
START_WHEN_TOLD = 'read -r line && exec "$@" </dev/null'
# The guard's input closes however this process ends. A stopped group could not notice that for itself.
KILL_AT_END_OF_INPUT = 'read -r line; kill -s KILL -- "-$1"'


class ProcessGroup:
    """Holds the command's process. `output` has what it writes to stdout and stderr."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        # It stays in our session, since Linux may compare priorities only within one.
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", START_WHEN_TOLD, "sh", *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        assert self._process.stdin and self._process.stdout
        self.pid = self._process.pid
        self.output = self._process.stdout
        with self._process.stdin as start:
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", KILL_AT_END_OF_INPUT, "sh", str(self.pid)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # A signal to our group or from our terminal must not end it.
            )
            os.setpriority(os.PRIO_PROCESS, self.pid, LOWEST_PRIORITY)
            start.write(b"\n")

    def send_signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group that has ended.
            os.killpg(self.pid, number)

    def wait(self) -> int:
        """Waits for the command, kills what it has left in its group, and returns its status as `Popen` gives it."""
        status = self._process.wait()
        self._guard.communicate()
        return status
