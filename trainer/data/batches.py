"""Batches of a fixed token count, planned for the whole run so that a step number names its data."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.data.shards import Sample
from trainer.recipe import TrainConfig

# Samples are sorted by length within pools of about this many batches: little padding, and still a shuffle.
POOL_BATCHES = 24
# About how often a head runs again on a label. Fixed, so that its batches are the same alone and beside others.
LATER_DEPTHS = 4


@dataclass
class Chains:
    """Where drafts begin: at every `stride`-th label of the batch, from the one numbered `first`."""

    first: int
    stride: int
    anchors: Tensor  # [B, A]: for each, the row t whose token t + 2 is that label; padded with 0
    rows: Tensor  # [N]: the real anchors among the B * A


@dataclass
class TrainBatch:
    keys: list[bytes]
    lengths: list[int]
    tokens: Tensor  # [B, T], padded on the right
    labels: Tensor  # [R, 2]: the sample and position of each token to be learnt, in order
    streaks: Tensor  # [R]: how many labels in a row end at this one, which is the deepest chain to reach it
    chains: dict[int, Chains]  # by stride


def collate(indices: list[int], samples: Sequence[Sample], strides: Iterable[int] = (1,), turn: int = 0) -> TrainBatch:
    """`turn` moves the chains of a stride on, so that a sample's labels all come to begin one."""
    chosen = [samples[index] for index in indices]
    supervised = pad_sequence([sample.supervised for sample in chosen], batch_first=True)
    supervised[:, :2] = False  # the first token that a head can be asked for is the third
    labels, places = supervised.nonzero(), torch.arange(supervised.shape[1])
    streaks = places - torch.where(supervised, -1, places).cummax(dim=1).values

    def chains(stride: int) -> Chains:
        owners, positions = labels[turn % stride :: stride].T
        counts = owners.bincount(minlength=len(chosen))
        real = torch.arange(max(1, int(counts.max()))) < counts[:, None]
        anchors = torch.zeros_like(real, dtype=torch.int64).masked_scatter_(real, positions - 2)
        return Chains(turn % stride, stride, anchors, real.flatten().nonzero()[:, 0])

    return TrainBatch(
        [sample.key for sample in chosen],
        [len(sample.tokens) for sample in chosen],
        pad_sequence([sample.tokens for sample in chosen], batch_first=True).long(),
        labels,
        streaks[supervised],
        {stride: chains(stride) for stride in strides},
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
        return len(batch) * (lengths[batch[0]] + LATER_DEPTHS * max(labels[i] for i in batch))

    # The batch that needs most memory goes first, so that a run that cannot fit says so at once.
    worst = plan.index(max(plan, key=head_rows))
    return [plan.pop(worst), *plan]
