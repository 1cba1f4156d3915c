"""Lends a request's pages their part in the sliding-window layers, for only as long as its window covers them."""

from collections.abc import Mapping
from dataclasses import replace

from decode.core.request import Request
from decode.core.staging import int_table
from decode.engine.scheduling.scheduler import Scheduler
from decode.kv_cache.cache import PagedCache
from decode.kv_cache.page_pool import PagePool
from decode.kv_cache.page_table import PageUpdates


class WindowScheduler(Scheduler):
    """The windowed layers have fewer pages than the others. Each is kept under the number of the page that it serves.

    There are enough for a full batch, so they never decide which requests run. One that its request has left behind
    stays for the prefix cache until it is needed, and a prefix is reused only up to a point whose window is all there.
    """

    def __init__(self, cache: PagedCache, max_batch_size: int, num_lookahead_slots: int, prefix_caching: bool) -> None:
        super().__init__(cache, max_batch_size, num_lookahead_slots, prefix_caching)
        assert cache.window_size
        self.size = cache.window_size
        self.window_pool = PagePool(self.size.pages, self.pool.max_idle_pages)
        self._held: dict[Request, range] = {}  # which of each request's pages have their window page
        self._new_entries: dict[int, int] = {}  # the window page of each page, where the device does not know it yet
        self._copy_sources: dict[Request, int] = {}  # the window page of each page in `_pages_to_copy`

    def slide_windows(self, chunks: Mapping[Request, int]) -> None:
        wanted = {}
        for request in self.running:
            end = request.num_computed_tokens + chunks.get(request, 0) + self.size.reach
            last = min(len(request.pages), self.cache.pages_for(end))
            wanted[request] = range(self._first_page(request.num_computed_tokens), last)
        # All give back before any takes, since there is room for only one step's chunks.
        for request, indices in wanted.items():
            self._give_back(request, keeping=indices)
        for request, indices in wanted.items():
            self._hold(request, indices)

    def page_updates(self) -> PageUpdates:
        entries = self._new_entries
        sources = [self._copy_sources[request] for request in self._pages_to_copy]
        destinations = [self.window_pool.by_key[page] for page in self.page_copies]
        return replace(
            super().page_updates(),
            window_entries=int_table([list(entries), list(entries.values())]) if entries else None,
            window_copies=int_table([sources, destinations]) if sources else None,
        )

    def record_launch(self) -> None:
        super().record_launch()
        self._new_entries = {}

    def release(self, request: Request) -> None:
        self._give_back(request, keeping=range(0))
        del self._held[request]
        self._copy_sources.pop(request, None)
        super().release(request)

    def _publish_page(self, page: int, key: bytes) -> None:
        """A page that has lost its window page gives way, or no later request could ever end a hit there."""
        if key in self.pool.by_key and self.pool.by_key[key] not in self.window_pool.by_key:
            self.pool.forget(key)
        super()._publish_page(page, key)

    def _reusable_prefix(self, request: Request, num_hits: int) -> tuple[int, list[bytes]]:
        best = 0
        first_intact = 0  # Every page from this one on has its window page.
        length, keys = super()._reusable_prefix(request, num_hits)
        for count, key in enumerate(keys, start=1):
            if self.pool.by_key[key] not in self.window_pool.by_key:
                first_intact = count
            elif first_intact <= self._first_page(min(count * self.cache.page_size, length)):
                best = count
        return super()._reusable_prefix(request, best)

    def _try_start(self, request: Request, num_hits: int) -> bool:
        if not super()._try_start(request, num_hits):
            return False
        self._held[request] = range(0)
        self._hold(request, range(self._first_page(request.num_computed_tokens), len(request.page_keys)))
        if request in self._pages_to_copy:
            self._copy_sources[request] = self.window_pool.by_key[self._pages_to_copy[request]]
        return True

    def _first_page(self, num_tokens: int) -> int:
        """Returns the first page in the window of a context's last page, to whose start a failed step may go back."""
        page_size = self.cache.page_size
        return max(0, num_tokens // page_size * page_size - self.size.window + 1) // page_size

    def _hold(self, request: Request, indices: range) -> None:
        for index in indices:
            page = request.pages[index]
            if index in self._held[request]:
                continue
            if page in self.window_pool.by_key:
                self.window_pool.share([self.window_pool.by_key[page]])
            else:
                (self._new_entries[page],) = self.window_pool.take(1)
                self.window_pool.publish(self._new_entries[page], page)
        self._held[request] = indices

    def _give_back(self, request: Request, keeping: range) -> None:
        held = self._held[request]
        for page in [request.pages[index] for index in held if index not in keeping]:
            window_page = self.window_pool.by_key[page]
            if page not in self.pool.keys and self.window_pool.holders[window_page] == 1:  # No prefix can find it.
                self.window_pool.forget(page)
            self.window_pool.release([window_page])
        self._held[request] = range(max(held.start, keeping.start), min(held.stop, keeping.stop))
