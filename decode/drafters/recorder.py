"""Records the target's hidden states, which decoding computes anyway."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.request import Request
from decode.drafters.base import Committed, Drafter


class HiddenStateRecorder(Drafter):
    """Drafts nothing. Its engine must run without prefix caching, or a cached prefix would not be recorded."""

    supports_overlap = False  # It would also record the spare step that overlap runs after a request has ended.

    def __init__(self, taps: Sequence[int], dtype: torch.dtype) -> None:
        self.taps = taps
        self.dtype = dtype
        self.chunks: WeakKeyDictionary[Request, list[Tensor]] = WeakKeyDictionary()

    def extend(self, batch: Batch, committed: Committed) -> None:
        stacked = torch.stack([committed.hidden_states[tap].to(self.dtype) for tap in self.taps], dim=2).cpu()
        for request, hidden_states, length in zip(batch.requests, stacked, committed.lengths.tolist(), strict=True):
            if not request.num_computed_tokens:  # The request is new, or was pre-empted.
                self.chunks[request] = []
            self.chunks[request].append(hidden_states[:length])

    def take(self, request: Request) -> Tensor:
        """Returns a finished request's hidden states [T - 1, taps, D] on the host. Its last token has none."""
        return torch.cat(self.chunks.pop(request))
