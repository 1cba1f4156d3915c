"""The target's features for training: computed on the fly, or kept in memory within a budget."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from decode.batch import Batch
from decode.cache import CachedAttention, PagedCache
from decode.drafters.base import Committed, Drafter
from decode.request import Request
from decode.target import Target
from heads.base import Features
from spec_kernels import Layout

PAGE_SIZE = 32


class FeatureSource:
    """Gives a sample's features as one tensor [T - 1, taps, D]; its last token is only ever a label."""

    def __init__(self, target: Target, taps: Sequence[int], budget_gib: float) -> None:
        self.target = target
        self.taps = sorted({*taps, target.num_layers})  # the teacher reads the final state
        # Features pass through bf16 whether they are kept or not, so the budget never changes a result.
        self.dtype = torch.bfloat16 if target.dtype == torch.float32 else target.dtype
        self.bytes_left = int(budget_gib * 2**30)
        self.kept: dict[int, Tensor] = {}

    def offer(self, sample: int, features: Tensor) -> None:
        if features.nbytes <= self.bytes_left:
            self.kept[sample] = features.to("cpu", copy=True)
        self.bytes_left -= features.nbytes  # below 0 once a sample did not fit, which ends the recording

    def stack(self, features: Features) -> Tensor:
        """[B, T, taps, D]."""
        return torch.stack([features[tap].to(self.dtype) for tap in self.taps], dim=2)

    def __call__(self, samples: list[int], tokens: Tensor, lengths: list[int]) -> dict[int, Tensor]:
        """Features [B, T - 1, D] by tap, for right-padded `tokens` [B, T]."""
        rows = {i: self.kept[sample].to(tokens.device) for i, sample in enumerate(samples) if sample in self.kept}
        if missing := [i for i in range(len(samples)) if i not in rows]:
            for i, features in zip(missing, self._compute(tokens[missing, :-1]), strict=True):
                rows[i] = features[: lengths[i] - 1]
                self.offer(samples[i], rows[i])
        stacked = pad_sequence([rows[i] for i in range(len(samples))], batch_first=True)
        return dict(zip(self.taps, stacked.to(self.target.dtype).unbind(2), strict=True))

    def _compute(self, tokens: Tensor) -> Tensor:
        """The pass that the engine makes over a prompt, so that training sees what decoding will."""
        target, (batch, length) = self.target, tokens.shape
        pages = batch * -(-length // PAGE_SIZE)
        # Nothing is decoded afterwards, so all layers take turns in the same pages.
        cache = PagedCache([replace(target.kv_shape, layers=1)], pages, PAGE_SIZE, target.lm_head.weight)
        page_table = tokens.new_tensor(cache.take(pages)).view(batch, -1)
        positions = torch.arange(length, device=tokens.device).expand(batch, -1)
        layout = Layout(page_table, PAGE_SIZE, tokens.new_zeros(batch), positions)

        def attend(*args: Any) -> Tensor:
            return CachedAttention(cache.stores[0], layout)(*args)

        with torch.autocast(tokens.device.type, enabled=False):
            return self.stack(target.forward(tokens, positions, attend, self.taps))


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

    def keep(self, request: Request, sample: int) -> None:
        pieces = self.pieces.pop(request, [])
        if sum(map(len, pieces)) == len(request.tokens) - 1:
            self.source.offer(sample, torch.cat(pieces))
