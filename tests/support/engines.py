"""Holds helpers for tests that drive an engine."""

import random
from unittest import mock

from decode.engine.draft_size.budget import DraftOutcome
from decode.engine.draft_size.policy import AdaptiveDraftSize, DraftSizePolicy
from tests.support import drafting


class Erratic(DraftSizePolicy):
    """Chooses draft sizes at random, and often pauses speculation."""

    def __init__(self, size, seed):
        super().__init__(size)
        self.random = random.Random(seed)

    def choose(self, batch_size):
        return self.random.choice([1, 1, min(2, self.size), self.size, self.size])

    def sizes_for(self, batch_size):
        return sorted({1, min(2, self.size), self.size})


class ErraticBudget(AdaptiveDraftSize):
    """Shares a budget of a random size out over the batch, and often pauses speculation."""

    def __init__(self, size, seed):
        super().__init__(size, pass_cost=float)
        self.random = random.Random(seed)

    def choose(self, batch_size):
        return self.random.choice([1, *self.sizes])


def without_room_for_added_drafts():
    """An engine built in this block has no window pages for a grammar's or a prediction's nodes, so it has few."""
    return mock.patch("decode.engine.runner.model_runner.MAX_ADDED_DRAFT_TOKENS", 0)


def assert_no_page_leaks(engine):
    pool = engine.cache.pool
    assert sorted([*pool.empty, *pool.idle]) == list(range(1, pool.capacity + 1)) and not pool.holders
    assert set(pool.idle) == set(pool.keys) == set(pool.by_key.values())


def outcomes(accepted_counts, num_verified, num_predicted=0.0, requests=None):
    """Describes a step in which each request verified a chain, and accepted this many tokens of it."""
    requests = requests or [drafting.request([0]) for _ in accepted_counts]
    pairs = zip(requests, accepted_counts, strict=True)
    return [DraftOutcome(request, num_verified, num_predicted, range(1, 1 + count)) for request, count in pairs]


def accepted_of_chain(length, probability, rng):
    count = 0
    while count < length and rng.random() < probability:
        count += 1
    return count
