"""Decides which requests run, and which pages of the KV cache they hold."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, takewhile

from decode.core.request import Request
from decode.kv_cache.cache import PagedCache
from decode.kv_cache.page_pool import page_key
from decode.kv_cache.page_table import PageUpdates
from spec_kernels.inference.recurrent.metadata import AcceptedPaths


class Scheduler:
    """Admits requests in order of arrival, and allocates pages as they grow. If pages run out, it preempts."""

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
        # These requests have found the end of their prompt in a page that is not full, which the next step copies.
        self._pages_to_copy: dict[Request, int] = {}

    def admit(self) -> None:
        """Starts waiting requests, in order, while there are rows and pages for them.

        A request keeps its place and waits while another prefills the prefix that it needs next, and then shares that.
        """
        for request in list(islice(self.waiting, len(self.free_rows))):
            request.prefix_keys = request.prefix_keys or self._prefix_keys(request)
            num_hits = sum(1 for _ in takewhile(self.pool.by_key.__contains__, request.prefix_keys))
            if self._is_being_prefilled(request, num_hits):
                continue
            if not self._try_start(request, num_hits):
                return
            self.waiting.remove(request)
            self.running.append(request)

    def grow(self, requests: Sequence[Request], ahead: int = 0) -> bool:
        """Allocates pages for a step that starts up to `ahead` tokens later: for all of the requests, or for none."""
        missing = [self._missing_pages(request, ahead) for request in requests]
        if sum(missing) > self.pool.free:
            return False
        pages = self.pool.take(sum(missing))
        for request, count in zip(requests, missing, strict=True):
            request.pages += [pages.pop() for _ in range(count)]
        return True

    def preempt(self, request: Request | None = None) -> None:
        """Moves a request, by default the newest, to the front of the queue. Its tokens are prefilled again."""
        request = request or self.running[-1]
        self.release(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def release(self, request: Request) -> None:
        """Frees a running request's row and pages."""
        self.running.remove(request)
        self.free_rows.append(request.row)
        self._pages_to_copy.pop(request, None)
        self.pool.release(request.pages)
        request.pages = []
        request.page_keys = []
        request.prefix_keys = []
        request.num_mapped_pages = 0

    def publish(self, request: Request) -> None:
        """Adds the pages that a request has filled to the prefix cache, and the page in which its prompt ends."""
        num_published = len(request.page_keys)
        for index, key in enumerate(self._new_page_keys(request, request.num_computed_tokens), start=num_published):
            self._publish_page(request.pages[index], key)
            request.page_keys.append(key)
        if request.prefix_keys and request.num_uncomputed_tokens <= 0:
            self._publish_page(request.pages[len(request.prefix_keys) - 1], request.prefix_keys[-1])
            request.prefix_keys = []

    @property
    def page_copies(self) -> dict[int, int]:
        """Maps each page that the next step must fill by copying to the page that it copies."""
        return {request.pages[len(request.page_keys)]: source for request, source in self._pages_to_copy.items()}

    def page_updates(self) -> PageUpdates:
        """Returns what the device must change before the next step."""
        return PageUpdates.of(self.running, self.page_copies)

    def slide_windows(self, chunks: Mapping[Request, int]) -> None:
        """Hears of the next step's chunks before it is planned. See `WindowScheduler`."""

    def state_saves(self, chunks: Mapping[Request, int]) -> AcceptedPaths | None:
        """Says which recurrent states the next step must save. See `RecurrentScheduler`."""
        return None

    def publish_reply(self, request: Request) -> None:
        """Hears of a request that has ended exactly where the device stopped. Its full pages are published already."""

    def record_launch(self) -> None:
        """Notes that a step has made the device's page table current, and has copied the pages."""
        for request in self.running:
            request.num_mapped_pages = len(request.pages)
        self._pages_to_copy = {}

    def record_failed_launch(self) -> None:
        """The step may have overwritten the pages that were to be copied, so those tokens are prefilled instead."""
        for request in self._pages_to_copy:
            request.num_computed_tokens = len(request.page_keys) * self.cache.page_size
        self._pages_to_copy = {}

    def restart_damaged(self, requests: Sequence[Request]) -> None:
        """Preempts the requests that cannot go on after a step for these has failed. Pages alone need no such care."""

    def missed_by_drafter(self, requests: Sequence[Request]) -> dict[Request, range]:
        """Returns the positions that the drafter must catch up on. A page that requests share is given to the first."""
        behind = [request for request in requests if request.num_drafter_tokens < request.num_computed_tokens]
        page_size = self.cache.page_size
        claimed: set[int] = set()
        missed = {}
        for request in behind:
            start = request.num_drafter_tokens
            # The last token is never left out, because the drafter's state follows from it.
            for page in request.pages[start // page_size : (request.num_computed_tokens - 1) // page_size]:
                if page not in claimed and page not in self.pool.with_drafter_state:
                    break
                start += page_size - start % page_size
            claimed.update(request.pages[: request.num_computed_tokens // page_size])
            missed[request] = range(start, request.num_computed_tokens)
        return missed

    def record_drafter_caught_up(self, request: Request) -> None:
        page_size = self.cache.page_size
        first_new_page = request.num_drafter_tokens // page_size
        request.num_drafter_tokens = request.num_computed_tokens
        self.pool.with_drafter_state.update(request.pages[first_new_page : request.num_drafter_tokens // page_size])

    def _publish_page(self, page: int, key: bytes) -> None:
        self.pool.publish(page, key)

    def _missing_pages(self, request: Request, ahead: int) -> int:
        ahead += request.num_added_slots
        num_slots = min(request.num_computed_tokens + ahead, request.max_length) + self.num_lookahead_slots
        return max(0, self.cache.pages_for(num_slots) - len(request.pages))

    def _is_being_prefilled(self, request: Request, index: int) -> bool:
        """Tells whether a running request is about to compute the page that has this index in `request`."""
        wanted = request.prefix_keys[index : index + 1]
        return bool(wanted) and any(
            other.prefix_keys[index : index + 1] == wanted and len(other.page_keys) <= index for other in self.running
        )

    def _try_start(self, request: Request, num_hits: int) -> bool:
        """Gives a request a row and the pages for its tokens. Returns false if too few pages are free."""
        page_size = self.cache.page_size
        num_cached_tokens, keys = self._reusable_prefix(request, num_hits)
        hits = [self.pool.by_key[key] for key in keys]
        shared_pages = hits[: num_cached_tokens // page_size]
        num_new = self.cache.pages_for(len(request.tokens) + self.num_lookahead_slots) - len(shared_pages)
        num_idle = sum(page in self.pool.idle for page in shared_pages)
        # One page is left free for each running request, or this one would soon be preempted.
        if num_new + num_idle + len(self.running) > self.pool.free:
            return False

        self.pool.share(shared_pages)
        request.row = self.free_rows.pop()
        request.pages = shared_pages + self.pool.take(num_new)
        request.page_keys = request.prefix_keys[: len(shared_pages)]
        if len(hits) > len(shared_pages):  # Each request goes on writing to that page, so each needs its own.
            self._pages_to_copy[request] = hits[-1]
        drafter_pages = list(takewhile(lambda page: page in self.pool.with_drafter_state, shared_pages))
        # An encoder reads its tokens in a pass of its own, before the request's first step.
        request.num_computed_tokens = request.encoder_len + num_cached_tokens
        request.num_drafter_tokens = request.encoder_len + len(drafter_pages) * page_size
        if not request.reply:
            request.num_cached_tokens = num_cached_tokens
        return True

    def _reusable_prefix(self, request: Request, num_hits: int) -> tuple[int, list[bytes]]:
        """Returns how many tokens a request need not compute, and the keys of the pages that hold them."""
        return min(num_hits * self.cache.page_size, reusable_tokens(request)), request.prefix_keys[:num_hits]

    def _prefix_keys(self, request: Request) -> list[bytes]:
        """Returns a key for each page of tokens that a waiting request could reuse. The last page may not be full."""
        end = reusable_tokens(request)
        keys = list(self._new_page_keys(request, end))
        start = len(keys) * self.cache.page_size
        if start < end and self._is_cacheable(request):
            keys.append(page_key(keys[-1] if keys else b"", request.tokens[start : end + 1]))
        return keys

    def _new_page_keys(self, request: Request, end: int) -> Iterator[bytes]:
        """Yields the keys of the full pages before position `end` that are not yet in `request.page_keys`."""
        if not self._is_cacheable(request):
            return
        page_size = self.cache.page_size
        key = request.page_keys[-1] if request.page_keys else b""
        for index in range(len(request.page_keys), min(end, len(request.tokens) - 1) // page_size):
            # The key covers one token past the page, because a head's entry at position t is made from token t + 1.
            key = page_key(key, request.tokens[index * page_size : (index + 1) * page_size + 1])
            yield key

    def _is_cacheable(self, request: Request) -> bool:
        return self.prefix_caching and not request.encoder_len  # An encoder's entries depend on the tokens after them.


def reusable_tokens(request: Request) -> int:
    """The last token of a context is always computed, for the logits and the drafter's state that follow it."""
    if request.lacks_prompt_logprobs:  # The cache holds no logits.
        return 0
    return max(0, request.context_length - 1)
