"""Provides the target's hidden states for training, computed on the fly or read from the disk cache."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from decode.model.target import Target
from heads.spec import HiddenStates
from trainer.data.collate import TrainBatch
from trainer.data.hidden_state_cache import HiddenStateCache
from trainer.distributed.collectives import Ranks


class HiddenStateSource:
    """Keeps a sample's hidden states as one tensor [T - 1, taps, D], since its last token is only ever a label."""

    def __init__(self, target: Target, taps: Iterable[int], ranks: Ranks | None = None) -> None:
        """If a group of `ranks` shares the target, all of that group must call `complete` together."""
        self.target = target
        self.ranks = ranks or Ranks()
        self.taps = sorted(set(taps))
        # Hidden states pass through half precision whether they are cached or not, so both ways train alike.
        self.dtype = torch.bfloat16 if target.dtype == torch.float32 else target.dtype
        self.token_bytes = len(self.taps) * target.source.spec.hidden_size * self.dtype.itemsize
        self.cache: HiddenStateCache | None = None
        self.computed: list[int] = []  # the lengths of the samples that the target ran on in the last batch

    def use_cache(self, folder: Path, data_hash: str, max_tokens: int, budget_gib: float, ranks: Ranks) -> None:
        """Turns on the disk cache, which outlasts a change of data. `data_hash` finds one of an earlier release."""
        inputs = [self.target.weights_hash, str(self.target.dtype), self.taps]
        max_bytes = max_tokens * self.token_bytes
        self.cache = HiddenStateCache(folder, inputs, max_bytes, budget_gib, ranks, [*inputs, data_hash])

    def cached(self, batch: TrainBatch) -> list[Tensor | None]:
        """Returns each sample's hidden states on the batch's device, or None where they are not cached."""
        found = [self.cache.get(key) if self.cache else None for key in batch.keys]
        return [None if hidden_states is None else hidden_states.to(batch.tokens.device) for hidden_states in found]

    def complete(self, batch: TrainBatch, cached: list[Tensor | None], dtype: torch.dtype) -> HiddenStates:
        """Computes the hidden states that `cached` lacks, and returns the whole batch's, as [R, D] for each tap."""
        by_sample = {index: hidden_states for index, hidden_states in enumerate(cached) if hidden_states is not None}
        missing = {
            index: text for index, text in enumerate(batch.tokens.split(batch.texts.rows)) if index not in by_sample
        }
        self.computed = list(map(len, missing.values()))
        for index, hidden_states in zip(missing, self._compute(list(missing.values())), strict=True):
            by_sample[index] = hidden_states
            if self.cache:
                self.cache.put(batch.keys[index], hidden_states)
        texts = [by_sample[index] for index in range(len(cached))]
        return {tap: torch.cat([text[:, column] for text in texts]).to(dtype) for column, tap in enumerate(self.taps)}

    def _compute(self, texts: list[Tensor]) -> Sequence[Tensor]:
        """Returns each text's hidden states. A rank helps with its group's texts even if it has none of its own.

        The ranks' batches go through the target one after another, so a larger group needs no more memory.
        """
        ranks = self.ranks
        own_lengths = list(map(len, texts))
        tokens = torch.cat(texts) if texts else None
        if tokens is not None and ranks.mesh:
            tokens = tokens.cpu()  # A pickled tensor would return to the sender's GPU.
        own: Sequence[Tensor] = ()
        for rank, (its_tokens, lengths) in enumerate(ranks.gather_in_group((tokens, own_lengths))):
            if its_tokens is None:
                continue
            by_tap = self.target.read(its_tokens.to(self.target.device), lengths, self.taps, fused=True)
            if rank == ranks.rank_in_group:
                own = torch.stack([by_tap.pop(tap).to(self.dtype) for tap in self.taps], dim=1).split(lengths)
            del by_tap
        return own
