"""Keeps the recurrent states of a draft model that is itself a hybrid."""

from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.packing import Packing
from decode.kv_cache.cache import KVStore
from decode.kv_cache.recurrent_store import RecurrentStore
from decode.model.target import Target
from spec_kernels.inference.recurrent.metadata import NO_SLOT, AcceptedPaths


class DraftStates:
    """Holds each request's state before its root.

    The prefix cache does not save these. After a hit they start from zero, so that only the draft model's attention
    layers see the cached tokens. That may make drafts worse, and cannot change the text.
    """

    def __init__(self, model: Target, num_rows: int) -> None:
        assert model.recurrent.layout
        self.model = model
        self.store = RecurrentStore(model.recurrent.layout, num_rows)
        self.lengths = torch.zeros(num_rows, dtype=torch.int64, device=model.device)  # where each state stands

    def extend(self, batch: Batch, tokens: Tensor, runs: Packing, pages: KVStore) -> Tensor:
        """Returns the final hidden states of runs [1, T] that end with the next roots, and commits all but those."""
        store = copy(pages)
        store.recurrent = self.store
        self.store.reserve(runs.num_rows)
        is_current = (self.lengths[batch.rows] == batch.context_lens) & (batch.context_lens > 0)
        sources = torch.where(is_current, batch.rows, NO_SLOT)
        known_tokens = tokens.clamp(max=self.model.vocab_size - 1)
        states = self.model.score(replace(batch, rows=sources), known_tokens, batch.packed_metadata(runs), store)
        lengths = runs.counts - 1
        self.store.commit(AcceptedPaths(runs.real_rows, runs.starts[:-1], lengths, sources, batch.rows, runs.width - 1))
        self.lengths[batch.rows] = batch.context_lens + lengths
        return states[self.model.num_layers]
