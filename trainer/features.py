"""The target's features for training: computed on the fly, or kept in memory within a budget."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from decode.batch import Batch
from decode.drafters.base import Committed
from decode.drafters.recorder import Recorder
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

    def __call__(self, batch: TrainBatch, dtype: torch.dtype) -> Features:
        """Each [B, T - 1, D]."""
        device = batch.tokens.device
        rows = {i: self.kept[key].to(device) for i, key in enumerate(batch.keys) if key in self.kept}
        if missing := [i for i in range(len(batch.keys)) if i not in rows]:
            # The target computes as it will in decoding, whatever precision the head trains in.
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                texts = [batch.tokens[i, : batch.lengths[i] - 1] for i in missing]
                lengths = list(map(len, texts))
                read = self.target.read(torch.cat(texts), lengths, self.taps)
                computed = torch.stack([read[tap].to(self.dtype) for tap in self.taps], dim=1).split(lengths)
            for i, features in zip(missing, computed, strict=True):
                rows[i] = features[: batch.lengths[i] - 1]
                self.offer(batch.keys[i], rows[i])
        stacked = pad_sequence([rows[i] for i in range(len(batch.keys))], batch_first=True)
        return {tap: stacked[:, :, i].to(dtype) for i, tap in enumerate(self.taps)}


class FeatureRecorder(Recorder):
    """Fills the cache while replies are written, which saves a second pass."""

    def __init__(self, source: FeatureSource) -> None:
        super().__init__(source.taps, source.dtype)
        self.source = source

    def observe(self, batch: Batch, committed: Committed) -> None:
        if self.source.bytes_left > 0:
            super().observe(batch, committed)

    def keep(self, request: Request, sample: Sample) -> None:
        if self.source.bytes_left > 0:
            self.source.offer(sample.key, self.take(request))
