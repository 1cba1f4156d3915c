"""Keeps the learner's process running beside the server, and pauses it while there are requests."""

import errno
import logging
import os
import signal
from collections.abc import Mapping, Sequence
from threading import Condition, Event, Thread
from time import monotonic
from typing import IO, Self

from decode.server.metrics import Metrics
from decode.server.process_group import ProcessGroup

# The learner resumes once the server has idled this long, which covers sending a response and a quick next request.
IDLE_SECONDS = 0.03
FIRST_RESTART_SECONDS = 1.0
MAX_RESTART_SECONDS = 300.0  # After a run of this length, the wait is the first one again.
STOPPING_SECONDS = 2
MAX_LINE_BYTES = 4096
USAGE_STATUS = 2  # argparse's
ERROR_PREFIX = "error: "  # A command reports bad input with this and status 1.
# It reports these in the same way, but they may pass.
SHORTAGES = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "out of memory")

logger = logging.getLogger(__name__)


class Learner:
    """Runs a command inside a `with` block. It is restarted whenever it ends, unless it has refused its input."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], shares_device: bool, metrics: Metrics
    ) -> None:
        self.command = command
        self.environment = environment
        self.shares_device = shares_device
        self._state = Condition()  # It guards the next four.
        self._group: ProcessGroup | None = None
        self._num_holds = 0
        self._resume_at: float | None = None
        self._paused_at: float | None = None
        self._closing = Event()
        self._keeper = Thread(target=self._keep_running, name="headstart-learner", daemon=True)
        metrics.gauge("learner_up", "1 while the learner's process exists.", lambda: self._group is not None)
        self.restarts = metrics.counter("learner_restarts", "Times that the learner was started again.")
        self.paused_seconds = metrics.counter("learner_paused_seconds", "Time that the learner gave way to requests.")

    def __enter__(self) -> Self:
        self._keeper.start()
        Thread(target=self._resume_when_idle, name="headstart-learner-resume", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._state:
            self._closing.set()
            self._state.notify()
            self._signal(signal.SIGTERM)
            self._signal(signal.SIGCONT)
        self._keeper.join(STOPPING_SECONDS)
        with self._state:
            self._signal(signal.SIGKILL)
        self._keeper.join(STOPPING_SECONDS)

    def hold(self) -> None:
        """Pauses a learner that shares the device, at once, until each call has had its `release`."""
        if not self.shares_device:
            return
        with self._state:
            self._num_holds += 1
            self._resume_at = None
            if self._paused_at is None:
                self._paused_at = monotonic()
                self._signal(signal.SIGSTOP)

    def release(self) -> None:
        if not self.shares_device:
            return
        with self._state:
            self._num_holds -= 1
            self._count_pause()
            if not self._num_holds:
                self._resume_at = monotonic() + IDLE_SECONDS
                self._state.notify()

    def _resume_when_idle(self) -> None:
        with self._state:
            while not self._closing.is_set():
                if self._resume_at is None:
                    self._state.wait()
                elif (seconds := self._resume_at - monotonic()) > 0:
                    self._state.wait(seconds)
                else:
                    self._count_pause()
                    self._resume_at = self._paused_at = None
                    self._signal(signal.SIGCONT)

    def _count_pause(self) -> None:
        """Counts the pause so far, since under steady traffic it never ends."""
        assert self._paused_at is not None
        now = monotonic()
        self.paused_seconds.inc(now - self._paused_at)
        self._paused_at = now

    def _signal(self, number: signal.Signals) -> None:
        if self._group:
            self._group.send_signal(number)

    def _keep_running(self) -> None:
        delay = FIRST_RESTART_SECONDS
        while True:
            started_at = monotonic()
            try:
                ending = self._run_once()
            except OSError as error:
                ending = f"could not be started ({error.strerror})"
            if self._closing.is_set():
                return
            if ending is None:
                logger.error(
                    "The learner has refused its input, and is not started again. Serving and recording go on. "
                    "Fix what it reports above, and restart the server."
                )
                return
            if monotonic() - started_at > MAX_RESTART_SECONDS:
                delay = FIRST_RESTART_SECONDS
            logger.error("The learner %s. Serving goes on, and it starts again in %g s.", ending, delay)
            if self._closing.wait(delay):
                return
            delay = min(2 * delay, MAX_RESTART_SECONDS)
            self.restarts.inc()

    def _run_once(self) -> str | None:
        """Says how the process ended. Returns None if it would only end in the same way again."""
        group = ProcessGroup(self.command, self.environment)
        with self._state:
            self._group = group
            if self._closing.is_set():
                self._signal(signal.SIGKILL)
            elif self._paused_at is not None:
                self._signal(signal.SIGSTOP)
        logger.info("The learner has started, as process %d.", group.pid)
        errors: list[str] = []
        relay = Thread(target=_relay, args=(group.output, errors), name="headstart-learner-log", daemon=True)
        relay.start()
        status = group.wait()
        with self._state:
            self._group = None
        relay.join(STOPPING_SECONDS)  # A process that has left the group may keep the pipe open.
        is_refusal = status == 1 and errors and not any(shortage in errors[-1] for shortage in SHORTAGES)
        if is_refusal or status == USAGE_STATUS:
            return None
        return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"


def _relay(output: IO[bytes], errors: list[str]) -> None:
    """Passes the learner's lines to the server's log, and keeps those that report an error."""
    level = logging.INFO
    with output:
        while raw := output.readline(MAX_LINE_BYTES):
            line = raw.decode(errors="replace").rstrip()
            if line.startswith(ERROR_PREFIX):
                errors.append(line)
            if errors or line.startswith(("Traceback ", "usage: ")):  # Its last words must show at any --log-level.
                level = logging.ERROR
            if line:
                logger.log(level, "Learner: %s", line)
