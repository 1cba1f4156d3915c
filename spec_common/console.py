"""Gives all commands their plain output, progress bars, and errors without a traceback.

This module imports neither torch nor transformers, so that bad input can be reported before they load.
"""

import logging
import os
import re
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from spec_common.errors import InputError

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
PROGRESS_LOG_SECONDS = 60  # between two lines of progress, when the output is not a terminal
SPEED_WINDOW_SECONDS = 180  # The time left is estimated from the speed over this period.
WIDTH_IN_A_FILE = 1000  # columns, so that no name in a table is folded
EXIT_INTERRUPTED = 130


def printable(text: str) -> str:
    """Escapes the characters that a terminal would act on, such as an escape code in a user's data."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class PlainConsole(Console):
    """Prints text literally: brackets are not read as markup, and control characters are escaped."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


out = PlainConsole()
log = PlainConsole(stderr=True)


def print_report(*parts: RenderableType) -> None:
    """Prints a command's tables and text. Only a terminal limits their width."""
    width = out.width
    try:
        out.width = width if out.is_terminal else WIDTH_IN_A_FILE
        for part in parts:
            out.print(part)
    finally:
        out.width = width


def log_counts(counts: Mapping[str, int]) -> None:
    """Prints a line for each count that is above zero, such as "Rows cut at data.max_length: 3"."""
    for label, count in counts.items():
        if count > 0:
            log.print(f"{label[0].upper()}{label[1:]}: {count:,}")


class Advance(Protocol):
    """Moves a progress bar on by `amount`, and shows `note` beside it."""

    def __call__(self, amount: int = 1, note: str = "") -> None: ...


@dataclass
class RunClock:
    """Lets a progress bar show the time left for a whole run, of which it is one phase."""

    deadline: float | None = None  # by `time.monotonic`, if the run is sized to end then
    later_seconds: float | None = None  # otherwise, an estimate for the phases after this one

    def reset(self) -> None:
        self.deadline = None
        self.later_seconds = None

    def describe(self, phase_seconds: float | None) -> str:
        if self.deadline is not None:
            seconds = max(self.deadline - time.monotonic(), phase_seconds or 0)
        elif self.later_seconds is not None and phase_seconds is not None:
            seconds = phase_seconds + self.later_seconds
        else:
            return ""
        return f"(run: about {timedelta(seconds=round(seconds))})  "


run_clock = RunClock()


@contextmanager
def progress(title: str, total: int) -> Iterator[Advance]:
    """Shows a progress bar on a terminal. In a log file, it prints a line every minute."""
    columns = (
        TextColumn("{task.description:<18}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=log, speed_estimate_period=SPEED_WINDOW_SECONDS) as bar:
        task_id = bar.add_task(printable(title), total=total, note="")
        last_logged = time.monotonic()

        def advance(amount: int = 1, note: str = "") -> None:
            nonlocal last_logged
            note = run_clock.describe(bar.tasks[0].time_remaining) + note
            bar.update(task_id, advance=amount, note=printable(note))
            if not log.is_terminal and time.monotonic() - last_logged > PROGRESS_LOG_SECONDS:
                last_logged = time.monotonic()
                task = bar.tasks[0]
                seconds = task.time_remaining  # It is unknown until the bar has moved twice.
                time_left = "" if seconds is None else f", {timedelta(seconds=seconds)} left"
                log.print(f"{title}: {task.completed:.0f} of {total}{time_left}  {note}")

        yield advance


def explain(error: BaseException) -> str | None:
    """Returns a message for an error that the user can fix, or None for a bug, which needs its traceback."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error}. Check the path, its permissions and the free space, then run this again."
    torch = sys.modules.get("torch")
    if torch and isinstance(error, torch.OutOfMemoryError):
        return "the GPU ran out of memory. Stop other jobs on it. For `fit`, --dry-run says what to change."
    return None


def print_exit_message(text: str) -> None:
    """Prints why the process is about to exit, from any thread, and keeps progress bars from drawing over it."""
    log.show_cursor()  # A progress bar hides it.
    log.quiet = True
    # While a bar is drawn, sys.stderr leads back into `log`, which is now quiet. `log.file` is the real stream.
    print(printable(text), file=log.file, flush=True)


class _PrintableRecord(logging.LogRecord):
    """Escapes control characters in its message and in its traceback."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.exc_info:
            self.exc_text = printable(logging.Formatter().formatException(self.exc_info))

    def getMessage(self) -> str:
        return printable(super().getMessage())


@contextmanager
def _printable_diagnostics() -> Iterator[None]:
    """Escapes control characters in warnings and log records, in which any library may quote a user's text."""
    format_warning = warnings.formatwarning
    record_factory = logging.getLogRecordFactory()
    warnings.formatwarning = lambda *args, **kwargs: printable(format_warning(*args, **kwargs))
    logging.setLogRecordFactory(_PrintableRecord)
    try:
        yield
    finally:
        warnings.formatwarning = format_warning
        logging.setLogRecordFactory(record_factory)


def _hide_loading_bars() -> None:
    """Turns off the progress bars of transformers, without importing it for that."""
    transformers = sys.modules.get("transformers")
    if transformers:
        transformers.utils.logging.disable_progress_bar()
    else:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def run_command(main: Callable[[list[str]], None]) -> None:
    """Runs `main` on the process's arguments, and turns an error into a message and an exit status."""
    _hide_loading_bars()
    # A command also shows the runtime's notes, such as which forward path a model takes.
    runtime_logger = logging.getLogger("decode")
    runtime_logger.setLevel(logging.INFO)
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.levelno > logging.INFO or not log.quiet)  # Only rank 0 gives notes.
    runtime_logger.addHandler(handler)
    try:
        with _printable_diagnostics():
            main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except Exception as error:
        cause = explain(error)
        message = traceback.format_exc().rstrip() if cause is None else f"error: {cause}"
        sys.exit(printable(message))
