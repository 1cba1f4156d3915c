"""Drafts the rest of a JSON string or number that is being copied from the prompt, and the punctuation after it.

After a quote, a word has other tokens than after a space, so a lookup of tokens misses it. This one compares bytes.
"""

import re
from collections.abc import Sequence
from typing import Any

from decode.grammar.matcher import Branch, GrammarMatcher

OPEN_VALUE = re.compile(rb'[:,\[] ?(?:"(?P<string>[^"\\]+)|(?P<number>\d[\d.]*))\Z')
REST_OF_PHRASE = re.compile(rb"(?:[\w\x80-\xff]|[- .:/@'](?=\w)){0,48}")
REST_OF_NUMBER = re.compile(rb"(?:\d|\.(?=\d)){0,48}")
CLOSINGS = (b",", b"},", b"}}", b"}")  # The first that is one allowed token is drafted.
NUM_RECENT_TOKENS = 24
# These are the probabilities that the value goes on as the prompt does, and that it ends with the prompt's phrase.
WITHIN_WORD = 0.9
NEXT_WORD = 0.55
AT_END = 0.75


class ValueLookup:
    def __init__(self, vocabulary: Any, prompt: Sequence[int]) -> None:
        """`vocabulary` is an `LLTokenizer`."""
        self.vocabulary = vocabulary
        self.prompt: bytes = vocabulary.decode_bytes(list(prompt))

    def draft(self, reply: Sequence[int], matcher: GrammarMatcher) -> list[tuple[int, float]]:
        """Returns allowed tokens, each with the probability that it is right if those before it are."""
        vocabulary = self.vocabulary
        value = OPEN_VALUE.search(vocabulary.decode_bytes(list(reply[-NUM_RECENT_TOKENS:])))
        if value is None:
            return []
        so_far = b" " + (value["string"] or value["number"])
        start = self.prompt.rfind(so_far)
        if start < 0:
            return []
        rest = (REST_OF_PHRASE if value["string"] else REST_OF_NUMBER).match(self.prompt, start + len(so_far))
        assert rest  # It may be empty.

        draft: list[tuple[int, float]] = []
        branch: Branch = ()
        for token in vocabulary.tokenize_bytes(rest[0]):
            if not matcher.after(branch).allows(token):
                return draft
            draft.append((token, NEXT_WORD if vocabulary.decode_bytes([token]).startswith(b" ") else WITHIN_WORD))
            branch = (*branch, token)
        for closing in CLOSINGS:
            tokens = vocabulary.tokenize_bytes(b'"' + closing if value["string"] else closing)
            if len(tokens) == 1 and matcher.after(branch).allows(tokens[0]):
                return [*draft, (tokens[0], AT_END)]
        return draft
