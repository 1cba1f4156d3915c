"""Who holds which page of the cache, and which pages a later request with the same prefix may share."""

from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from hashlib import blake2b

# No request owns this page. It pads page tables, and takes what padding rows write.
SPARE_PAGE = 0


def page_key(before: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page by its tokens and by the key of the page before it."""
    return blake2b(before + array("q", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """A page is held, or idle (kept for its key), or empty."""

    def __init__(self, capacity: int, clear: Callable[[list[int]], None], most_idle: int | None = None) -> None:
        self.capacity, self.clear = capacity, clear
        self.most_idle = capacity if most_idle is None else most_idle
        self.empty = list(range(capacity, SPARE_PAGE, -1))
        self.idle: dict[int, None] = {}  # the longest unused first
        self.holders: Counter[int] = Counter()
        self.by_key: dict[bytes, int] = {}
        self.keys: dict[int, bytes] = {}
        self.observed: set[int] = set()  # pages that also hold the drafter's entries

    @property
    def free(self) -> int:
        return len(self.empty) + len(self.idle)

    def take(self, count: int) -> list[int]:
        while len(self.empty) < count:
            self._evict()
        pages = [self.empty.pop() for _ in range(count)]
        self.holders.update(pages)
        self.observed.difference_update(pages)
        if pages:
            self.clear(pages)
        return pages

    def share(self, pages: list[int]) -> None:
        self.holders.update(pages)
        for page in pages:
            self.idle.pop(page, None)

    def publish(self, page: int, key: bytes) -> None:
        """Of two requests that filled a page alike, the first is found."""
        if self.by_key.setdefault(key, page) == page:
            self.keys[page] = key

    def give_back(self, pages: list[int]) -> None:
        for page in reversed(pages):  # the end of a text is evicted before its start, which more requests share
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            del self.holders[page]
            if page in self.keys:
                self.idle[page] = None
            else:
                self.empty.append(page)
        while len(self.idle) > self.most_idle:
            self._evict()

    def _evict(self) -> None:
        page = next(iter(self.idle))
        del self.idle[page], self.by_key[self.keys.pop(page)]
        self.empty.append(page)
