"""Builds a reply's text incrementally, at a fixed cost for each token, and finds stop strings in it.

tokenizers' `DecodeStream` decodes its whole buffer again for as long as the text ends in U+FFFD, which is
quadratic in a run of invalid bytes. Here the parts of characters go, as bytes, through a UTF-8 decoder.
"""

import codecs
import re
from collections.abc import Sequence
from threading import Lock
from typing import Any

from decode.core.sampling_params import SamplingParams

# Byte-level BPE represents a printable byte as itself, and the others, in order, as the characters from U+0100 on.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
UNPRINTABLE = [byte for byte in range(256) if byte not in PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {chr(256 + index): byte for index, byte in enumerate(UNPRINTABLE)}


class Detokenizer:
    """Turns tokens into text, one at a time."""

    def __init__(self, tokenizer: Any, skip_special_tokens: bool, preceding: Sequence[int] = ()) -> None:
        """SentencePiece drops the space that begins a text, so it matters whether any token is `preceding`."""
        self.tokenizer = tokenizer
        self.skip_special_tokens = skip_special_tokens
        self.utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.has_started = False
        self.previous: tuple[int, str] | None = None  # the last token of whole characters, and its text alone
        for token in preceding:
            self._bytes(token)

    def add(self, token: int) -> str:
        """Returns the characters that `token` completes."""
        return self.utf8.decode(self._bytes(token))

    @property
    def unfinished(self) -> str:
        """Returns U+FFFD if the text ends inside a character, and else an empty string."""
        pending_bytes, _ = self.utf8.getstate()
        return pending_bytes.decode(errors="replace")

    def _bytes(self, token: int) -> bytes:
        """Returns the bytes that `token` adds to the text."""
        alone = self._decode(token)
        # A skipped special token decodes to nothing even when it is repeated. A lone space shows the second time.
        if not alone and not self._decode(token, token):
            return b""
        is_first = not self.has_started
        self.has_started = True
        if "\ufffd" in alone:
            raw_bytes = spelled_bytes(self.tokenizer.convert_ids_to_tokens(token))
            if raw_bytes:
                return raw_bytes
        previous_token, previous_text = self.previous or (token, alone)
        self.previous = token, alone
        if is_first:
            return alone.encode()
        # Decoded after another token, this one keeps its leading space.
        return self._decode(previous_token, token)[len(previous_text) :].encode()

    def _decode(self, *tokens: int) -> str:
        skip = self.skip_special_tokens
        return self.tokenizer.decode(list(tokens), skip_special_tokens=skip, clean_up_tokenization_spaces=False)


def spelled_bytes(piece: str) -> bytes | None:
    """Returns the bytes of a byte-fallback or byte-level piece, or None for another, such as one that holds U+FFFD."""
    fallback = re.fullmatch("<0x([0-9A-Fa-f]{2})>", piece)
    if fallback:
        return bytes.fromhex(fallback[1])
    return bytes(BYTE_OF[letter] for letter in piece) if set(piece) <= BYTE_OF.keys() else None


class ReplyText:
    """Detokenises a request's tokens on demand, up to the first stop string. Any thread may call it."""

    def __init__(self, tokens: list[int], params: SamplingParams, tokenizer: Any, stop_ids: set[int]) -> None:
        """`tokens` is the request's own list, which holds the prompt now and to which the reply is appended."""
        self.tokens = tokens
        self.params = params
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        self.stop_strings = params.stop_strings
        self.includes_stop = params.include_stop_str_in_output
        self.prompt_length = len(tokens)
        self.num_processed = len(tokens)
        self.detokenizer: Detokenizer | None = None
        self.pieces: list[str] = []
        self.held_back = ""  # the longest end of the text that begins a stop string; it follows `pieces`
        self.found_stop: str | None = None
        self.lock = Lock()

    def stop_string(self) -> str | None:
        """Returns the stop string that the reply has reached, if it has reached one."""
        if self.stop_strings:
            with self.lock:
                self._catch_up()
        return self.found_stop

    def read(self, settled: bool) -> str:
        """Returns the whole text, or with `settled` only the part that no later token can change."""
        with self.lock:
            detokenizer = self._catch_up()
            text = "".join(self.pieces)
            self.pieces = [text]
            if settled or self.found_stop:
                return text + self.held_back if self.includes_stop else text
            return text + self.held_back + detokenizer.unfinished

    def _catch_up(self) -> Detokenizer:
        """Detokenises the tokens that have been appended since the last call."""
        if not self.detokenizer:
            last_of_prompt = self.tokens[self.prompt_length - 1 : self.prompt_length]
            self.detokenizer = Detokenizer(self.tokenizer, self.params.skip_special_tokens, last_of_prompt)
        for token in self.tokens[self.num_processed :]:
            self.num_processed += 1
            if token not in self.stop_ids:
                may_stop = self.num_processed - self.prompt_length > (self.params.min_tokens or 0)
                self._extend(self.detokenizer.add(token), may_stop)
            elif self.includes_stop:
                self._extend(self.detokenizer.add(token), may_stop=False)
        return self.detokenizer

    def _extend(self, new_text: str, may_stop: bool) -> None:
        """Appends text, and holds back the end of it that is a stop string or may become one."""
        text = self.held_back + new_text
        match = self._first_stop(text) if may_stop else None
        if match:
            start, stop = match
            self.found_stop = stop
            self.pieces.append(text[:start])
            self.held_back = stop
            return
        start = 0
        while start < len(text) and not any(stop.startswith(text[start:]) for stop in self.stop_strings):
            start += 1
        self.pieces.append(text[:start])
        self.held_back = text[start:]

    def _first_stop(self, text: str) -> tuple[int, str] | None:
        """Returns (position, stop string) for the earliest one in `text`, which begins with `held_back`."""
        first: tuple[int, str] | None = None
        for stop in self.stop_strings:
            # Only a match that ends in the new text counts, because `min_tokens` let the earlier ones pass.
            start = text.find(stop, max(0, len(self.held_back) + 1 - len(stop)))
            if start >= 0 and (first is None or start < first[0]):
                first = start, stop
        return first
