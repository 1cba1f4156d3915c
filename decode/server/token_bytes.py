"""The bytes of single tokens, for logprobs."""

from typing import Any

from decode.core.detokenizer import spelled_bytes


class TokenBytes(dict[int, bytes]):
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
            spelled = spelled_bytes(self.tokenizer.convert_ids_to_tokens(token)) or spelled
        self[token] = spelled
        return spelled

    def text(self, token: int) -> str:
        return self[token].decode(errors="backslashreplace")

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
