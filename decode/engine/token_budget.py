"""Shares the rows of one forward pass between the requests that are decoding, their drafts, and the prompts."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from decode.core.request import Request

PROMPT_SHARE = 0.25  # Prompts are sure of this share of the budget, however many rows decoding takes.
OLDEST_PROMPT_SHARE = 0.25  # Shorter prompts go first, but the oldest is sure of this share, so that none starves.
MAX_VERIFY_ROWS = 512  # Past this, a pass is compute-bound on any device, and an adaptive draft cannot gain.
STEPS_TO_DOUBLE_LIMIT = 64  # After a step has run out of memory, the limit doubles each time that this many succeed.
NO_LIMIT = sys.maxsize


@dataclass(frozen=True)
class ScheduledStep:
    """Says what one step does for each request."""

    chunks: dict[Request, int]  # how many tokens of each prompt it prefills
    decoding: list[Request]
    num_draft_tokens: int  # the most that it verifies, for all the requests together

    @property
    def requests(self) -> list[Request]:
        return [*self.chunks, *self.decoding]

    @property
    def num_prompt_tokens(self) -> int:
        return sum(self.chunks.values())

    @property
    def num_rows(self) -> int:
        return self.num_prompt_tokens + len(self.decoding) + self.num_draft_tokens

    @property
    def draft_size(self) -> int:
        """Returns the most nodes that it verifies for a request on average, the root included."""
        return 1 + self.num_draft_tokens // max(1, len(self.decoding))

    def emits(self, request: Request) -> bool:
        """Tells, before the launch, whether a request gains tokens. A chunk gives one only if none follows it."""
        return request not in self.chunks or request.num_computed_tokens + self.chunks[request] == len(request.tokens)


class TokenBudget:
    """Gives each decoding request its root, then serves the prompts, and leaves the rest to adaptive drafts.

    Fixed drafts are never cut, since under some verifiers that would change the text. They come before the prompts.
    """

    def __init__(self, max_num_tokens: int, may_cut_drafts: bool, max_pass_rows: int = NO_LIMIT) -> None:
        """`max_pass_rows` is the most that the model can take in one pass."""
        self.max_num_tokens = max_num_tokens
        self.may_cut_drafts = may_cut_drafts
        self.max_pass_rows = max_pass_rows
        self.row_limit = max_pass_rows  # It binds every kind of row, and falls when a step runs out of memory.
        self._steps_at_limit = 0

    def schedule(self, prefilling: Sequence[Request], decoding: Sequence[Request], draft_size: int) -> ScheduledStep:
        """Both lists have the oldest request first. `draft_size` is what the policy has chosen."""
        decoding = list(decoding[: self.row_limit])
        num_roots = len(decoding)
        num_draft_tokens = num_roots * (min(draft_size, self.row_limit // max(1, num_roots)) - 1)

        reserved = num_roots if self.may_cut_drafts else num_roots + num_draft_tokens
        chunks = _share_among_prompts(prefilling, self.prompt_budget(reserved))

        if self.may_cut_drafts:
            rows_left = min(self.max_num_tokens, self.row_limit) - sum(chunks.values())
            num_draft_tokens = min(num_draft_tokens, min(rows_left, MAX_VERIFY_ROWS) - num_roots)
            if num_draft_tokens < num_roots:  # The drafter would run for every request, and serve only some.
                num_draft_tokens = 0
        return ScheduledStep(chunks, decoding, num_draft_tokens)

    def prompt_budget(self, reserved: int) -> int:
        """Returns how many prompt tokens a step may have beside `reserved` other rows."""
        budget = max(self.max_num_tokens - reserved, math.ceil(self.max_num_tokens * PROMPT_SHARE))
        return min(budget, self.row_limit - reserved)

    def max_rows(self, max_batch_size: int, max_verify_rows: int) -> int:
        """Returns the most rows that a step can have, where whole drafts would take up to `max_verify_rows`."""
        reserved = max_batch_size if self.may_cut_drafts else max(max_batch_size, max_verify_rows)
        return reserved + self.prompt_budget(reserved)

    def record_out_of_memory(self, num_rows: int) -> None:
        """Halves the next steps. After a step of one row the limit is lifted, as the engine fails that request."""
        self.row_limit = num_rows // 2 or self.max_pass_rows
        self._steps_at_limit = 0

    def lift_limit(self) -> None:
        self.row_limit = self.max_pass_rows

    def record_success(self) -> None:
        self._steps_at_limit += 1
        if self._steps_at_limit == STEPS_TO_DOUBLE_LIMIT:
            self.row_limit = min(2 * self.row_limit, self.max_pass_rows)
            self._steps_at_limit = 0


def _share_among_prompts(requests: Sequence[Request], budget: int) -> dict[Request, int]:
    """Returns the length of each request's chunk, for those that get one."""
    if not requests:
        return {}
    oldest = requests[0]
    chunks = dict.fromkeys(requests, 0)
    chunks[oldest] = min(oldest.num_uncomputed_tokens, int(budget * OLDEST_PROMPT_SHARE))
    budget -= chunks[oldest]
    for request in sorted(requests, key=lambda request: request.num_uncomputed_tokens):
        extra = min(budget, request.num_uncomputed_tokens - chunks[request])
        chunks[request] += extra
        budget -= extra
    return {request: length for request, length in chunks.items() if length}
