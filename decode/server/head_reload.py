"""Loads a head on SIGHUP, or when one appears at a watched path, while the server goes on answering."""

import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Thread

from decode.server.metrics import Metrics
from spec_common.console import explain

WATCH_SECONDS = 0.25

logger = logging.getLogger(__name__)


@contextmanager
def reloading_on_sighup(load_head: Callable[[], None], metrics: Metrics) -> Iterator[None]:
    """Calls `load_head` on a thread of its own, once for each signal. Enter this on the main thread."""
    is_wanted: SimpleQueue[bool] = SimpleQueue()  # Unlike anything with a lock, it is safe in a signal handler.

    def run() -> None:
        while is_wanted.get():
            _try_loading(load_head, metrics)

    thread = Thread(target=run, name="headstart-reload", daemon=True)
    thread.start()
    previous_handler = signal.signal(signal.SIGHUP, lambda *_: is_wanted.put(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
        is_wanted.put(False)
        thread.join()  # A thread that is inside torch when Python ends aborts the process.


@contextmanager
def watching_head(path: Path, load_head: Callable[[str], None], metrics: Metrics) -> Iterator[None]:
    """Loads the head at `path` if there is one. A thread then loads each that takes its place, trying each once."""
    tried = None
    closing = Event()

    def load_if_new() -> None:
        nonlocal tried
        try:
            folder = os.path.realpath(path, strict=True)  # The link may move on while the files are being read.
            status = os.stat(folder)
        except OSError:
            return
        version = folder, status.st_ino, status.st_mtime_ns
        if version != tried:
            tried = version
            _try_loading(partial(load_head, folder), metrics)

    def run() -> None:
        while not closing.wait(WATCH_SECONDS):
            load_if_new()

    load_if_new()
    if tried is None:
        logger.info("There is no head at %s yet. One that appears there will be loaded.", path)
    thread = Thread(target=run, name="headstart-watch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        closing.set()
        thread.join()


def _try_loading(load_head: Callable[[], None], metrics: Metrics) -> None:
    try:
        load_head()
    except Exception as error:
        cause = explain(error)
        logger.error("The head was not replaced. %s", cause or "This is a bug.", exc_info=cause is None)
        metrics.head_loads.labels("failed").inc()
    else:
        metrics.head_loads.labels("succeeded").inc()
