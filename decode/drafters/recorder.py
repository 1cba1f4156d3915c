"""Records the target's hidden states, which decoding computes anyway."""

from collections.abc import Sequence
from itertools import pairwise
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
        self._chunks_by_row: dict[int, list[Tensor]] = {}
        self._finished: WeakKeyDictionary[Request, list[Tensor]] = WeakKeyDictionary()

    def extend(self, batch: Batch, committed: Committed) -> None:
        stacked = torch.stack([committed.hidden_states[tap].to(self.dtype) for tap in self.taps], dim=1).cpu()
        is_first = (batch.context_lens == batch.encoder_lens).tolist()  # The request is new, or was preempted.
        runs = pairwise(committed.packing.starts.tolist())
        for row, starts_again, (start, end) in zip(batch.rows.tolist(), is_first, runs, strict=True):
            if starts_again:
                self._chunks_by_row[row] = []
            self._chunks_by_row[row].append(stacked[start:end])

    def release(self, request: Request) -> None:
        if request.finish_reason in ("stop", "length"):  # A cancelled request may never have had its row.
            self._finished[request] = self._chunks_by_row.pop(request.row)

    def take(self, request: Request) -> Tensor:
        """Returns a finished request's hidden states [T - 1, taps, D] on the host.

        Its last token has none, and nor have those that an encoder reads.
        """
        return torch.cat(self._finished.pop(request))
