"""Holds an engine's thread between iterations, so that tests of concurrency need no clock."""

import time
from contextlib import contextmanager
from threading import Semaphore

PATIENCE = 60  # seconds, after which a wait counts as hung


class Gate(Semaphore):
    """Lets the engine run one iteration for each `release`."""

    def __init__(self):
        super().__init__(0)
        self.num_reached = 0

    def run_first(self, count):
        """Lets the engine run its first iterations, and waits until it stands before the next."""
        self.release(count)
        until(lambda: self.num_reached > count)


@contextmanager
def gated(engine):
    """Holds the engine at a `Gate`, and lets it run freely after the block."""
    gate = Gate()
    step = engine.step

    def held():
        if not engine.busy:  # This step follows a cancellation, which may be an earlier test's.
            return step()
        gate.num_reached += 1
        assert gate.acquire(timeout=PATIENCE)
        return step()

    engine.step = held
    try:
        yield gate
    finally:
        del engine.step
        gate.release()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def is_empty(engine):
    return not engine.busy and engine.cache.pool.free == engine.cache.pool.capacity
