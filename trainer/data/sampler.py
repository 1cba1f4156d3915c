"""Which samples each step learns from. The recipe alone decides that, and ranks only share the work.

So a step's number names its data, and a recipe trains the same head on any number of devices.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from trainer.config.schema import TrainConfig
from trainer.data.collate import FILLER, TrainBatch, collate, find_labels
from trainer.data.shards import Sample
from trainer.distributed.collectives import Ranks

Step = list[list[int]]  # its batches, as indices of samples
# How many batches a sample is tried in before the oldest is closed: enough to fill them, and still a shuffle.
OPEN_BATCHES = 16
# About how often a head runs again on a label. Fixed, so that its batches are the same alone and beside others.
LATER_DEPTHS = 4


def plan_steps(lengths: Sequence[int], labels: Sequence[int], config: TrainConfig, seed: int) -> list[Step]:
    """Every sample once an epoch, in batches of at most `batch_tokens`."""
    generator, batches = random.Random(seed), []
    for _ in range(config.epochs):
        batches += _pack(generator.sample(range(len(lengths)), len(lengths)), lengths, config.batch_tokens)
    # The batch that needs most memory goes first, so that a run that cannot fit says so at once.
    worst = max(range(len(batches)), key=lambda n: sum(lengths[i] + LATER_DEPTHS * labels[i] for i in batches[n]))
    batches.insert(0, batches.pop(worst))
    return [batches[start : start + config.accumulate] for start in range(0, len(batches), config.accumulate)]


def _pack(order: Iterable[int], lengths: Sequence[int], batch_tokens: int) -> list[list[int]]:
    batches: list[list[int]] = []
    room: list[int] = []
    for index in order:
        still_open = range(max(0, len(batches) - OPEN_BATCHES), len(batches))
        place = next((n for n in still_open if lengths[index] <= room[n]), len(batches))
        if place == len(batches):
            batches.append([])
            room.append(batch_tokens)
        batches[place].append(index)
        room[place] -= lengths[index]
    return batches


def divide(step: Sequence[list[Sample]], count: int) -> list[list[Sample]]:
    """The same samples in the same order, in `count` batches. The fullest are halved, and the last may be empty."""
    batches = list(step)
    while len(batches) < count:
        sizes = [list(accumulate(len(sample.tokens) for sample in batch)) for batch in batches]
        divisible = [n for n, batch in enumerate(batches) if len(batch) > 1]
        if not divisible:
            return batches + [[]] * (count - len(batches))
        n = max(divisible, key=lambda n: sizes[n][-1])
        middle = min(range(1, len(batches[n])), key=lambda cut: abs(2 * sizes[n][cut - 1] - sizes[n][-1]))
        batches[n : n + 1] = batches[n][:middle], batches[n][middle:]
    return batches


def rank_batches(
    steps: Sequence[Step], start: int, samples: Sequence[Sample], strides: Iterable[int], ranks: Ranks, per_step: int
) -> Iterator[TrainBatch]:
    """This rank's, `per_step` for each step from `start` on."""
    for number in range(start, len(steps)):
        batches = divide([[samples[index] for index in batch] for batch in steps[number]], per_step * ranks.count)
        # The chains of a stride move on with each step, so that a sample's labels all come to begin one.
        labels, _ = find_labels([sample for batch in batches for sample in batch], turn=number)
        before = [0, *accumulate(sum(int(sample.is_label.sum()) for sample in batch) for batch in batches)]
        for n in ranks.share(range(len(batches))):
            yield collate(batches[n] or [FILLER], strides, number - before[n], labels)
