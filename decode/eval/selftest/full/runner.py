"""Runs stages as processes, each within its time limit, and goes on whatever happens to one."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decode.eval.selftest.full.job import Check
from spec_common.console import log

# A stage's "name", "status", "seconds" and "checks". One that did not pass has a "reason", and one that ran, "output".
Result = dict[str, Any]

PASSED = "passed"
FAILED = "failed"
TIMED_OUT = "timed out"
SKIPPED = "skipped"
POLL_SECONDS = 0.05
GRACE_SECONDS = 3  # An interrupted stage has this long to say where it was.
OUTPUT_LINES = 200  # The report keeps the end of each stage's output.


@dataclass(frozen=True)
class Stage:
    name: str
    command: Sequence[str]
    share: float  # of the time, against the other stages' shares
    read_checks: Callable[[], list[Check]] = list  # It must also read what a process that was killed has left.
    needs: str | None = None  # an earlier stage that must have passed
    reason_to_skip: str | None = None
    folder: Path | None = None  # to run the command in


def run_stages(
    groups: Sequence[Sequence[Stage]], seconds: float, logs: Path, environment: Mapping[str, str]
) -> Iterator[Result]:
    """Yields each stage's result. A group's limit is its share of the time that is left, so what one saves is kept."""
    deadline = time.monotonic() + seconds
    shares = [max((stage.share for stage in group if not stage.reason_to_skip), default=0) for group in groups]
    passed: set[str | None] = {None}
    for index, group in enumerate(groups):
        ready = []
        for stage in group:
            reason = stage.reason_to_skip
            if not reason and stage.needs not in passed:
                reason = f"it needs the stage {stage.needs}, which did not pass"
            if reason:
                yield {"name": stage.name, "status": SKIPPED, "reason": reason, "seconds": 0.0, "checks": []}
            else:
                ready.append(stage)
        if not ready:
            continue
        limit = max(0.0, deadline - time.monotonic()) * shares[index] / sum(shares[index:])
        log.print(f"Running {', '.join(stage.name for stage in ready)}, for up to {limit:.0f} s.")
        for result in _run_side_by_side(ready, limit, logs, environment):
            if result["status"] == PASSED:
                passed.add(result["name"])
            yield result


def _run_side_by_side(
    stages: Sequence[Stage], limit: float, logs: Path, environment: Mapping[str, str]
) -> list[Result]:
    start = time.monotonic()
    outputs = {stage.name: logs / f"{stage.name}.log" for stage in stages}
    ended: dict[str, tuple[int | None, float]] = {}  # the exit status and the seconds
    with ExitStack() as stack:
        running = {
            stage.name: stack.enter_context(_started(stage, outputs[stage.name], environment)) for stage in stages
        }
        while len(ended) < len(stages) and time.monotonic() < start + limit:
            time.sleep(POLL_SECONDS)
            for name, process in running.items():
                if process.poll() is not None:
                    ended.setdefault(name, (process.returncode, time.monotonic() - start))
    return [_result(stage, *ended.get(stage.name, (None, limit)), outputs[stage.name]) for stage in stages]


@contextmanager
def _started(stage: Stage, output: Path, environment: Mapping[str, str]) -> Iterator[subprocess.Popen]:
    """Starts a stage in a process group of its own. The whole group ends with the context, so that the GPU is free."""
    with output.open("wb") as file:
        process = subprocess.Popen(
            stage.command,
            cwd=stage.folder,
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        try:
            if process.poll() is None:
                process.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # A process that hangs in a GPU's driver may outlive SIGKILL.
            process.wait(GRACE_SECONDS)


def _result(stage: Stage, exit_status: int | None, seconds: float, output: Path) -> Result:
    """Judges a stage. An `exit_status` of None means that it was stopped at its limit."""
    lines = output.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-OUTPUT_LINES:]
    checks = stage.read_checks()
    result = {"name": stage.name, "status": FAILED, "seconds": seconds, "checks": checks, "output": lines}
    num_failed = sum(not check["passed"] for check in checks)
    if exit_status is None:
        return result | {"status": TIMED_OUT, "reason": "give it more with --minutes, or run it alone with --stage"}
    if exit_status < 0:
        return result | {"reason": f"it was ended by signal {-exit_status} ({signal.strsignal(-exit_status)})"}
    if exit_status > 0:
        return result | {"reason": lines[-1] if lines else f"it exited with status {exit_status}"}
    if num_failed:
        return result | {"reason": f"{num_failed} of its {len(checks)} checks failed"}
    return result | {"status": PASSED}
