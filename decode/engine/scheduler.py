"""Decides which requests run, allocates their KV cache pages, and looks up their prefixes in the prefix cache."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from decode.core.request import Request
from decode.kv_cache.cache import PagedCache
from decode.kv_cache.page_pool import page_key

# A row is padded to the width of its prefill chunk. A request that would fill less than this waits for another chunk.
MIN_CHUNK_FILL = 0.85


class Scheduler:
    """Serves requests in order of arrival, and allocates pages as they grow. If pages run out, it preempts."""

    def __init__(self, cache: PagedCache, max_batch_size: int, num_lookahead_slots: int, prefix_caching: bool) -> None:
        """`num_lookahead_slots` is how many entries after its context a request's step may write."""
        self.cache = cache
        self.pool = cache.pool
        self.num_lookahead_slots = num_lookahead_slots
        self.prefix_caching = prefix_caching
        self.free_rows = list(range(max_batch_size))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self.preemptions = 0

    def admit(self) -> None:
        """Starts waiting requests, in order, while there are rows and pages for them."""
        while self.waiting and self.free_rows and self._try_start(self.waiting[0]):
            self.running.append(self.waiting.popleft())

    def grow(self, requests: Sequence[Request], ahead: int = 0) -> bool:
        """Allocates pages for a step that starts up to `ahead` tokens later: for all of the requests, or for none."""
        missing = [self._missing_pages(request, ahead) for request in requests]
        if sum(missing) > self.pool.free:
            return False
        pages = self.pool.take(sum(missing))
        for request, count in zip(requests, missing, strict=True):
            request.pages += [pages.pop() for _ in range(count)]
        return True

    def preempt(self) -> None:
        """Moves the newest request to the front of the queue. It keeps its tokens, which are prefilled again."""
        request = self.running[-1]
        self.release(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def release(self, request: Request) -> None:
        """Frees a running request's row and pages."""
        self.running.remove(request)
        self.free_rows.append(request.row)
        self._mark_drafter_state(request)
        self.pool.release(request.pages)
        request.pages = []
        request.page_keys = []

    def publish(self, request: Request) -> None:
        """Adds the pages that a request has filled to the prefix cache."""
        num_published = len(request.page_keys)
        for index, key in enumerate(self._new_page_keys(request, request.num_computed_tokens), start=num_published):
            self.pool.publish(request.pages[index], key)
            request.page_keys.append(key)
        if len(request.page_keys) > num_published:
            self._mark_drafter_state(request)

    def _missing_pages(self, request: Request, ahead: int) -> int:
        num_slots = min(request.num_computed_tokens + ahead, request.max_length) + self.num_lookahead_slots
        return max(0, self.cache.pages_for(num_slots) - len(request.pages))

    def _mark_drafter_state(self, request: Request) -> None:
        self.pool.with_drafter_state.update(request.pages[: request.num_drafter_tokens // self.cache.page_size])

    def _try_start(self, request: Request) -> bool:
        """Gives a request a row and the pages for its tokens. Returns false if too few pages are free."""
        keys = self._cached_prefix_keys(request)
        cached_pages = [self.pool.by_key[key] for key in keys]
        num_new = self.cache.pages_for(len(request.tokens) + self.num_lookahead_slots) - len(cached_pages)
        num_idle = sum(page in self.pool.idle for page in cached_pages)
        # One page is left free for each running request, or this one would soon be preempted.
        if num_new + num_idle + len(self.running) > self.pool.free:
            return False

        self.pool.share(cached_pages)
        request.row = self.free_rows.pop()
        request.pages = cached_pages + self.pool.take(num_new)
        request.page_keys = keys
        drafter_pages = list(takewhile(lambda page: page in self.pool.with_drafter_state, cached_pages))
        request.num_computed_tokens = len(cached_pages) * self.cache.page_size
        request.num_drafter_tokens = len(drafter_pages) * self.cache.page_size
        if not request.reply:
            request.num_cached_tokens = request.num_computed_tokens
        return True

    def _cached_prefix_keys(self, request: Request) -> list[bytes]:
        """Returns the keys of the request's first pages, as far as the prefix cache has them."""
        # The last token is always computed, for the logits and the drafter's state that follow it.
        keys = self._new_page_keys(request, request.context_length - 1)
        return list(takewhile(lambda key: key in self.pool.by_key, keys))

    def _new_page_keys(self, request: Request, end: int) -> Iterator[bytes]:
        """Yields the keys of the full pages before position `end` that are not yet in `request.page_keys`."""
        if not self.prefix_caching or request.encoder_len:  # An encoder's entries depend on the tokens after them.
            return
        page_size = self.cache.page_size
        key = request.page_keys[-1] if request.page_keys else b""
        for index in range(len(request.page_keys), min(end, len(request.tokens) - 1) // page_size):
            # The key covers one token past the page, because a head's entry at position t is made from token t + 1.
            key = page_key(key, request.tokens[index * page_size : (index + 1) * page_size + 1])
            yield key


def next_chunk(
    requests: Sequence[Request], tokens_left: Callable[[Request], int], budget: int
) -> tuple[list[Request], int]:
    """Returns the requests of the next prefill chunk and its width, which the first request with tokens left sets."""
    first = next((request for request in requests if tokens_left(request) > 0), None)
    if first is None:
        return [], 0
    width = min(tokens_left(first), budget)
    long_enough = [request for request in requests if tokens_left(request) >= MIN_CHUNK_FILL * width]
    return long_enough[: budget // width], width
