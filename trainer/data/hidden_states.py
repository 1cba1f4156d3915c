"""The target's features for training: computed on the fly, or read from the cache."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from decode.model.target import Target
from heads.spec import HiddenStates
from trainer.data.collate import TrainBatch
from trainer.data.hidden_state_cache import HiddenStateCache
from trainer.distributed.collectives import Ranks


class HiddenStateSource:
    """Holds a sample's features as one tensor [T - 1, taps, D]; its last token is only ever a label."""

    def __init__(self, target: Target, taps: Iterable[int]) -> None:
        self.target, self.taps = target, sorted(set(taps))
        # Features pass through half precision whether they are kept or not, so both ways train alike.
        self.dtype = torch.bfloat16 if target.dtype == torch.float32 else target.dtype
        self.token_bytes = len(self.taps) * target.source.spec.hidden_size * self.dtype.itemsize
        self.cache: HiddenStateCache | None = None
        self.computed: list[int] = []  # the rows of each text that the last batch needed the target for

    def keep_in(self, folder: Path, data_hash: str, most_tokens: int, budget_gib: float, ranks: Ranks) -> None:
        """`data_hash` is of token ids, so it covers the template."""
        decided_by = [self.target.weights_hash, str(self.target.dtype), self.taps, data_hash]
        self.cache = HiddenStateCache(folder, decided_by, most_tokens * self.token_bytes, budget_gib, ranks)

    def cached(self, batch: TrainBatch) -> list[Tensor | None]:
        found = [self.cache.get(key) if self.cache else None for key in batch.keys]
        return [None if hidden_states is None else hidden_states.to(batch.tokens.device) for hidden_states in found]

    def complete(self, batch: TrainBatch, cached: list[Tensor | None], dtype: torch.dtype) -> HiddenStates:
        """Each [R, D]."""
        by_text = {i: hidden_states for i, hidden_states in enumerate(cached) if hidden_states is not None}
        missing = {i: text for i, text in enumerate(batch.tokens.split(batch.texts.rows)) if i not in by_text}
        self.computed = list(map(len, missing.values()))
        if missing:
            read = self.target.read(torch.cat(list(missing.values())), self.computed, self.taps)
            stacked = torch.stack([read.pop(tap).to(self.dtype) for tap in self.taps], dim=1)
            for i, hidden_states in zip(missing, stacked.split(self.computed), strict=True):
                by_text[i] = hidden_states
                if self.cache:
                    self.cache.put(batch.keys[i], hidden_states)
        texts = [by_text[i] for i in range(len(cached))]
        return {tap: torch.cat([text[:, i] for text in texts]).to(dtype) for i, tap in enumerate(self.taps)}
