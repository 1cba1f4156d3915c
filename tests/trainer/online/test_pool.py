"""Tests which requests are held out, and which are trained on."""

from collections import Counter

import torch

from trainer.config.learn_config import LearnConfig
from trainer.online.pool import RequestPool, ServedRequest

CONFIG = LearnConfig(passes=4, recent=16, reservoir=64, held_out=8)
LENGTH = 10


def request(number, reply=0):
    return ServedRequest(torch.tensor([number] * 5 + [reply] * 5, dtype=torch.int32), 5, {})


def numbers(requests):
    return [int(each.tokens[0]) for each in requests]


def train_until_done(pool):
    drawn = []
    while pool.tokens_due > 0:
        batch = pool.draw_batch(4 * LENGTH + 5)
        assert len(batch) == 4
        drawn += numbers(batch)
    return drawn


def test_no_held_out_prompt_has_been_trained_on_even_if_it_comes_again():
    pool = RequestPool(CONFIG, seed=0)
    trained = set()
    for number in range(200):
        pool.add(request(number))
        pool.add(request(number // 2, reply=number + 1))
        trained.update(train_until_done(pool))
        assert not trained & set(numbers(pool.held_out))
    assert numbers(pool.held_out) == list(range(192, 200))
    assert trained == set(range(192))


def test_each_request_earns_its_passes_and_old_requests_get_their_share():
    pool = RequestPool(CONFIG, seed=0)
    is_old = Counter()
    for number in range(1008):
        pool.add(request(number))
        is_old.update(drawn < number - 8 - 16 for drawn in train_until_done(pool))
    assert is_old.total() == 4 * 1000
    assert 0.2 < is_old[True] / is_old.total() < 0.27
    assert 350 < sum(numbers(pool.reservoir)) / 64 < 650  # It is an even sample of all.


def test_a_backlog_is_spread_over_the_reservoir_and_not_repeated_on_the_newest():
    pool = RequestPool(CONFIG, seed=0)
    for number in range(5000):
        pool.add(request(number))
    drawn = Counter(train_until_done(pool))
    assert drawn.total() == 4 * (16 + 64)
    assert len(drawn) > 60


def test_a_restored_pool_draws_the_same_batches():
    pool = RequestPool(CONFIG, seed=0)
    for number in range(100):
        pool.add(request(number))
    pool.draw_batch(4 * LENGTH)
    restored = RequestPool(CONFIG, seed=1)
    restored.restore(pool.state())
    for each in (pool, restored):
        each.add(request(3))
        each.add(request(100))
    assert numbers(restored.held_out) == numbers(pool.held_out)
    assert train_until_done(restored) == train_until_done(pool)


def test_a_learner_that_never_catches_up_still_trains_mostly_on_new_requests():
    pool = RequestPool(CONFIG, seed=0)
    is_new = Counter()
    for number in range(2000):
        pool.add(request(number))
        if number > 1000 and number % 8 == 0:
            is_new.update(drawn > number - 8 - 16 for drawn in numbers(pool.draw_batch(4 * LENGTH)))
    assert is_new[True] / is_new.total() > 0.7
