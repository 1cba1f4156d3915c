"""A batch: samples laid end to end, with no padding. Row t of a sample pairs its token t with token t + 1."""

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
    """The M tokens that are learnt, in order. With none, there is one that no chain reaches."""

    tokens: Tensor  # [M]
    streaks: Tensor  # [M]: how many labels in a row end at this one, which is the deepest chain to reach it
    turn: int  # with a stride, chains begin at the labels whose number leaves the same remainder as this

    def beginnings(self, stride: int) -> Tensor:
        """[N]: the first label of each chain. There is always one, if need be past the end."""
        first = self.turn % stride
        return torch.arange(first, max(len(self.tokens), first + 1), stride, device=self.tokens.device)


@dataclass
class TrainBatch:
    keys: list[bytes]  # of its samples
    tokens: Tensor  # [R]
    next_tokens: Tensor  # [R]
    texts: VarlenMetadata
    labels: Labels
    label_rows: Tensor  # [M]: the rows whose next token they are
    chains: dict[int, VarlenMetadata]  # by stride
    step_labels: Labels  # of all batches of the step, on all ranks: the loss is a mean over those


def find_labels(samples: Sequence[Sample], turn: int) -> tuple[Labels, Tensor]:
    """The labels, and their rows."""
    is_label = torch.cat([sample.is_label[1:] for sample in samples])
    places = torch.arange(len(is_label))
    streaks = places - torch.where(is_label, -1, places).cummax(dim=0).values
    rows = places[is_label] if is_label.any() else places[:1]
    return Labels(torch.cat([sample.tokens[1:] for sample in samples])[rows].long(), streaks[rows], turn), rows


def collate(
    samples: Sequence[Sample], strides: Iterable[int] = (1,), turn: int = 0, step_labels: Labels | None = None
) -> TrainBatch:
    texts = VarlenMetadata.causal([len(sample.tokens) - 1 for sample in samples], torch.device("cpu"))
    labels, rows = find_labels(samples, turn)
    owners = torch.arange(len(samples)).repeat_interleave(torch.tensor(texts.rows))

    def chains(stride: int) -> VarlenMetadata:
        anchors = (rows[labels.beginnings(stride).clamp(max=len(rows) - 1)] - 1).clamp(min=0)
        counts = owners[anchors].bincount(minlength=len(samples))
        return VarlenMetadata(texts.rows, counts.tolist(), texts.starts[anchors], anchors)

    return TrainBatch(
        [sample.key for sample in samples],
        torch.cat([sample.tokens[:-1] for sample in samples]).long(),
        torch.cat([sample.tokens[1:] for sample in samples]).long(),
        texts,
        labels,
        rows,
        {stride: chains(stride) for stride in strides},
        step_labels or labels,
    )
