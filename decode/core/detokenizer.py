"""A reply's text, built a token at a time at a fixed cost for each.

tokenizers' `DecodeStream` decodes its whole buffer again for as long as the text ends in U+FFFD, which is
quadratic in a run of invalid bytes. Here the parts of characters go, as bytes, through a UTF-8 decoder.
"""

import codecs
import re
from collections.abc import Sequence
from threading import Lock
from typing import Any

from decode.core.sampling_params import SamplingParams

# Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100 on.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*PRINTABLE}))
}


class Detokenizer:
    def __init__(self, tokenizer: Any, skip_special_tokens: bool, preceding: Sequence[int] = ()) -> None:
        """SentencePiece drops the space that begins a text, so it matters whether any token is `preceding`."""
        self.tokenizer, self.skip_special_tokens = tokenizer, skip_special_tokens
        self.utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.begun = False
        self.previous: tuple[int, str] | None = None  # the last token of whole characters, and its text alone
        for token in preceding:
            self._bytes(token)

    def add(self, token: int) -> str:
        """The characters that `token` completes."""
        return self.utf8.decode(self._bytes(token))

    @property
    def unfinished(self) -> str:
        """U+FFFD if the text ends inside a character."""
        return self.utf8.getstate()[0].decode(errors="replace")

    def _bytes(self, token: int) -> bytes:
        alone = self._decode(token)
        if not alone and not self._decode(token, token):  # skipped, where a lone space would show the second time
            return b""
        begun, self.begun = self.begun, True
        if "\ufffd" in alone and (spelled := spelled_bytes(self.tokenizer.convert_ids_to_tokens(token))):
            return spelled
        previous, its_text = self.previous or (token, alone)
        self.previous = token, alone
        return (self._decode(previous, token)[len(its_text) :] if begun else alone).encode()

    def _decode(self, *tokens: int) -> str:
        skip = self.skip_special_tokens
        return self.tokenizer.decode(list(tokens), skip_special_tokens=skip, clean_up_tokenization_spaces=False)


def spelled_bytes(piece: str) -> bytes | None:
    """None for a piece that holds U+FFFD itself."""
    if fallback := re.fullmatch("<0x([0-9A-Fa-f]{2})>", piece):
        return bytes.fromhex(fallback[1])
    return bytes(BYTE_OF[letter] for letter in piece) if set(piece) <= BYTE_OF.keys() else None


class ReplyText:
    """Follows a request's tokens when it is asked to, up to the first stop string. Any thread may ask."""

    def __init__(self, tokens: list[int], params: SamplingParams, tokenizer: Any, stop_ids: set[int]) -> None:
        """`tokens` is the prompt, to which the request will append."""
        self.tokens, self.params, self.tokenizer, self.stop_ids = tokens, params, tokenizer, stop_ids
        self.stops, self.keeps_stop = params.stop_strings, params.include_stop_str_in_output
        self.prompt_length = self.taken = len(tokens)
        self.detokenizer: Detokenizer | None = None
        self.pieces: list[str] = []
        self.held = ""  # after the pieces: the longest end of the text that begins a stop string
        self.stop: str | None = None
        self.lock = Lock()

    def stop_string(self) -> str | None:
        if self.stops:
            with self.lock:
                self._catch_up()
        return self.stop

    def read(self, settled: bool) -> str:
        """All of it, or only what is `settled`, which no later token can change."""
        with self.lock:
            detokenizer = self._catch_up()
            self.pieces = ["".join(self.pieces)]
            if settled or self.stop:
                return self.pieces[0] + self.held * self.keeps_stop
            return self.pieces[0] + self.held + detokenizer.unfinished

    def _catch_up(self) -> Detokenizer:
        if not self.detokenizer:
            last = self.tokens[self.prompt_length - 1 : self.prompt_length]
            self.detokenizer = Detokenizer(self.tokenizer, self.params.skip_special_tokens, last)
        for token in self.tokens[self.taken :]:
            self.taken += 1
            if token not in self.stop_ids:
                may_stop = self.taken - self.prompt_length > (self.params.min_tokens or 0)
                self._extend(self.detokenizer.add(token), may_stop)
            elif self.keeps_stop:
                self._extend(self.detokenizer.add(token), may_stop=False)
        return self.detokenizer

    def _extend(self, new: str, may_stop: bool) -> None:
        text = self.held + new
        # Only a match that ends in the new text counts: `min_tokens` let the earlier ones pass.
        starts = {stop: text.find(stop, max(0, len(self.held) + 1 - len(stop))) for stop in self.stops if may_stop}
        if found := [stop for stop, start in starts.items() if start >= 0]:
            self.stop = self.held = min(found, key=starts.__getitem__)
            self.pieces.append(text[: starts[self.stop]])
            return
        start = 0
        while start < len(text) and not any(stop.startswith(text[start:]) for stop in self.stops):
            start += 1
        self.pieces.append(text[:start])
        self.held = text[start:]
