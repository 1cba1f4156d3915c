"""One prompt on its way through the engine, and the rules that end it."""

import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from heads.errors import require, require_not_negative, require_positive


@dataclass
class SamplingParams:
    """Greedy unless `temperature`, `top_k` or `top_p` is set. One seed gives one text, with any drafter."""

    max_tokens: int = 32
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    n: int = 1  # replies to the prompt; `LLM` makes a request of each
    logprobs: int | None = None  # report each token's, and those of this many of the likeliest
    draft_tokens: Sequence[int] | None = None  # the caller's guess at how the reply begins
    draft_logits: Any = None  # [len(draft_tokens), V]: the distributions from which it sampled them

    def __post_init__(self) -> None:
        require_positive(self, "max_tokens")
        require_not_negative(self, "temperature", "top_k", "top_p")
        require((self.top_p or 0) <= 1, f"top_p is {self.top_p}. Use a share from 0 to 1.")
        require(all(self.stop_strings), "stop holds an empty string, which would match at once. Remove it.")

    def check(self, vocab_size: int) -> None:
        """Refuses what this model cannot honour."""
        require(
            all(0 <= token < vocab_size for token in self.draft_tokens or ()),
            f"draft_tokens has ids outside 0 to {vocab_size - 1}. Encode the draft with this model's tokenizer.",
        )

    @property
    def needs_tokens(self) -> bool:
        """Whether staging a step reads the request's tokens, so that it must wait for the last one."""
        return False

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    @property
    def effective_temperature(self) -> float:
        """0 for every spelling of greedy."""
        if self.top_k == 1 or self.top_p == 0 or (self.temperature, self.top_k, self.top_p) == (None,) * 3:
            return 0.0
        return 1.0 if self.temperature is None else self.temperature


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token


@dataclass
class Acceptance:
    """Counts verify steps by the tokens that they emitted. The token from the prompt's pass is no step."""

    steps: Counter[int] = field(default_factory=Counter)
    drafts: int = 0  # the steps that had one
    drafted: int = 0  # their draft tokens

    @classmethod
    def of(cls, emitted: Iterable[int]) -> "Acceptance":
        return cls(Counter(emitted))

    def count(self, emitted: int, drafted: int) -> None:
        self.steps[emitted] += 1
        self.drafts += drafted > 0
        self.drafted += drafted

    @property
    def accepted(self) -> int:
        """Draft tokens."""
        return sum((tokens - 1) * count for tokens, count in self.steps.items())

    @property
    def length(self) -> float:
        """Tokens a step, the bonus token included, so plain decoding has 1."""
        return 1 + self.accepted / max(self.steps.total(), 1)

    def by_depth(self, max_depth: int) -> list[float]:
        """For depths from 1: of the steps that got past the depth before, the share that got past this one."""
        reached = [sum(n for tokens, n in self.steps.items() if tokens > d) for d in range(max_depth + 1)]
        return [reached[d + 1] / max(reached[d], 1) for d in range(max_depth)]


class Request:
    def __init__(
        self, prompt: Sequence[int], params: SamplingParams, tokenizer: Any, eos_ids: set[int], room: int
    ) -> None:
        """`room` is the most tokens that prompt and reply may have together."""
        self.params, self.tokenizer = params, tokenizer
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.max_length = min(room, len(prompt) + params.max_tokens)
        self.seed = (secrets.randbits(63) if params.seed is None else params.seed) % 2**63
        self.stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_ids)}
        self.finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
        self.error: Exception | None = None
        self.logprobs: list[dict[int, Logprob]] = []  # for each token of the reply, if they are asked for
        self.stop_reason: str | int | None = None
        self.acceptance = Acceptance()
        # The engine's share.
        self.pages: list[int] = []
        self.page_keys: list[bytes] = []  # of the pages that are full
        self.row = 0  # in the drafters' tables; it changes when the request is pre-empted
        self.cached = 0  # the tokens that have KV
        self.observed = 0  # of those, the ones that the drafter has seen
        self.reused = 0  # the prompt tokens whose KV an earlier request left
        self.encoded = 0  # the tokens that an encoder reads; the decoder's first comes after them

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
        reply, keep_stop = self.reply, self.params.include_stop_str_in_output
        if reply and reply[-1] in self.stop_ids and not keep_stop:
            reply.pop()
        text = self._decode(reply)
        if isinstance(self.stop_reason, str):
            return text[: text.index(self.stop_reason) + keep_stop * len(self.stop_reason)]
        return text

    @property
    def settled_text(self) -> str:
        """The text without what may still change: half a character, or the start of a stop string."""
        if self.finish_reason:
            return self.text
        text = self.text.rstrip("\ufffd")
        return text[: max(0, len(text) + 1 - max(map(len, self.params.stop_strings), default=1))]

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
            elif stop := self._stop_string():
                self.finish_reason, self.stop_reason = "stop", stop
            elif len(self.tokens) == self.max_length:
                self.finish_reason = "length"
            if self.finish_reason:
                return count
        return len(tokens)

    def _stop_string(self) -> str | None:
        stops = self.params.stop_strings
        if not stops:
            return None
        # A token holds a byte or more, so a new match lies in the last few, and the work stays bounded.
        span = max(len(stop.encode()) for stop in stops) + 8
        tail = self._decode(self.tokens[max(self.prompt_length, len(self.tokens) - span) :])
        if not any(stop in tail for stop in stops):
            return None
        text = self._decode(self.reply)
        return min((stop for stop in stops if stop in text), key=text.index, default=None)

    def _decode(self, tokens: list[int]) -> str:
        skip = self.params.skip_special_tokens
        return self.tokenizer.decode(tokens, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
