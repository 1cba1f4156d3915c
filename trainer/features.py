"""The target's features for training: computed on the fly, or kept in memory within a budget."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from decode.batch import Batch
from decode.drafters.base import Committed, Drafter
from decode.request import Request
from decode.target import Target
from heads.base import Features
from trainer.data.batches import TrainBatch
from trainer.data.shards import Sample


class FeatureSource:
    """Holds a sample's features as one tensor [T - 1, taps, D]; its last token is only ever a label."""

    def __init__(self, target: Target, taps: Sequence[int], budget_gib: float) -> None:
        self.target = target
        self.taps = sorted({*taps, target.num_layers})  # the teacher reads the final state
        # Features pass through half precision whether they are kept or not, so both ways train alike.
        self.dtype = torch.bfloat16 if target.dtype == torch.float32 else target.dtype
        self.bytes_left = int(budget_gib * 2**30)
        self.kept: dict[bytes, Tensor] = {}

    def offer(self, key: bytes, features: Tensor) -> None:
        if key in self.kept:
            return
        if features.nbytes <= self.bytes_left:
            self.kept[key] = features.to("cpu", copy=True)
        self.bytes_left -= features.nbytes  # below 0 once a sample did not fit, which ends the recording

    def stack(self, features: Features) -> Tensor:
        """[B, T, taps, D]."""
        return torch.stack([features[tap].to(self.dtype) for tap in self.taps], dim=2)

    def __call__(self, batch: TrainBatch, dtype: torch.dtype) -> Features:
        """Each [B, T - 1, D]."""
        device = batch.tokens.device
        rows = {i: self.kept[key].to(device) for i, key in enumerate(batch.keys) if key in self.kept}
        if missing := [i for i in range(len(batch.keys)) if i not in rows]:
            # The target computes as it will in decoding, whatever precision the head trains in.
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                tokens = torch.stack([batch.tokens[i, :-1] for i in missing])
                computed = self.stack(self.target.read(tokens, self.taps))
            for i, features in zip(missing, computed, strict=True):
                rows[i] = features[: batch.lengths[i] - 1]
                self.offer(batch.keys[i], rows[i])
        stacked = pad_sequence([rows[i] for i in range(len(batch.keys))], batch_first=True)
        return {tap: stacked[:, :, i].to(dtype) for i, tap in enumerate(self.taps)}


class FeatureRecorder(Drafter):
    """Drafts nothing. It keeps the features that writing a reply computes anyway, and saves a second pass."""

    def __init__(self, source: FeatureSource) -> None:
        self.source, self.taps = source, source.taps
        self.pieces: WeakKeyDictionary[Request, list[Tensor]] = WeakKeyDictionary()

    def observe(self, batch: Batch, committed: Committed) -> None:
        if self.source.bytes_left > 0:
            stacked, lengths = self.source.stack(committed.features).cpu(), committed.lengths.tolist()
            for request, features, length in zip(batch.requests, stacked, lengths, strict=True):
                self.pieces.setdefault(request, []).append(features[:length])

    def keep(self, request: Request, sample: Sample) -> None:
        pieces = self.pieces.pop(request, [])
        if self.source.bytes_left > 0:
            self.source.offer(sample.key, torch.cat(pieces))
