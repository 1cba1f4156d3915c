"""Passes the target's hidden states to the drafter: at once, or after a time in which speculation was paused."""

from collections.abc import Sequence

import torch

from decode.batch import Batch, token_window
from decode.core.request import Request
from decode.core.staging import AsyncCopy, Stager
from decode.drafters.base import Committed, Drafter
from decode.engine.scheduler import next_chunk
from decode.kv_cache.cache import KVStore, PagedCache
from decode.model.target import Target
from heads.spec import HiddenStates, KVShape
from spec_kernels import AttentionMetadata


class DrafterFeed:
    """This base class buffers nothing. It extends the drafter with every committed token, so that is never behind."""

    kv_shape = KVShape(0, 0, 0, 0)  # what it keeps in the cache for each token

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter

    def attach(self, cache: PagedCache, store: KVStore) -> None:
        """Takes the store that was allocated for `kv_shape`."""

    def keeps_up(self, draft_size: int) -> bool:
        """Tells whether a pass with this draft size extends the drafter. A prefill has a draft size of 1."""
        return True

    def on_commit(self, batch: Batch, committed: Committed) -> None:
        """Takes the tokens that a prefill or a decode step has just added to each context."""
        self.drafter.extend(batch, committed)

    def catch_up(self, requests: Sequence[Request], max_num_tokens: int) -> float:
        """Extends the drafter with the tokens that it has missed, and returns the seconds that this took."""
        return 0.0


class HiddenStateBuffer(DrafterFeed):
    """Keeps hidden states in the cache's pages, so that steps without a draft spend no time on the drafter."""

    def __init__(self, drafter: Drafter, target: Target) -> None:
        super().__init__(drafter)
        self.device = target.device
        self.dtype = target.dtype  # The cache's may be narrower.
        self.taps = sorted(set(drafter.taps))
        # One layer of "keys" holds them, with a head for each tap. A draft model needs only the tokens.
        self.kv_shape = KVShape(1 if self.taps else 0, len(self.taps), target.source.config.hidden_size, 0)

    def attach(self, cache: PagedCache, store: KVStore) -> None:
        self.cache = cache
        self.slots = store.runs[0][0].flatten(0, 2) if self.taps else None  # [slots, taps, D]

    def keeps_up(self, draft_size: int) -> bool:
        return draft_size > 1

    def on_commit(self, batch: Batch, committed: Committed) -> None:
        # They are saved while drafting too, since a later request may share these pages.
        if self.slots is not None:
            stacked = torch.stack([committed.hidden_states[tap] for tap in self.taps], dim=2)
            slots = batch.causal_metadata(stacked.shape[1]).slots
            self.slots.index_copy_(0, slots, stacked.flatten(0, 1).to(self.slots.dtype))
        if self.keeps_up(batch.draft_size):
            self.drafter.extend(batch, committed)

    @torch.inference_mode()
    def catch_up(self, requests: Sequence[Request], max_num_tokens: int) -> float:
        if not any(map(_num_missed_tokens, requests)):
            return 0.0
        timer = AsyncCopy(self.device)
        while True:
            chunk, width = next_chunk(requests, _num_missed_tokens, max_num_tokens)
            if not chunk:
                break
            self._extend_drafter(chunk, width)
            for request in chunk:
                request.num_drafter_tokens += min(width, _num_missed_tokens(request))
        seconds, _ = timer.end().wait()
        return seconds

    def _extend_drafter(self, requests: Sequence[Request], width: int) -> None:
        starts = [request.num_drafter_tokens for request in requests]
        ends = [request.num_computed_tokens for request in requests]
        batch = Batch.of(requests, self.cache, width + 1, Stager(self.device), starts, is_prefill=True)
        tokens, lengths = token_window(requests, starts, ends, width, self.device)
        hidden_states = self._load(batch.causal_metadata(width))
        self.drafter.extend(batch, Committed(hidden_states, tokens[:, 1:].clamp(min=0), lengths))

    def _load(self, metadata: AttentionMetadata) -> HiddenStates:
        if self.slots is None:
            return {}
        stacked = self.slots[metadata.slots].unflatten(0, (-1, metadata.max_query_len)).to(self.dtype)
        return dict(zip(self.taps, stacked.unbind(2), strict=True))


def _num_missed_tokens(request: Request) -> int:
    return request.num_computed_tokens - request.num_drafter_tokens
