"""Holds helpers for tests that drive an engine."""

import random

from decode.engine.draft_size.policy import DraftSizePolicy


class Erratic(DraftSizePolicy):
    """Chooses draft sizes at random, and often pauses speculation."""

    def __init__(self, size, seed):
        super().__init__(size)
        self.random = random.Random(seed)

    def choose(self, batch_size):
        return self.random.choice([1, 1, min(2, self.size), self.size, self.size])


def assert_no_page_leaks(engine):
    pool = engine.cache.pool
    assert sorted([*pool.empty, *pool.idle]) == list(range(1, pool.capacity + 1)) and not pool.holders
    assert set(pool.idle) == set(pool.keys) == set(pool.by_key.values())
