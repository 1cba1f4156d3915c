"""Keeps every request's page numbers on the device. A step sends only what has changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from decode.core.request import Request
from decode.core.staging import int_table, int_vector
from decode.kv_cache.cache import PagedCache
from decode.kv_cache.page_pool import SPARE_PAGE


@dataclass(frozen=True)
class PageUpdates:
    """Holds the changes that come before a step. A field is None where there is nothing to do."""

    new_rows: Tensor | None = None  # [any]: the rows that have passed to another request
    entries: Tensor | None = None  # [3, any]: a row, a column and the page that goes there
    copies: Tensor | None = None  # [2, any]: a page, and the page that it is copied to
    window_entries: Tensor | None = None  # [2, any]: a page, and the page of the windowed layers that now serves it
    window_copies: Tensor | None = None  # as `copies`, among the pages of the windowed layers

    @classmethod
    def of(cls, requests: Sequence[Request], copies: Mapping[int, int]) -> "PageUpdates":
        """`copies` maps each destination to its source."""
        new_rows = [request.row for request in requests if not request.num_mapped_pages]
        entries = [
            (request.row, column, request.pages[column])
            for request in requests
            for column in range(request.num_mapped_pages, len(request.pages))
        ]
        return cls(
            int_vector(new_rows) if new_rows else None,
            int_table(list(zip(*entries, strict=True))) if entries else None,
            int_table([list(copies.values()), list(copies)]) if copies else None,
        )


class PageTable:
    def __init__(self, cache: PagedCache, num_rows: int, width: int, device: torch.device) -> None:
        self.cache = cache
        self.table = torch.full((num_rows, width), SPARE_PAGE, device=device)

    def update(self, updates: PageUpdates) -> None:
        if updates.new_rows is not None:
            self.table.index_fill_(0, updates.new_rows, SPARE_PAGE)
        if updates.entries is not None:
            rows, columns, pages = updates.entries
            self.table[rows, columns] = pages
        if updates.copies is not None:
            for store in self.cache.stores:
                store.copy_pages(*updates.copies)
        target_store = self.cache.stores[0]
        if updates.window_entries is not None and target_store.window_table is not None:
            pages, window_pages = updates.window_entries.to(target_store.window_table.device)
            target_store.window_table[pages] = window_pages
        if updates.window_copies is not None:
            sources, destinations = updates.window_copies
            target_store.copy_pages(sources, destinations, window_pages=True)

    def select(self, rows: Tensor, num_tokens: int | None) -> Tensor:
        """Returns the page tables [B, P] of some rows. They cover `num_tokens`, or for None any context."""
        table = self.table if num_tokens is None else self.table[:, : self.cache.pages_for(num_tokens)]
        return table.index_select(0, rows)
