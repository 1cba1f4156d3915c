"""One prompt on its way through the engine, and the rules that end it."""

import secrets
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from decode.core.detokenizer import ReplyText
from decode.core.sampling_params import SamplingParams
from decode.core.stats import SpecDecodeStats


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token


class TokenCounts:
    """A text's distinct tokens, in arrays that a step copies whole, so that Python handles each token only once."""

    def __init__(self) -> None:
        self.token_ids, self.in_reply = array("i"), array("i")
        self.places: dict[int, int] = {}
        self.length = 0

    def add(self, token: int, in_reply: bool) -> None:
        if token not in self.places:
            self.places[token] = len(self.token_ids)
            self.token_ids.append(token)
            self.in_reply.append(0)
        self.in_reply[self.places[token]] += in_reply
        self.length += 1


class Request:
    def __init__(
        self, prompt: Sequence[int], params: SamplingParams, tokenizer: Any, eos_ids: set[int], room: int
    ) -> None:
        """`room` is the most tokens that prompt and reply may have together."""
        self.params = params
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.max_length = min(room, len(prompt) + params.max_tokens)
        self.min_length = min(room, len(prompt) + (params.min_tokens or 0))
        self.seed = (secrets.randbits(63) if params.seed is None else params.seed) % 2**63
        eos_ids = eos_ids if params.end_id is None else {params.end_id}
        self.stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_ids)}
        self.finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
        self.error: Exception | None = None
        self.logprobs: list[dict[int, Logprob]] = []  # for each token of the reply, if they are asked for
        self.stop_reason: str | int | None = None
        self.acceptance = SpecDecodeStats()
        self._text, self._tally = ReplyText(self.tokens, params, tokenizer, self.stop_ids), TokenCounts()
        # The engine's share.
        self.pages: list[int] = []
        self.page_keys: list[bytes] = []  # of the pages that are full
        self.row = 0  # in the drafters' tables; it changes when the request is pre-empted
        self.num_computed_tokens = 0  # the tokens that have KV
        self.num_drafter_tokens = 0  # of those, the ones that the drafter has seen
        self.num_cached_tokens = 0  # the prompt tokens whose KV an earlier request left
        self.encoder_len = 0  # the tokens that an encoder reads; the decoder's first comes after them

    @property
    def context_length(self) -> int:
        """The tokens that need KV before a step. A caller's draft hangs under the prompt's last token."""
        return len(self.tokens) - bool(len(self.tokens) > self.prompt_length or self.params.draft_tokens)

    def fail(self, error: Exception) -> None:
        """Ends this request alone. A drafter may call it while it stages a step."""
        self.finish_reason, self.error = "error", error

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def text(self) -> str:
        """Tokens are decoded only once this is read, or if there are stop strings."""
        return self._text.read(settled=False)

    @property
    def settled_text(self) -> str:
        """The text without what may still change: half a character, or the start of a stop string."""
        return self._text.read(settled=not self.finish_reason)

    def tally(self) -> TokenCounts:
        """Of the tokens so far, without an encoder's."""
        for position in range(self.encoder_len + self._tally.length, len(self.tokens)):
            self._tally.add(self.tokens[position], in_reply=position >= self.prompt_length)
        return self._tally

    def emit(self, tokens: Sequence[int], logprobs: Sequence[dict[int, Logprob]] | None = None) -> int:
        """Takes tokens one by one, as plain decoding would, and says how many it took before it ended."""
        for count, token in enumerate(tokens, start=1):
            self.tokens.append(token)
            if logprobs and (top := self.params.logprobs) is not None:
                entries = logprobs[count - 1].items()
                self.logprobs.append({other: entry for other, entry in entries if other == token or entry.rank <= top})
            if token in self.stop_ids:
                self.finish_reason = "stop"
                self.stop_reason = token if token in (self.params.stop_token_ids or ()) else None
            elif stop := self._text.stop_string():
                self.finish_reason, self.stop_reason = "stop", stop
            elif len(self.tokens) == self.max_length:
                self.finish_reason = "length"
            if self.finish_reason:
                return count
        return len(tokens)
