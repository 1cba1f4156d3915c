"""Finds the bytes of single tokens, which logprobs report."""

from typing import Any

from decode.core.detokenizer import spelled_bytes


class TokenBytes(dict[int, bytes]):
    """Maps a token id to its bytes. An entry is computed when it is first needed."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # SentencePiece drops the space before a text's first word, so each token is decoded after another.
        self.prefix_ids = tokenizer.encode("a", add_special_tokens=False)
        self.prefix_length = len(self._decode(self.prefix_ids))

    def __missing__(self, token: int) -> bytes:
        text = self._decode([*self.prefix_ids, token])[self.prefix_length :]
        raw = text.encode()
        if "\ufffd" in text:  # The token holds only part of a character.
            raw = spelled_bytes(self.tokenizer.convert_ids_to_tokens(token)) or raw
        self[token] = raw
        return raw

    def text(self, token: int) -> str:
        return self[token].decode(errors="backslashreplace")

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
