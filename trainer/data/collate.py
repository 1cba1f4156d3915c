"""Packs samples end to end into a batch, with no padding. Row t of a sample pairs its token t with token t + 1.

A batch has R rows and M labels. A chain is a run of draft steps that is unrolled from one label; there are N of them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spec_kernels.training.varlen_attention import VarlenMetadata
from trainer.data.shards import FIRST_LABEL, Sample

# A rank with no sample of its own must still take part in the step.
FILLER = Sample.of([0] * (FIRST_LABEL + 1), [False] * (FIRST_LABEL + 1))


@dataclass
class Labels:
    """Holds the M tokens that are learnt, in order. If there are none, it holds one that no chain reaches."""

    tokens: Tensor  # [M]
    run_lengths: Tensor  # [M]: how many labels in a row end at this one, which is the deepest chain to reach it
    chain_offset: int  # with a stride, chains begin at the labels whose number leaves the same remainder as this

    def chain_starts(self, stride: int) -> Tensor:
        """Returns the first label [N] of each chain. There is always one, even if it lies past the end."""
        first = self.chain_offset % stride
        return torch.arange(first, max(len(self.tokens), first + 1), stride, device=self.tokens.device)


@dataclass
class TrainBatch:
    """Holds the packed samples of one forward pass."""

    keys: list[bytes]  # of its samples
    tokens: Tensor  # [R]
    next_tokens: Tensor  # [R]
    texts: VarlenMetadata
    labels: Labels
    label_rows: Tensor  # [M]: the rows whose next token they are
    chains: dict[int, VarlenMetadata]  # by stride
    step_labels: Labels  # of all batches of the step, on all ranks: the loss is a mean over those


def find_labels(samples: Sequence[Sample], chain_offset: int) -> tuple[Labels, Tensor]:
    """Returns the samples' labels, and the rows [M] whose next token they are."""
    is_label = torch.cat([sample.is_label[1:] for sample in samples])
    all_rows = torch.arange(len(is_label))
    last_unlabelled_row = torch.where(is_label, -1, all_rows).cummax(dim=0).values
    run_lengths = all_rows - last_unlabelled_row
    rows = all_rows[is_label] if is_label.any() else all_rows[:1]
    next_tokens = torch.cat([sample.tokens[1:] for sample in samples])
    return Labels(next_tokens[rows].long(), run_lengths[rows], chain_offset), rows


def collate(
    samples: Sequence[Sample], strides: Iterable[int] = (1,), chain_offset: int = 0, step_labels: Labels | None = None
) -> TrainBatch:
    """Builds a batch with chains for each of `strides`. `chain_offset` shifts the labels at which they begin."""
    texts = VarlenMetadata.causal([len(sample.tokens) - 1 for sample in samples], torch.device("cpu"))
    labels, rows = find_labels(samples, chain_offset)
    sample_of_row = torch.arange(len(samples)).repeat_interleave(torch.tensor(texts.rows))

    def chains(stride: int) -> VarlenMetadata:
        first_labels = labels.chain_starts(stride).clamp(max=len(rows) - 1)
        anchors = (rows[first_labels] - 1).clamp(min=0)
        counts = sample_of_row[anchors].bincount(minlength=len(samples))
        return VarlenMetadata(texts.rows, counts.tolist(), texts.starts[anchors], anchors)

    return TrainBatch(
        keys=[sample.key for sample in samples],
        tokens=torch.cat([sample.tokens[:-1] for sample in samples]).long(),
        next_tokens=torch.cat([sample.tokens[1:] for sample in samples]).long(),
        texts=texts,
        labels=labels,
        label_rows=rows,
        chains={stride: chains(stride) for stride in strides},
        step_labels=step_labels or labels,
    )
