"""Tracks which pages of the KV cache are in use, and which ones prefix caching can hand to a later request."""

from array import array
from collections import Counter
from collections.abc import Hashable, Sequence
from hashlib import blake2b

# No request owns this page. It pads page tables, and receives what padding rows write.
SPARE_PAGE = 0


def page_key(previous_key: bytes, tokens: Sequence[int]) -> bytes:
    """Returns a page's key in the prefix cache, which is a hash of its tokens and of the previous page's key."""
    return blake2b(previous_key + array("q", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Allocates page numbers. A page is held by requests, or idle (kept for the prefix cache), or empty."""

    def __init__(self, capacity: int, max_idle_pages: int | None = None) -> None:
        self.capacity = capacity
        self.max_idle_pages = capacity if max_idle_pages is None else max_idle_pages
        self.empty = list(range(capacity, SPARE_PAGE, -1))
        self.idle: dict[int, None] = {}  # an ordered set, with the least recently used page first
        self.holders: Counter[int] = Counter()  # the reference count of each held page
        self.by_key: dict[Hashable, int] = {}
        self.keys: dict[int, list[Hashable]] = {}  # A page in which a prompt ends has a key for that part too.
        self.with_drafter_state: set[int] = set()  # the pages that also hold the drafter's entries

    @property
    def free(self) -> int:
        """Returns how many pages can be allocated, counting those that would have to be evicted."""
        return len(self.empty) + len(self.idle)

    def take(self, count: int) -> list[int]:
        """Allocates `count` pages, which hold whatever was last written to them. It may evict idle pages."""
        while len(self.empty) < count:
            self._evict()
        pages = [self.empty.pop() for _ in range(count)]
        self.holders.update(pages)
        self.with_drafter_state.difference_update(pages)
        return pages

    def share(self, pages: list[int]) -> None:
        """Adds a reference to each of these pages, which were found in the prefix cache."""
        self.holders.update(pages)
        for page in pages:
            self.idle.pop(page, None)

    def publish(self, page: int, key: Hashable) -> None:
        """Adds a page to the prefix cache, unless another page already has its key."""
        if key not in self.by_key:
            self.by_key[key] = page
            self.keys.setdefault(page, []).append(key)

    def forget(self, key: Hashable) -> None:
        """Takes a key out of the prefix cache. An idle page that has no other becomes empty."""
        page = self.by_key.pop(key)
        self.keys[page].remove(key)
        if not self.keys[page]:
            del self.keys[page]
            if page in self.idle:
                del self.idle[page]
                self.empty.append(page)

    def release(self, pages: list[int]) -> None:
        """Drops a reference to each page. One that no request holds becomes idle if it has a key, and else empty."""
        for page in reversed(pages):  # The end of a text is evicted before its start, which more requests share.
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            del self.holders[page]
            if page in self.keys:
                self.idle[page] = None
            else:
                self.empty.append(page)
        while len(self.idle) > self.max_idle_pages:
            self._evict()

    def evict_all(self) -> None:
        """Empties the prefix cache of the pages that no request holds."""
        while self.idle:
            self._evict()

    def _evict(self) -> None:
        page = next(iter(self.idle))
        del self.idle[page]
        for key in self.keys.pop(page):
            del self.by_key[key]
        self.empty.append(page)
