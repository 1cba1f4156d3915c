"""The requests of one step, as tensors. A step only reads these, so it never waits for the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from decode.cache import PagedCache
from decode.pages import SPARE_PAGE
from decode.request import Request
from decode.sampler import Sampler
from decode.transfer import to_device
from spec_kernels import Layout


def padded(rows: Sequence[Sequence[int]], width: int, fill: int, device: torch.device) -> Tensor:
    """[len(rows), width] int64; longer rows are cut."""
    return to_device([[*row[:width], *[fill] * (width - len(row))] for row in rows], device)


@dataclass
class Batch:
    requests: Sequence[Request]
    page_table: Tensor  # [B, P]
    page_size: int
    rows: Tensor  # [B]: each request's row in the drafters' tables
    context: Tensor  # [B]: how many tokens have KV, which is also the root's position
    roots: Tensor  # [B]: the token after the context; in a step, the last one emitted
    budgets: Tensor  # [B]: how many tokens may still be emitted
    encoded: Tensor  # [B]: how many of the context's first tokens an encoder read
    stop_ids: Tensor  # [B, S], padded with -1
    sampler: Sampler
    draft_size: int = 1  # the most nodes that will be verified of each tree, the root included
    needs_proposals: bool = False  # whether the rule can use `Tree.proposals`

    @classmethod
    def of(
        cls,
        requests: Sequence[Request],
        cache: PagedCache,
        new: int,
        device: torch.device,
        contexts: Sequence[int] = (),  # by default, all that each has cached
    ) -> "Batch":
        """With a page table that covers `new` entries after each context."""
        contexts = contexts or [request.cached for request in requests]
        width = cache.pages_for(max(contexts) + new)
        numbers = [
            (r.row, r.tokens[context], r.max_length - len(r.tokens), r.encoded)
            for r, context in zip(requests, contexts, strict=True)
        ]
        context, rows, roots, budgets, encoded = to_device([contexts, *zip(*numbers, strict=True)], device)
        stops = [list(request.stop_ids) for request in requests]
        return cls(
            requests,
            padded([request.pages for request in requests], width, SPARE_PAGE, device),
            cache.page_size,
            rows,
            context,
            roots,
            budgets,
            encoded,
            padded(stops, max(1, *map(len, stops)), -1, device),
            Sampler(requests, device),
        )

    def layout(self, offsets: Tensor, ancestors: Tensor | None) -> Layout:
        """For new tokens at `offsets` [B, N] from the root's position."""
        positions = self.context[:, None] + offsets
        return Layout(self.page_table, self.page_size, self.context, positions, ancestors)

    def causal_layout(self, new: int) -> Layout:
        return self.layout(torch.arange(new, device=self.context.device), None)
