"""The draft size follows the batch size and the acceptance. All timings are simulated."""

import random
from collections import Counter

import pytest

from decode import SamplingParams
from decode.drafters.head.configs import HeadDecodingConfig
from decode.engine.config import EngineConfig
from decode.engine.draft_size.cost_model import PassCost
from decode.engine.draft_size.policy import AdaptiveDraftSize
from decode.engine.engine import Engine
from tests.support import drafting, tiny
from tests.support.engines import accepted_of_chain, outcomes

SIZE = 8


def seconds(batch_size, size, knee=20):
    """Returns a step's time: reading the weights, arithmetic, and the drafter's passes."""
    return 0.02 * (1 + batch_size * size / knee + 0.08 * (size - 1).bit_length())


def first_guess(rows):
    return 24 + rows


def simulate(policy, batch_size, probability, steps, rng, knee=20):
    """Returns the speed-up over plain decoding and the sizes used, on a machine whose speed drifts."""
    tokens, time, drift, sizes = 0, 0.0, 1.0, Counter()
    requests = [drafting.request([0]) for _ in range(batch_size)]
    for _ in range(steps):
        size = policy.choose(batch_size)
        accepted = [accepted_of_chain(size - 1, probability, rng) for _ in requests]
        cost, drift = seconds(batch_size, size, knee), min(max(drift * rng.uniform(0.98, 1.02), 0.6), 1.6)
        policy.record(size, cost * drift * rng.uniform(0.9, 1.1), outcomes(accepted, size - 1, requests=requests))
        tokens, time = tokens + batch_size + sum(accepted), time + cost
        sizes[size] += 1
    return tokens / time * seconds(batch_size, 1, knee) / batch_size, sizes


@pytest.mark.parametrize("knee", [6, 20, 200])  # The policy's first guess is 24.
@pytest.mark.parametrize("probability", [0, 0.2, 0.5, 0.8])
@pytest.mark.parametrize("batch_size", [1, 4, 16, 32])
def test_it_is_never_slower_than_plain_and_near_the_best_fixed_size(batch_size, probability, knee):
    policy, rng = AdaptiveDraftSize(SIZE, first_guess), random.Random(0)
    speedup, _ = simulate(policy, batch_size, probability, 3000, rng, knee)
    plain = seconds(batch_size, 1, knee)
    best = max(sum(probability**n for n in range(s)) * plain / seconds(batch_size, s, knee) for s in policy.sizes)
    assert speedup > max(0.97, 0.9 * best)


def test_a_draft_comes_back_with_its_acceptance():
    policy, rng = AdaptiveDraftSize(SIZE, first_guess), random.Random(0)
    favourites = [simulate(policy, 1, probability, 600, rng)[1].most_common(1)[0][0] for probability in (0.9, 0, 0.9)]
    assert favourites == [SIZE, 1, SIZE]


def test_a_short_stretch_of_hard_text_does_not_leave_speculation_paused():
    policy, rng = AdaptiveDraftSize(SIZE, first_guess), random.Random(0)
    simulate(policy, 1, 0.55, 200, rng)
    assert simulate(policy, 1, 0, 80, rng)[1][1] > 10
    policy.record_catch_up(5 * seconds(1, 1))  # which puts off the next trial
    assert simulate(policy, 1, 0.55, 300, rng)[1][1] < 30


@pytest.mark.parametrize("index", range(4))
def test_one_slow_step_does_not_make_a_size_look_expensive(index):
    policy = AdaptiveDraftSize(SIZE, first_guess)
    for _ in range(3):
        policy.record(policy.sizes[index - 1], seconds(1, policy.sizes[index - 1]), outcomes([0], 0))
    before = policy._costs(1)
    policy.record(policy.sizes[index], 30 * seconds(1, SIZE), outcomes([0], 0))
    assert policy._costs(1) == before


def test_catching_up_is_paid_for_before_the_next_trial():
    policy, rng = AdaptiveDraftSize(SIZE, first_guess), random.Random(0)
    simulate(policy, 1, 0, 500, rng)
    policy.record_catch_up(5 * seconds(1, 1))
    assert set(simulate(policy, 1, 0, 300, rng)[1]) == {1} != set(simulate(policy, 1, 0, 600, rng)[1])


def test_the_draft_drops_to_none_under_load_and_returns_as_good(llama, monkeypatch):
    lone, crowd = SamplingParams(90, ignore_eos=True), SamplingParams(25, ignore_eos=True)
    prompts, params = [[5, 9]] + [[n] for n in range(20, 35)], [lone] + [crowd] * 15
    plain = tiny.decode(llama, None, prompts, params)
    monkeypatch.setattr(PassCost, "of", lambda target: lambda rows: max(1, rows / 8) ** 2)
    config = EngineConfig(adaptive_draft=True, overlap=True)  # as on a GPU
    engine = Engine(llama, tiny.Oracle(plain, 3), config)
    history = []
    record = engine.draft_size_policy.record

    def on_a_made_up_clock(size, _, drafts):
        history.append((len(drafts), size, 1 + len(drafts[0].accepted_ranks)))
        # Beyond a few requests, every draft token costs more than a plain one.
        record(size, 1 + 0.1 * size if len(drafts) < 4 else len(drafts) * size**2, drafts)

    monkeypatch.setattr(engine.draft_size_policy, "record", on_a_made_up_clock)
    requests = list(map(engine.request, prompts, params))
    engine.submit(requests[0])
    for _ in range(4):
        engine.step()
    for request in requests[1:]:
        engine.submit(request)
    while engine.busy:
        engine.step()

    assert [r.tokens for r in requests] == [r.tokens for r in plain]
    assert history[0] == history[-2] == (1, 4, 4)
    assert [size for batch_size, size, _ in history if batch_size > 8][-3:] == [1] * 3


def test_a_schedule_limits_the_draft_by_batch_size():
    scheduled = HeadDecodingConfig(speculative_model="head", draft_len_schedule={8: 2, 4: 4})
    assert [scheduled.draft_limit(size) for size in (1, 4, 5, 8, 9)] == [4, 4, 2, 2, 0]
    policy = AdaptiveDraftSize(
        SIZE, first_guess, HeadDecodingConfig(speculative_model="head", max_concurrency=2).draft_limit
    )
    assert policy.choose(2) > policy.choose(3) == 1


def test_a_pass_is_timed_until_it_is_compute_bound(llama, monkeypatch):
    monkeypatch.setattr("decode.engine.draft_size.cost_model._seconds", lambda runner, rows: max(rows, 8) / 1000)
    cost = PassCost.measure(llama)
    assert cost.rows == [1, 2, 3, 4, 6, 8, 12, 16, 24]
    assert [cost(rows) / cost(1) for rows in (7, 12, 320)] == pytest.approx([1, 1.5, 40])
