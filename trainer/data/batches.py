"""Batches of a fixed token count, planned for the whole run so that a step number names its data."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.data.shards import Sample
from trainer.recipe import TrainConfig

# Samples are sorted by length within pools of about this many batches: little padding, and still a shuffle.
POOL_BATCHES = 24


@dataclass
class TrainBatch:
    keys: list[bytes]
    lengths: list[int]
    tokens: Tensor  # [B, T], padded on the right
    anchors: Tensor  # [B, A]: the rows t, ascending, whose token t + 2 is a label; padded with 0
    rows: Tensor  # [R]: the real anchors among the B * A
    streaks: Tensor  # [R]: how many labels in a row end at this one, which is the deepest chain to reach it


def collate(indices: list[int], samples: Sequence[Sample]) -> TrainBatch:
    chosen = [samples[index] for index in indices]
    labels = pad_sequence([sample.supervised for sample in chosen], batch_first=True)[:, 2:]
    counts, places = labels.sum(dim=1), torch.arange(labels.shape[1])
    streaks = places - torch.where(labels, -1, places).cummax(dim=1).values
    real = torch.arange(max(1, int(counts.max()))) < counts[:, None]
    return TrainBatch(
        [sample.key for sample in chosen],
        [len(sample.tokens) for sample in chosen],
        pad_sequence([sample.tokens for sample in chosen], batch_first=True).long(),
        torch.zeros_like(real, dtype=torch.int64).masked_scatter_(real, labels.nonzero()[:, 1]),
        real.flatten().nonzero()[:, 0],
        streaks[labels],
    )


def plan_batches(samples: Sequence[Sample], config: TrainConfig, seed: int) -> list[list[int]]:
    """Every sample once an epoch, in batches that hold at most `batch_tokens` with their padding."""
    lengths, labels = [len(s.tokens) for s in samples], [int(s.supervised.sum()) for s in samples]
    generator, batch_tokens, plan = random.Random(seed), config.batch_tokens, []
    pool_size = max(1, POOL_BATCHES * batch_tokens * len(lengths) // sum(lengths))
    for _ in range(config.epochs):
        order = generator.sample(range(len(lengths)), len(lengths))
        batches: list[list[int]] = []
        for start in range(0, len(order), pool_size):
            pool = sorted(order[start : start + pool_size], key=lengths.__getitem__, reverse=True)
            while pool:
                size = max(1, batch_tokens // lengths[pool[0]])
                batches.append(pool[:size])
                del pool[:size]
        plan += generator.sample(batches, len(batches))

    def head_rows(batch: list[int]) -> int:
        return len(batch) * (lengths[batch[0]] + (config.depth - 1) * max(labels[i] for i in batch))

    # The batch that needs most memory goes first, so that a run that cannot fit says so at once.
    worst = plan.index(max(plan, key=head_rows))
    return [plan.pop(worst), *plan]
