"""The target's features, kept in the cache's pages so that a drafter can rest and catch up later."""

from collections.abc import Sequence

import torch

from decode.batch import Batch
from decode.kv_cache.cache import KVStore
from heads.spec import HiddenStates, KVShape
from spec_kernels import AttentionMetadata


class HiddenStateBuffer:
    def __init__(self, taps: Sequence[int], store: KVStore) -> None:
        self.taps = sorted(set(taps))
        self.slots = store.runs[0][0].flatten(0, 2) if taps else None  # [slots, taps, D]

    @staticmethod
    def shape(taps: Sequence[int], hidden_size: int) -> KVShape:
        return KVShape(1 if taps else 0, len(set(taps)), hidden_size, 0)

    def save(self, metadata: AttentionMetadata, hidden_states: HiddenStates) -> None:
        if self.slots is not None:
            stacked = torch.stack([hidden_states[tap] for tap in self.taps], dim=2).to(self.slots.dtype)
            self.slots.index_copy_(0, metadata.slots, stacked.flatten(0, 1))

    def load(self, batch: Batch, width: int) -> HiddenStates:
        if self.slots is None:
            return {}
        stacked = self.slots[batch.causal_metadata(width).slots].unflatten(0, (-1, width))
        return dict(zip(self.taps, stacked.unbind(2), strict=True))
