"""Follows one reply through its grammar, and says what may come after the reply or after any draft of its sequel.

Each draft gets a copy of llguidance's matcher, and none is ever rolled back. Version 1.9.1 keeps its latest mask
across a rollback, and may then return that mask on another branch.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from time import thread_time
from typing import Any, NamedTuple

Branch = tuple[int, ...]  # draft tokens after the reply

MAX_ERROR_CHARACTERS = 200
MAX_GUESSED_BYTES = 64
# The engine's thread computes the masks, so a slow grammar would delay every request. A usual mask takes 0.1 ms.
# A reply ends with an error once its masks have taken this much processor time.
ALLOWED_SECONDS = 1.0
ALLOWED_SECONDS_PER_MASK = 0.02
TOO_SLOW = "it takes too long to find the allowed tokens"


@dataclass(frozen=True)
class CompiledGrammar:
    start: Any  # an `LLMatcher` that is only ever copied
    vocabulary: Any  # an `LLTokenizer`
    vocab_size: int  # of the logits


class NextTokens(NamedTuple):
    """Says what the grammar allows at one position."""

    mask: bytes  # Bit t % 8 of byte t // 8 is set if token t is allowed.
    forced: int | None = None  # where the grammar fixes the next characters, the first token of their usual spelling
    is_certain: bool = False  # whether `forced` is the only token allowed

    def allows(self, token: int) -> bool:
        return bool(self.mask[token >> 3] >> (token & 7) & 1)


class GrammarMatcher:
    """Holds one reply's state in its grammar. Only one thread may use it at a time."""

    def __init__(self, grammar: CompiledGrammar, stop_ids: Collection[int]) -> None:
        """`stop_ids` are allowed wherever the text is complete, in place of the model's own EOS tokens."""
        self.grammar = grammar
        self.stop_ids = {token for token in stop_ids if token < grammar.vocab_size}
        self.problem: str | None = None  # why some position since the last `advance` allows no token
        self._replaced_eos_ids = set(grammar.vocabulary.eos_tokens) - self.stop_ids
        self._reply_length = 0
        self._matchers: dict[Branch, Any] = {}
        self._known: dict[Branch, NextTokens] = {}
        self._seconds_left = ALLOWED_SECONDS

    def advance(self, reply: Sequence[int]) -> None:
        """Moves to the end of the reply, which may have gained any number of tokens. It must hold no stop token."""
        new_tokens = tuple(reply[self._reply_length :])
        if not new_tokens:
            return
        num_consumed = next((n for n in range(len(new_tokens), 0, -1) if new_tokens[:n] in self._matchers), 0)
        matcher = self._matcher_after(new_tokens[:num_consumed])
        if num_consumed < len(new_tokens):
            matcher.consume_tokens(list(new_tokens[num_consumed:]))
        self._matchers = {(): matcher}
        self._reply_length = len(reply)
        self._known = {}
        self.problem = None

    def after(self, branch: Branch = ()) -> NextTokens:
        """Each token of `branch` must be allowed after those before it. If the grammar fails there, none is allowed."""
        if branch not in self._known:
            self._known[branch] = self._next_tokens(branch)
        return self._known[branch]

    def _matcher_after(self, branch: Branch) -> Any:
        if branch not in self._matchers:
            matcher = (self._matcher_after(branch[:-1]) if branch else self.grammar.start).deep_copy()
            if branch:
                matcher.consume_token(branch[-1])
            self._matchers[branch] = matcher
        return self._matchers[branch]

    def _next_tokens(self, branch: Branch) -> NextTokens:
        if self._seconds_left < 0:
            return self._dead_end(TOO_SLOW)
        start = thread_time()
        matcher = self._matcher_after(branch)
        mask = bytearray(matcher.compute_bitmask())  # It comes first, since only this call lets other threads run.
        is_quick = thread_time() - start < self._seconds_left
        forced_bytes = matcher.compute_ff_bytes() if is_quick else b""
        certain_tokens = matcher.compute_ff_tokens() if forced_bytes else []
        seconds_left = self._seconds_left - (thread_time() - start)
        self._seconds_left = min(seconds_left + ALLOWED_SECONDS_PER_MASK, ALLOWED_SECONDS)
        if matcher.is_error():
            return self._dead_end(error_summary(matcher.get_error()))
        if self._seconds_left < 0:
            return self._dead_end(TOO_SLOW)

        for token in self._replaced_eos_ids:
            mask[token >> 3] &= ~(1 << (token & 7))
        if matcher.is_accepting():
            for token in self.stop_ids:
                mask[token >> 3] |= 1 << (token & 7)
        forced = certain_tokens
        if forced_bytes and not certain_tokens:  # A longer token may span these bytes and those after them.
            forced = self.grammar.vocabulary.tokenize_bytes(forced_bytes[:MAX_GUESSED_BYTES])
        return NextTokens(bytes(mask[: self._mask_bytes]), forced[0] if forced else None, bool(certain_tokens))

    def _dead_end(self, problem: str) -> NextTokens:
        self.problem = problem
        return NextTokens(bytes(self._mask_bytes))

    @property
    def _mask_bytes(self) -> int:
        return -(-self.grammar.vocab_size // 8)


def error_summary(error: str) -> str:
    """Returns the start of one of llguidance's errors, whose other lines quote the grammar."""
    line = error.strip().partition("\n")[0].rstrip(".")
    if line.startswith("NoExtension"):
        return "no text can meet it from here on"
    return line if len(line) <= MAX_ERROR_CHARACTERS else f"{line[:MAX_ERROR_CHARACTERS]}..."
