"""Holds an engine's thread between iterations, so that tests of concurrency need no clock."""

import time
from contextlib import contextmanager
from threading import Semaphore

PATIENCE = 60  # seconds, after which a wait counts as hung


@contextmanager
def gated(engine):
    """Lets the engine run one iteration for each `release` of the semaphore, and freely after the block."""
    iterations = Semaphore(0)
    step = engine.step

    def held():
        assert iterations.acquire(timeout=PATIENCE)
        return step()

    engine.step = held
    try:
        yield iterations
    finally:
        del engine.step
        iterations.release()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def is_empty(engine):
    return not engine.busy and engine.cache.pool.free == engine.cache.pool.capacity
