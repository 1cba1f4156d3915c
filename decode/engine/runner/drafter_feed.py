"""Passes the target's hidden states to the drafter: at once, or after a time in which speculation was paused."""

import torch

from decode.batch import Batch
from decode.drafters.base import Committed, Drafter
from decode.engine.runner.step_plan import TokenRuns
from decode.kv_cache.cache import KVStore
from decode.model.target import Target
from heads.spec import KVShape


class DrafterFeed:
    """May keep hidden states in the cache's pages, so that steps without a draft spend no time on the drafter."""

    def __init__(self, drafter: Drafter, target: Target, may_pause: bool) -> None:
        self.drafter = drafter
        self.has_state = bool(drafter.taps or drafter.kv_shapes)
        self.is_buffered = may_pause and self.has_state
        self.dtype = target.dtype  # The cache's may be narrower.
        self.buffered_taps = sorted(set(drafter.taps)) if self.is_buffered else []  # A draft model needs only tokens.
        # One layer of "keys" holds them, with a head for each tap.
        num_taps = len(self.buffered_taps)
        self.kv_shape = KVShape(min(1, num_taps), num_taps, target.source.config.hidden_size, 0)

    def attach(self, store: KVStore) -> None:
        """Takes the store that was allocated for `kv_shape`."""
        self.slots = store.runs[0][0].flatten(0, 2) if self.buffered_taps else None  # [slots, taps, D]

    def on_commit(self, batch: Batch, committed: Committed, extends_drafter: bool) -> None:
        """Takes the tokens that a step has just added to each context."""
        # They are saved while drafting too, since a later request may share these pages.
        if self.slots is not None:
            stacked = torch.stack([committed.hidden_states[tap] for tap in self.buffered_taps], dim=1)
            self.slots.index_copy_(0, batch.packed_metadata(committed.packing).slots, stacked.to(self.slots.dtype))
        if extends_drafter:
            self.drafter.extend(batch, committed)

    def catch_up(self, batch: Batch, runs: TokenRuns) -> None:
        """Extends the drafter with tokens that it has missed."""
        hidden_states = {}
        if self.slots is not None:
            stacked = self.slots[batch.packed_metadata(runs.packing).slots].to(self.dtype)
            hidden_states = dict(zip(self.buffered_taps, stacked.unbind(1), strict=True))
        self.drafter.extend(batch, Committed(runs.packing, hidden_states, runs.next_tokens))
