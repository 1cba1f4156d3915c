"""Tests how samples are packed into batches and shared among ranks."""

from hypothesis import given
from hypothesis import strategies as st

from trainer.config.schema import TrainConfig
from trainer.data.collate import FILLER
from trainer.data.sampler import plan_steps, rank_batches
from trainer.data.shards import Sample
from trainer.distributed.collectives import Ranks

SIZES = st.lists(st.tuples(st.integers(2, 25), st.integers(1, 25)), min_size=1, max_size=60)


def planned(sizes, **config):
    return plan_steps(list(map(sum, sizes)), [reply for _, reply in sizes], TrainConfig(epochs=2, **config), seed=0)


@given(SIZES, st.integers(50, 120))
def test_batches_hold_each_sample_once_an_epoch_and_the_largest_comes_first(sizes, batch_tokens):
    batches = [batch for step in planned(sizes, batch_tokens=batch_tokens, accumulate=3) for batch in step]
    assert sorted(index for batch in batches for index in batch) == sorted([*range(len(sizes))] * 2)
    assert all(sum(sum(sizes[i]) for i in batch) <= batch_tokens for batch in batches)
    rows = [sum(sum(sizes[i]) + 4 * sizes[i][1] for i in batch) for batch in batches]
    assert rows[0] == max(rows)


@given(SIZES, st.integers(1, 4), st.integers(1, 5))
def test_ranks_share_a_step_with_no_repeat_and_no_gap(sizes, accumulate, count):
    samples = [Sample.of([n + 1] * sum(size), [False] * size[0] + [True] * size[1]) for n, size in enumerate(sizes)]
    steps, per_step = planned(sizes, batch_tokens=90, accumulate=accumulate), -(-accumulate // count)
    last = len(steps) - 1
    shares = [list(rank_batches(steps, last, samples, [1], Ranks(rank, count), per_step)) for rank in range(count)]
    assert {len(share) for share in shares} == {per_step}

    batches, expected = [batch for share in shares for batch in share], [i for batch in steps[last] for i in batch]
    keys = [key for batch in batches for key in batch.keys if key != FILLER.key]
    assert sorted(keys) == sorted(samples[i].key for i in expected)
    assert all(len(batch.tokens) < 90 for batch in batches)
    assert {len(batch.step_labels.tokens) for batch in batches} == {sum(sizes[i][1] for i in expected)}
