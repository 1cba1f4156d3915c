"""Decides which requests run, and holds their pages."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from decode.core.request import Request
from decode.kv_cache.cache import PagedCache
from decode.kv_cache.page_pool import page_key


class Scheduler:
    """First come, first served. Pages are taken as a text grows; when they run out, the newest request gives way."""

    def __init__(self, cache: PagedCache, max_batch_size: int, num_lookahead_slots: int, reuse: bool) -> None:
        """`num_lookahead_slots` is how many entries after its context a request's step may write."""
        self.cache, self.pool, self.num_lookahead_slots, self.reuse = cache, cache.pool, num_lookahead_slots, reuse
        self.free_rows = list(range(max_batch_size))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self.preemptions = 0

    def admit(self) -> None:
        while self.waiting and self.free_rows and self._start(self.waiting[0]):
            self.running.append(self.waiting.popleft())

    def grow(self, requests: Sequence[Request], ahead: int = 0) -> bool:
        """Gives all of them room for a step that begins up to `ahead` tokens on, or else none of them."""
        reaches = [
            min(request.num_computed_tokens + ahead, request.max_length) + self.num_lookahead_slots
            for request in requests
        ]
        missing = [max(0, self.cache.pages_for(n) - len(r.pages)) for r, n in zip(requests, reaches, strict=True)]
        if sum(missing) > self.pool.free:
            return False
        pages = self.pool.take(sum(missing))
        for request, count in zip(requests, missing, strict=True):
            request.pages += [pages.pop() for _ in range(count)]
        return True

    def preempt(self) -> None:
        """The newest request goes back to the head of the queue. It keeps its tokens, and will read them again."""
        request = self.running[-1]
        self.release(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def release(self, request: Request) -> None:
        self.running.remove(request)
        self.free_rows.append(request.row)
        self.pool.observed.update(request.pages[: request.num_drafter_tokens // self.cache.page_size])
        self.pool.give_back(request.pages)
        request.pages, request.page_keys = [], []

    def publish(self, request: Request) -> None:
        """Offers the pages that it has filled to later requests."""
        known = len(request.page_keys)
        for index, key in enumerate(self._keys(request, request.num_computed_tokens), start=known):
            self.pool.publish(request.pages[index], key)
            request.page_keys.append(key)
        if len(request.page_keys) > known:
            self.pool.observed.update(request.pages[: request.num_drafter_tokens // self.cache.page_size])

    def _start(self, request: Request) -> bool:
        shared, keys = [], []
        # The last token is always read, for the logits and the drafter's state that follow it.
        for key in self._keys(request, request.context_length - 1):
            if key not in self.pool.by_key:
                break
            shared.append(self.pool.by_key[key])
            keys.append(key)
        new = self.cache.pages_for(len(request.tokens) + self.num_lookahead_slots) - len(shared)
        # A page is left for each running request, or this one would soon be pre-empted.
        if new + sum(page in self.pool.idle for page in shared) + len(self.running) > self.pool.free:
            return False
        self.pool.share(shared)
        request.row, request.pages, request.page_keys = self.free_rows.pop(), shared + self.pool.take(new), keys
        observed = next((n for n, page in enumerate(shared) if page not in self.pool.observed), len(shared))
        request.num_computed_tokens, request.num_drafter_tokens = (
            len(shared) * self.cache.page_size,
            observed * self.cache.page_size,
        )
        if not request.reply:
            request.num_cached_tokens = request.num_computed_tokens
        return True

    def _keys(self, request: Request, end: int) -> Iterator[bytes]:
        """Of the whole pages before `end` that have none yet."""
        if not self.reuse or request.encoder_len:  # an encoder's entries depend on the tokens after them
            return
        size, key = self.cache.page_size, request.page_keys[-1] if request.page_keys else b""
        for index in range(len(request.page_keys), min(end, len(request.tokens) - 1) // size):
            # A head's entry at position t is made from token t + 1.
            yield (key := page_key(key, request.tokens[index * size : (index + 1) * size + 1]))


def next_chunk(requests: Sequence[Request], left: Callable[[Request], int], budget: int) -> tuple[list[Request], int]:
    """The first request with tokens `left` to read and those like it, and the width of their pass."""
    first = next((request for request in requests if left(request) > 0), None)
    if first is None:
        return [], 0
    width = min(left(first), budget)
    # A row is padded to the group's width, so much shorter ones wait for a group of their own.
    alike = [request for request in requests if left(request) >= 0.85 * width]
    return alike[: budget // width], width
