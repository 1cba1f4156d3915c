"""What both command lines share: plain output, progress with time left, and errors without a traceback.

This module imports neither torch nor transformers, so that bad input can be reported before they load.
"""

import logging
import os
import re
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from spec_common.errors import InputError

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out what a terminal would obey, such as an escape code in a user's data."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class PlainConsole(Console):
    """A user's text stays text: its brackets are no markup, and its escape codes are shown."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


out, log = PlainConsole(), PlainConsole(stderr=True)


class Advance(Protocol):
    def __call__(self, amount: int = 1, note: str = "") -> None: ...


@contextmanager
def progress(title: str, total: int) -> Iterator[Advance]:
    """A bar on a terminal; in a log file, a line a minute."""
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    texts = [TextColumn(text, markup=False) for text in ("{task.description:<16}", "{task.fields[note]}")]
    with Progress(texts[0], *columns, texts[1], console=log, speed_estimate_period=180) as bar:
        task_id, last_line = bar.add_task(printable(title), total=total, note=""), time.monotonic()

        def advance(amount: int = 1, note: str = "") -> None:
            nonlocal last_line
            bar.update(task_id, advance=amount, note=printable(note))
            if not log.is_terminal and time.monotonic() - last_line > 60:
                task, last_line = bar.tasks[0], time.monotonic()
                left = timedelta(seconds=task.time_remaining or 0)
                log.print(f"{title}: {task.completed:.0f} of {total}, {left} left  {note}")

        yield advance


def explain(error: BaseException) -> str | None:
    """What a user can do about it. None for a fault of ours, which deserves its traceback."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error}. Check the path, its permissions and the free space, then run this again."
    torch = sys.modules.get("torch")
    if torch and isinstance(error, torch.OutOfMemoryError):
        return "the GPU ran out of memory. Free it of other jobs. For `fit`, --dry-run says what to change."
    return None


def print_last_words(text: str) -> None:
    """Prints why the process is about to exit, from any thread, and keeps progress bars from drawing over it."""
    log.show_cursor()  # a progress bar hides it
    log.quiet = True
    # While a bar is drawn, sys.stderr leads back into `log`, which is now quiet. `log.file` is the real stream.
    print(printable(text), file=log.file, flush=True)


class _PrintableRecord(logging.LogRecord):
    """A log record spells out control characters in its message and in its traceback."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.exc_info:
            self.exc_text = printable(logging.Formatter().formatException(self.exc_info))

    def getMessage(self) -> str:
        return printable(super().getMessage())


@contextmanager
def _printable_diagnostics() -> Iterator[None]:
    """Spells out control characters in warnings and log records, in which any library may quote a user's text."""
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
    if transformers := sys.modules.get("transformers"):
        transformers.utils.logging.disable_progress_bar()
    else:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def run_command(main: Callable[[list[str]], None]) -> None:
    _hide_loading_bars()
    # A command also shows the runtime's notes, such as which forward path a model takes.
    runtime_logger = logging.getLogger("decode")
    runtime_logger.setLevel(logging.INFO)
    runtime_logger.addHandler(logging.StreamHandler())
    try:
        with _printable_diagnostics():
            main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        cause = explain(error)
        message = traceback.format_exc().rstrip() if cause is None else f"error: {cause}"
        sys.exit(printable(message))
