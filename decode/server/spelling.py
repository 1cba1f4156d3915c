"""The bytes of single tokens, for logprobs."""

import re
from typing import Any

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(0x100)) - set(_PRINTABLE))
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + n): byte for n, byte in enumerate(_OTHERS)}


class Spelling(dict[int, bytes]):
    """Filled as tokens are asked for."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # SentencePiece drops the space before a text's first word, so each token is decoded after another.
        self.before = tokenizer.encode("a", add_special_tokens=False)
        self.skipped = len(self._decode(self.before))

    def __missing__(self, token: int) -> bytes:
        text = self._decode([*self.before, token])[self.skipped :]
        spelled = text.encode()
        if "\ufffd" in text:  # part of a character
            piece = self.tokenizer.convert_ids_to_tokens(token)
            if re.fullmatch("<0x[0-9A-F]{2}>", piece):
                spelled = bytes.fromhex(piece[3:5])
            elif set(piece) <= BYTE_OF.keys():
                spelled = bytes(BYTE_OF[character] for character in piece)
        self[token] = spelled
        return spelled

    def text(self, token: int) -> str:
        return self[token].decode(errors="backslashreplace")

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
