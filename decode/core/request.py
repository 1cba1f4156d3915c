"""Holds the state of one request on its way through the engine, and decides when it is finished."""

import secrets
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from decode.core.detokenizer import ReplyText
from decode.core.prediction import Prediction
from decode.core.sampling_params import SamplingParams
from decode.core.stats import SpecDecodeStats
from decode.grammar.matcher import GrammarMatcher
from decode.grammar.value_lookup import ValueLookup

SEED_BITS = 63  # A seed must fit in a signed 64-bit tensor.
MAX_ADDED_DRAFT_TOKENS = 48  # A grammar or a prediction adds at most this many nodes to a step's draft.


@dataclass(frozen=True)
class Logprob:
    """Holds a token's logprob, and its rank in the vocabulary."""

    logprob: float
    rank: int  # 1 for the likeliest token


class TokenCounts:
    """Counts a text's distinct tokens, in arrays that a step copies whole, so Python handles each token only once."""

    def __init__(self) -> None:
        self.token_ids = array("i")
        self.reply_counts = array("i")  # how often each of them occurs in the reply
        self.indices: dict[int, int] = {}  # each token's index in the two arrays
        self.length = 0  # the tokens counted so far

    def add(self, token: int, in_reply: bool) -> None:
        if token not in self.indices:
            self.indices[token] = len(self.token_ids)
            self.token_ids.append(token)
            self.reply_counts.append(0)
        if in_reply:
            self.reply_counts[self.indices[token]] += 1
        self.length += 1


class Request:
    """Holds one prompt, the reply generated so far, and the request's place in the KV cache."""

    def __init__(
        self, prompt: Sequence[int], params: SamplingParams, tokenizer: Any, eos_ids: set[int], room: int
    ) -> None:
        """`room` is the max number of tokens that the prompt and the reply may have together."""
        self.params = params
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.max_length = min(room, len(prompt) + params.max_tokens)
        self.min_length = min(room, len(prompt) + (params.min_tokens or 0))
        seed = secrets.randbits(SEED_BITS) if params.seed is None else params.seed
        self.seed = seed % 2**SEED_BITS
        self.stop_ids = _stop_ids(params, eos_ids)
        self.finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
        self.error: Exception | None = None
        self.logprobs: list[dict[int, Logprob]] = []  # for each token of the reply, if they are asked for
        # If they are asked for, entry i is for the token after the prompt's token i.
        self.prompt_logprobs: list[dict[int, Logprob]] = []
        self.stop_reason: str | int | None = None
        self.acceptance = SpecDecodeStats()
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._room = room
        self._text = ReplyText(self.tokens, params, tokenizer, self.stop_ids)
        self._token_counts = TokenCounts()
        # The engine sets the rest.
        self.matcher: GrammarMatcher | None = None
        self.value_lookup: ValueLookup | None = None
        self.prediction: Prediction | None = None
        self.pages: list[int] = []
        self.page_keys: list[bytes] = []  # the prefix cache's keys for the pages that are full
        self.prefix_keys: list[bytes] = []  # the keys under which others may find what it prefills
        self.num_mapped_pages = 0  # how many of `pages` the device's page table has
        self.row = 0  # in the page table and the drafters' tables; it changes when the request is preempted
        self.num_computed_tokens = 0  # the tokens that are in the KV cache
        self.num_drafter_tokens = 0  # of those, the ones that the drafter has seen
        self.num_cached_tokens = 0  # the prompt tokens that were found in the prefix cache
        self.encoder_len = 0  # the tokens that are an encoder's input; the decoder's first comes after them

    def with_params(self, params: SamplingParams) -> "Request":
        """Returns a new request for the same prompt and model, such as for another of `n` replies."""
        request = Request(self.tokens[: self.prompt_length], params, self._tokenizer, self._eos_ids, self._room)
        request.encoder_len = self.encoder_len
        if self.matcher:
            request.matcher = GrammarMatcher(self.matcher.grammar, request.stop_ids)
            request.value_lookup = self.value_lookup
        if self.prediction:
            request.prediction = self.prediction.for_another_reply()
        return request

    @property
    def num_added_slots(self) -> int:
        """Returns how many KV cache slots a step may write for it beyond those of the drafter's tree."""
        return MAX_ADDED_DRAFT_TOKENS if self.matcher or self.prediction else 0

    @property
    def lacks_prompt_logprobs(self) -> bool:
        return self.params.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length

    @property
    def context_length(self) -> int:
        """Returns how many tokens must be in the KV cache before a decode step.

        The last token is left out if it is the root of the step's tree: a generated token, or the prompt's last
        token when the caller has supplied a draft and wants no logprobs of the prompt.
        """
        drafts_at_once = self.params.draft_tokens and self.params.prompt_logprobs is None
        last_is_root = len(self.tokens) > self.prompt_length or drafts_at_once
        return len(self.tokens) - 1 if last_is_root else len(self.tokens)

    @property
    def num_uncomputed_tokens(self) -> int:
        """Returns how many tokens are left to prefill."""
        return self.context_length - self.num_computed_tokens

    def fail(self, error: Exception) -> None:
        """Ends this request, and no other, with an error. A drafter may call it while it stages a step."""
        self.finish_reason = "error"
        self.error = error

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def text(self) -> str:
        """Returns the reply's text. Tokens are detokenised only once this is read, or if there are stop strings."""
        return self._text.read(settled=False)

    @property
    def settled_text(self) -> str:
        """Returns the text without what may still change: an incomplete character, or the start of a stop string."""
        return self._text.read(settled=not self.finish_reason)

    def token_counts(self) -> TokenCounts:
        """Returns the counts of the tokens so far, for the penalties. An encoder's tokens are left out."""
        counts = self._token_counts
        for position in range(self.encoder_len + counts.length, len(self.tokens)):
            counts.add(self.tokens[position], in_reply=position >= self.prompt_length)
        return counts

    def emit(self, tokens: Sequence[int], logprobs: Sequence[dict[int, Logprob]] | None = None) -> int:
        """Appends tokens one by one until the request ends, as plain decoding would. Returns how many it appended."""
        num_top = self.params.logprobs
        for index, token in enumerate(tokens):
            self.tokens.append(token)
            if logprobs and num_top is not None:
                self.logprobs.append(_top_logprobs(logprobs[index], token, num_top))
            self._check_stop(token)
            if self.finish_reason:
                return index + 1
        return len(tokens)

    def add_prompt_logprobs(self, start: int, logprobs: Sequence[dict[int, Logprob]]) -> None:
        """Takes the entries from position `start` on. Each one's first token is the one that came next."""
        for entries in logprobs[len(self.prompt_logprobs) - start :]:  # A preempted request is scored again.
            self.prompt_logprobs.append(_top_logprobs(entries, next(iter(entries)), self.params.prompt_logprobs or 0))

    def _check_stop(self, token: int) -> None:
        """Sets `finish_reason` if `token`, which has just been appended, ends the reply."""
        if token in self.stop_ids:
            self.finish_reason = "stop"
            self.stop_reason = token if token in (self.params.stop_token_ids or ()) else None
            return
        stop_string = self._text.stop_string()
        if stop_string:
            self.finish_reason = "stop"
            self.stop_reason = stop_string
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"


def _top_logprobs(entries: dict[int, Logprob], token: int, num_top: int) -> dict[int, Logprob]:
    """The batch may have computed more top logprobs than a request asked for."""
    return {other: entry for other, entry in entries.items() if other == token or entry.rank <= num_top}


def _stop_ids(params: SamplingParams, eos_ids: set[int]) -> set[int]:
    """Returns the tokens that end a reply. `params.end_id` takes the place of the model's EOS tokens."""
    stop_ids = set(params.stop_token_ids or ())
    if not params.ignore_eos:
        stop_ids.update(eos_ids if params.end_id is None else [params.end_id])
    return stop_ids
