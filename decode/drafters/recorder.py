"""Keeps the features that decoding computes anyway."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.request import Request
from decode.drafters.base import Committed, Drafter


class HiddenStateRecorder(Drafter):
    """Drafts nothing. Its engine must not reuse prefixes, whose features it would miss."""

    supports_overlap = False  # It would also record the spare step that overlap runs after a request has ended.

    def __init__(self, taps: Sequence[int], dtype: torch.dtype) -> None:
        self.taps, self.dtype = taps, dtype
        self.pieces: WeakKeyDictionary[Request, list[Tensor]] = WeakKeyDictionary()

    def extend(self, batch: Batch, committed: Committed) -> None:
        stacked = torch.stack([committed.hidden_states[tap].to(self.dtype) for tap in self.taps], dim=2).cpu()
        for request, hidden_states, length in zip(batch.requests, stacked, committed.lengths.tolist(), strict=True):
            if not request.num_computed_tokens:  # new, or pre-empted
                self.pieces[request] = []
            self.pieces[request].append(hidden_states[:length])

    def take(self, request: Request) -> Tensor:
        """[T - 1, taps, D] on the host, for a finished request. The target never reads its last token."""
        return torch.cat(self.pieces.pop(request))
