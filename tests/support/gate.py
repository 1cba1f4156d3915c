"""Holds an engine's thread between turns, so that tests of concurrency need no clock."""

import time
from contextlib import contextmanager
from threading import Semaphore

PATIENCE = 60  # seconds, after which a wait counts as hung


@contextmanager
def gated(engine):
    """The engine takes a turn for each `release` of the semaphore, and runs freely after the block."""
    turns, advance = Semaphore(0), engine.step

    def held():
        assert turns.acquire(timeout=PATIENCE)
        return advance()

    engine.step = held
    try:
        yield turns
    finally:
        del engine.step
        turns.release()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def is_empty(engine):
    return not engine.busy and engine.cache.pool.free == engine.cache.pool.capacity
