"""Reads the head again on SIGHUP, while the server goes on answering."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread

from decode.server.metrics import Metrics
from spec_common.console import explain

logger = logging.getLogger(__name__)


@contextmanager
def reloading_on_sighup(load_head: Callable[[], None], metrics: Metrics) -> Iterator[None]:
    """Calls `load_head` on a thread of its own, once for each signal. Enter this on the main thread."""
    if not hasattr(signal, "SIGHUP"):  # Windows has none.
        yield
        return
    is_wanted: SimpleQueue[bool] = SimpleQueue()  # Unlike anything with a lock, it is safe in a signal handler.

    def run() -> None:
        while is_wanted.get():
            metrics.head_loads.labels("succeeded" if _try_loading(load_head) else "failed").inc()

    Thread(target=run, name="headstart-reload", daemon=True).start()
    previous_handler = signal.signal(signal.SIGHUP, lambda *_: is_wanted.put(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
        is_wanted.put(False)


def _try_loading(load_head: Callable[[], None]) -> bool:
    try:
        load_head()
    except Exception as error:
        cause = explain(error)
        logger.error("The head was not replaced. %s", cause or "This is a bug.", exc_info=cause is None)
        return False
    return True
