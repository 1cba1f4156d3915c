"""Plans which samples each training step uses. The recipe alone decides that, and ranks only share the work.

A step's number therefore determines its data. So the same samples train the same head on any number of devices, up to
rounding.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, count, islice

from trainer.config.schema import TrainConfig
from trainer.data.collate import FILLER, TrainBatch, collate, find_labels
from trainer.data.shards import Sample
from trainer.distributed.collectives import Ranks

Step = list[list[int]]  # its batches, as indices of samples
# A sample goes into the first of the last few batches that has room. This many fill well, and keep the order random.
OPEN_BATCHES = 16
# A head runs about this many more times on each label. It is a constant, so that a head gets the same batches whether
# it trains alone or beside others.
LATER_DEPTHS = 4


def plan_steps(
    lengths: Sequence[int], labels: Sequence[int], config: TrainConfig, seed: int, num_steps: int | None = None
) -> list[Step]:
    """Returns steps that use every sample once an epoch, in batches of at most `batch_tokens` tokens.

    There are `num_steps` of them, or else as many as the config's epochs take.
    """
    generator = random.Random(seed)

    def epoch() -> list[list[int]]:
        return pack(generator.sample(range(len(lengths)), len(lengths)), lengths, config.batch_tokens)

    if num_steps is None:
        batches = [batch for _ in range(config.epochs or 1) for batch in epoch()]
    else:
        endless = (batch for _ in count() for batch in epoch())
        batches = list(islice(endless, num_steps * config.accumulate))
    # The batch that needs the most memory goes first, so that a run that does not fit fails at once.
    costs = [sum(lengths[index] + LATER_DEPTHS * labels[index] for index in batch) for batch in batches]
    largest = costs.index(max(costs))
    batches.insert(0, batches.pop(largest))
    return [batches[start : start + config.accumulate] for start in range(0, len(batches), config.accumulate)]


def pack(order: Iterable[int], lengths: Sequence[int], batch_tokens: int) -> list[list[int]]:
    """Packs the samples into batches by first fit."""
    batches: list[list[int]] = []
    free_tokens: list[int] = []
    for index in order:
        still_open = range(max(0, len(batches) - OPEN_BATCHES), len(batches))
        chosen = next((number for number in still_open if lengths[index] <= free_tokens[number]), len(batches))
        if chosen == len(batches):
            batches.append([])
            free_tokens.append(batch_tokens)
        batches[chosen].append(index)
        free_tokens[chosen] -= lengths[index]
    return batches


def _split_into(step: Sequence[list[Sample]], wanted: int) -> list[list[Sample]]:
    """Halves the largest batches until there are `wanted`, keeping the samples' order. The last ones may be empty."""
    batches = list(step)
    while len(batches) < wanted:
        divisible = [number for number, batch in enumerate(batches) if len(batch) > 1]
        if not divisible:
            return batches + [[]] * (wanted - len(batches))
        sizes = [sum(len(sample.tokens) for sample in batch) for batch in batches]
        largest = max(divisible, key=sizes.__getitem__)
        batches[largest : largest + 1] = _halve(batches[largest])
    return batches


def _halve(batch: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Cuts a batch where its two parts are closest in tokens."""
    ends = list(accumulate(len(sample.tokens) for sample in batch))
    middle = min(range(1, len(batch)), key=lambda cut: abs(2 * ends[cut - 1] - ends[-1]))
    return batch[:middle], batch[middle:]


def rank_batches(
    steps: Sequence[Step], start: int, samples: Sequence[Sample], strides: Iterable[int], ranks: Ranks, per_step: int
) -> Iterator[TrainBatch]:
    """Yields this rank's batches, `per_step` of them for each step from `start` on."""
    for number in range(start, len(steps)):
        planned = [[samples[index] for index in batch] for batch in steps[number]]
        batches = _split_into(planned, per_step * ranks.count)
        # The chains of a stride shift by one label with each step, so that every label gets to begin one.
        step_labels, _ = find_labels([sample for batch in batches for sample in batch], number)
        label_counts = [sum(int(sample.is_label.sum()) for sample in batch) for batch in batches]
        labels_before = [0, *accumulate(label_counts)]
        for index in ranks.share(range(len(batches))):
            yield collate(batches[index] or [FILLER], strides, number - labels_before[index], step_labels)
