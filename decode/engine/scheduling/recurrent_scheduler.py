"""Caches prefixes for a hybrid target, which can go on only from a token at which its recurrent state was saved."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from decode.core.request import Request
from decode.core.staging import int_vector
from decode.engine.runner.recurrent_states import RecurrentStates
from decode.engine.scheduling.scheduler import Scheduler, reusable_tokens
from decode.kv_cache.cache import PagedCache
from decode.kv_cache.page_pool import page_key
from spec_kernels.inference.recurrent.metadata import NO_SLOT, AcceptedPaths

# In the next turn, a chat template may render this many of a prompt's last tokens otherwise, such as an open <think>.
TEMPLATE_TAIL = 8


class SavedState(NamedTuple):
    slot: int
    length: int  # the tokens that it has read


class RecurrentScheduler(Scheduler):
    """Keeps each saved state under the key of the page, full or not, that ends where the state does.

    A state is saved at the end of a prompt, at the last page boundary before that prompt's tail, and at the end of a
    reply. One more is saved where a prompt leaves the cached pages, since that is where a shared system prompt ends.
    """

    def __init__(
        self,
        states: RecurrentStates,
        cache: PagedCache,
        max_batch_size: int,
        num_lookahead_slots: int,
        prefix_caching: bool,
    ) -> None:
        super().__init__(cache, max_batch_size, num_lookahead_slots, prefix_caching and bool(states.saved_slots))
        self.states = states
        self.saved: dict[bytes, SavedState] = {}  # the least recently used first
        self._wanted: dict[Request, dict[bytes, int]] = {}  # the key and length of each state that a prefill saves
        self._being_saved: dict[bytes, SavedState] = {}  # by the step that was planned last
        # These two hold only while the engine recovers from a step that has failed.
        self._without_last_page: list[Request] = []
        self._is_damaged = False  # whether that step had begun to commit

    def release(self, request: Request) -> None:
        super().release(request)
        self._wanted.pop(request, None)

    def state_saves(self, chunks: Mapping[Request, int]) -> AcceptedPaths | None:
        """Evicts states to make room. The new ones can be found only once the step has been launched."""
        self._being_saved = {}
        paths = []
        first_row = 0
        for request, num_rows in chunks.items():
            start = request.num_computed_tokens
            for key, length in self._wanted.get(request, {}).items():
                is_due = start < length <= start + num_rows and key not in self.saved and key not in self._being_saved
                if is_due and (slot := self._free_slot()) is not None:
                    self._being_saved[key] = SavedState(slot, length)
                    paths.append((first_row, length - start, request.row if start else NO_SLOT, slot))
            first_row += num_rows
        if not paths:
            return None
        starts, lengths, sources, destinations = map(int_vector, zip(*paths, strict=True))
        return AcceptedPaths(torch.arange(first_row), starts, lengths, sources, destinations, max(chunks.values()))

    def publish_reply(self, request: Request) -> None:
        """The request's row holds the state before its last token."""
        if not self.prefix_caching or self._is_damaged:
            return
        length = request.num_computed_tokens
        key = self._key_at(request, request.page_keys, length)
        self.pool.publish(request.pages[self._page_index(length)], key)
        if key not in self.saved and (slot := self._free_slot()) is not None:
            self.states.copies.append((request.row, slot))
            self.saved[key] = SavedState(slot, length)

    def record_launch(self) -> None:
        super().record_launch()
        self.saved |= self._being_saved
        self._being_saved = {}

    def record_failed_launch(self) -> None:
        self._without_last_page = list(self._pages_to_copy)
        self._is_damaged = self.states.has_begun_commit
        self._being_saved = {}
        super().record_failed_launch()

    def restart_damaged(self, requests: Sequence[Request]) -> None:
        """A state cannot go back: neither to the start of a page that was not copied, nor to before a commit."""
        damaged = {*self._without_last_page, *(requests if self._is_damaged else ())}
        for request in self.running[::-1]:
            if request in damaged:
                self.preempt(request)
        self._without_last_page = []
        self._is_damaged = False

    def _try_start(self, request: Request, num_hits: int) -> bool:
        length, keys = self._reusable_prefix(request, num_hits)
        if not super()._try_start(request, num_hits):
            return False
        if length:
            self.saved[keys[-1]] = self.saved.pop(keys[-1])
            self.states.copies.append((self.saved[keys[-1]].slot, request.row))
        if self.prefix_caching:
            ends = sorted(end for end in set(self._ends_to_save(request, num_hits)) if end > length)
            self._wanted[request] = {self._key_at(request, request.prefix_keys, end): end for end in ends}
        return True

    def _ends_to_save(self, request: Request, num_hits: int) -> Iterator[int]:
        page_size = self.cache.page_size
        end = reusable_tokens(request)
        yield min(num_hits * page_size, end)
        yield (end - TEMPLATE_TAIL) // page_size * page_size
        yield end

    def _reusable_prefix(self, request: Request, num_hits: int) -> tuple[int, list[bytes]]:
        """Finds the longest saved state whose pages are all still there."""
        limit = min(reusable_tokens(request), (num_hits + 1) * self.cache.page_size)
        for length in sorted({state.length for state in self.saved.values() if state.length <= limit}, reverse=True):
            key = self._key_at(request, request.prefix_keys, length)
            if key in self.saved and key in self.pool.by_key:
                return length, [*request.prefix_keys[: self._page_index(length)], key]
        return 0, []

    def _page_index(self, length: int) -> int:
        """Returns which page holds the last of this many tokens."""
        return (length - 1) // self.cache.page_size

    def _key_at(self, request: Request, page_keys: Sequence[bytes], length: int) -> bytes:
        """Returns the key of a page that ends after `length` tokens. `page_keys` has those of the pages before it."""
        index = self._page_index(length)
        tokens = request.tokens[index * self.cache.page_size : length + 1]
        return page_key(page_keys[index - 1] if index else b"", tokens)

    def _free_slot(self) -> int | None:
        """Evicts the least recently used state if need be. Returns None if the next step writes every slot."""
        taken = {state.slot for state in (*self.saved.values(), *self._being_saved.values())}
        for slot in self.states.saved_slots:
            if slot not in taken:
                return slot
        return self.saved.pop(next(iter(self.saved))).slot if self.saved else None
