"""Decides which requests run, and holds their pages."""

from collections.abc import Iterator

from decode.cache import PagedCache
from decode.request import Request


class Scheduler:
    """First come, first served. A request gets every page it may need at once, so none stalls later."""

    def __init__(self, cache: PagedCache, max_batch_size: int, max_num_tokens: int, scratch: int) -> None:
        """`scratch` is how many entries after its context a request's step may write."""
        self.cache, self.max_num_tokens, self.scratch = cache, max_num_tokens, scratch
        self.free_rows = list(range(max_batch_size))
        self.running: list[Request] = []

    def admit(self, request: Request) -> bool:
        pages = self.cache.pages_for(request.max_length + self.scratch)
        if not self.free_rows or pages > len(self.cache.free_pages):
            return False
        request.row, request.pages = self.free_rows.pop(), self.cache.take(pages)
        self.running.append(request)
        return True

    def release(self, request: Request) -> None:
        self.running.remove(request)
        self.free_rows.append(request.row)
        self.cache.give_back(request.pages)
        request.pages = []

    def prompt_chunks(self) -> Iterator[tuple[list[Request], int]]:
        """Groups of requests, and how many prompt tokens each reads next, until all prompts are cached."""

        def left(request: Request) -> int:
            return request.prompt_length - request.cached

        while waiting := sorted((r for r in self.running if left(r) > 0), key=left, reverse=True):
            width = min(left(waiting[0]), self.max_num_tokens)
            # A row is padded to the group's width, so much shorter prompts wait for a group of their own.
            alike = [request for request in waiting if left(request) >= 0.85 * width]
            yield alike[: self.max_num_tokens // width], width
