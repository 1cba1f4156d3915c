"""Finds out that a prompt cannot fit the context, without tokenizing all of it.

Everything here gives a lower bound on the number of tokens, so a prompt that fits is never refused.
"""

import json
import unicodedata
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from decode.core.detokenizer import BYTE_OF
from decode.model.tokenizer import ChatFormat
from spec_common.errors import InputError

PIECE_CHARACTERS = 8192
# Cutting a text changes only the tokens beside the cut. This allowance is far more than the few that it can add.
TOKENS_PER_CUT = 32
# A message's first and last byte may merge with the template, and its text is counted once in the template's share.
TOKENS_AT_MESSAGE_EDGES = 3
SENTENCEPIECE_SPACE = "\u2581"
NON_ASCII_UTF8_BYTES = range(128, 245)  # UTF-8 never uses a byte above these.
LATIN1_OF = str.maketrans({letter: chr(byte) for letter, byte in BYTE_OF.items()})


class TextLength:
    """Bounds the number of tokens in a text from below, in two ways."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = added_tokens(tokenizer).values()
        self.stripping_tokens = [token for token in added if token.lstrip or token.rstrip]
        self.pairs = BytePairs.of(tokenizer)

    def quick_bound(self, text: str) -> int:
        """Returns a bound that takes no tokenizing. It is 0 if the tokenizer may rewrite the text."""
        return self.pairs.bound(self._without_absorbed_space(text)) if self.pairs else 0

    def running_bounds(self, text: str) -> Iterator[int]:
        """Tokenizes a long text piece by piece, and yields the bound so far. The caller stops when it knows enough."""
        if len(text) <= PIECE_CHARACTERS:
            return
        text = self._without_absorbed_space(text)
        total = 0
        for start in range(0, len(text), PIECE_CHARACTERS):
            piece = text[start : start + PIECE_CHARACTERS]
            tokens = self.tokenizer.encode(piece, add_special_tokens=False, verbose=False)
            total += max(0, len(tokens) - TOKENS_PER_CUT)
            yield total

    def _without_absorbed_space(self, text: str) -> str:
        """Removes the white space that an added token absorbs, as Phi's do, since any amount of it is free."""
        for token in self.stripping_tokens:
            parts = text.split(token.content)
            if token.lstrip:
                parts[:-1] = map(str.rstrip, parts[:-1])
            if token.rstrip:
                parts[1:] = map(str.lstrip, parts[1:])
            text = token.content.join(parts)
        return text


class BytePairs:
    """Holds, for each pair of bytes, the length of the longest token that contains it.

    A token must end inside a pair that no token contains. And a byte whose token has at most L bytes accounts for at
    least 1 / L of a token. Both hold only if the tokens, laid end to end, spell the text.
    """

    def __init__(self, tokens: list[bytes], dropped: bytes, composes: bool) -> None:
        """`dropped` holds the bytes that have no token, and `composes` says that the text is put into NFC first."""
        self.dropped = dropped
        self.composes = composes
        tokens = [self._normalised(token) for token in tokens]
        lengths = np.array([len(token) for token in tokens], dtype=np.int32)
        owners = np.repeat(np.arange(len(tokens)), lengths)
        inside_a_token = owners[:-1] == owners[1:]
        pairs = _pair_codes(b"".join(tokens))
        self.longest = np.zeros(2**16, dtype=np.int32)
        np.maximum.at(self.longest, pairs[inside_a_token], lengths[owners[:-1][inside_a_token]])

    @classmethod
    def of(cls, tokenizer: Any) -> "BytePairs | None":
        """Returns None unless the tokenizer is a byte-level BPE or a BPE with byte fallback, and keeps all the text."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None or type(backend.model).__name__ != "BPE":
            return None
        if backend.model.continuing_subword_prefix or backend.model.end_of_word_suffix:
            return None
        steps = [*_steps(backend.normalizer), *_steps(backend.pre_tokenizer)]
        if not all(map(_keeps_the_text, steps)):
            return None
        kinds = {step["type"] for step in steps}
        vocabulary = backend.get_vocab(with_added_tokens=False)
        if "ByteLevel" in kinds:
            tokens = [token.translate(LATIN1_OF).encode("latin-1", errors="ignore") for token in vocabulary]
            dropped = bytes(byte for letter, byte in BYTE_OF.items() if letter not in vocabulary)
        elif backend.model.byte_fallback and all(f"<0x{byte:02X}>" in vocabulary for byte in NON_ASCII_UTF8_BYTES):
            tokens = [token.encode() for token in vocabulary]
            dropped = bytes(
                byte for byte in range(128) if f"<0x{byte:02X}>" not in vocabulary and chr(byte) not in vocabulary
            )
        else:
            return None
        tokens += [token.content.encode() for token in added_tokens(tokenizer).values()]
        return cls(tokens, dropped, composes="NFC" in kinds)

    def bound(self, text: str) -> int:
        """Returns the larger of the two bounds: the count of forced token ends, and the sum of 1 / L over bytes."""
        if self.composes and not unicodedata.is_normalized("NFC", text):
            return 0
        longest = self.longest[_pair_codes(self._normalised(text.encode()))]
        token_ends = np.count_nonzero(longest == 0)
        longest_at_byte = np.maximum(longest[:-1], longest[1:]).clip(min=1)
        shares = np.reciprocal(longest_at_byte, dtype=np.float64).sum()
        return max(int(token_ends), int(shares))

    def _normalised(self, raw: bytes) -> bytes:
        """Returns the bytes as the tokenizer sees them: with one form of space, and without those that it drops."""
        return raw.replace(SENTENCEPIECE_SPACE.encode(), b" ").translate(None, self.dropped)


class ChatLength:
    """Bounds the number of tokens in a chat from below, before its messages are validated or rendered."""

    def __init__(self, chat: ChatFormat, text_length: TextLength) -> None:
        self.per_message = tokens_per_message(chat)
        self.text_length = text_length

    def bound(self, messages: list[Any], enough: int) -> int:
        """Counts the template's tokens and, if those are not `enough`, the users' texts.

        Templates trim those texts but keep them, whereas they may leave out most of what another role says.
        """
        if len(messages) > enough:
            return len(messages)
        roles = [message.get("role") if isinstance(message, dict) else None for message in messages]
        num_results = roles.count("tool")  # A template may put several results in one turn.
        template_tokens = (len(messages) - num_results) * self.per_message + num_results
        # A template that may add nothing for a message may also leave the whole message out.
        if template_tokens > enough or self.per_message == 1:
            return template_tokens
        from_users = [message for message, role in zip(messages, roles, strict=True) if role == "user"]
        texts = [message["content"].strip() for message in from_users if isinstance(message.get("content"), str)]
        text_tokens = self.text_length.quick_bound("".join(texts)) - TOKENS_AT_MESSAGE_EDGES * len(texts)
        return template_tokens + max(0, text_tokens)


def tokens_per_message(chat: ChatFormat) -> int:
    """Returns the minimum number of tokens that the template adds for a message of any role, and at least 1.

    The text between two control tokens counts as one token, since a message's content might merge with it.
    """
    control_ids = set(added_tokens(chat.tokenizer))

    def count(roles: list[str]) -> int:
        ids = chat.ids([{"role": role, "content": ""} for role in [*roles, "user"]])
        runs = groupby(ids, key=control_ids.__contains__)
        return sum(len(list(run)) if is_control else 1 for is_control, run in runs)

    costs = []
    for roles in (["system"], ["user"], ["assistant"], ["user", "assistant"]):
        try:
            added = count(roles * 3) - count(roles * 2)
        except InputError:  # The template refuses this order of roles.
            continue
        costs.append(added // len(roles))
    return max(1, min(costs, default=1))


def added_tokens(tokenizer: Any) -> dict[int, Any]:
    try:
        return tokenizer.added_tokens_decoder
    except NotImplementedError:  # Mistral's own backend has none.
        return {}


def _pair_codes(raw: bytes) -> np.ndarray:
    """Returns each pair of adjacent bytes as one 16-bit number."""
    codes = np.frombuffer(raw, dtype=np.uint8).astype(np.uint16)
    return codes[:-1] * 256 + codes[1:]


def _steps(component: Any) -> list[dict[str, Any]]:
    """Returns the settings of each step of a normalizer or pre-tokenizer."""
    if component is None:
        return []
    settings = json.loads(component.__getstate__())
    return settings.get("normalizers", settings.get("pretokenizers", [settings]))


def _keeps_the_text(step: dict[str, Any]) -> bool:
    """Tells whether a step of a normalizer or pre-tokenizer is known to remove no text."""
    match step["type"]:
        case "ByteLevel" | "Digits" | "NFC" | "Prepend":
            return True
        case "Split" | "Punctuation":
            return step["behavior"] != "Removed"
        case "Metaspace":
            return step["replacement"] == SENTENCEPIECE_SPACE
        case "Replace":
            return step["pattern"] == {"String": " "} and step["content"] == SENTENCEPIECE_SPACE
    return False
