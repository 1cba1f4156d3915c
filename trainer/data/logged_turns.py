"""Finds the turns that a log repeats. Each request sends its chat's earlier turns again, but they are learnt once."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from hashlib import blake2b

from spec_common.data.row_formats import Chat
from trainer.data.chat_samples import reply_positions

HASH_BYTES = 12


class LoggedTurns:
    """Remembers a hash of what each logged request asked."""

    def __init__(self) -> None:
        self._asked: set[bytes] = set()
        self._in_history: Counter[bytes] = Counter()

    def add(self, chat: Chat) -> None:
        digests = [digest for _, digest in _prompt_digests(chat)]
        self._asked.update(digests[-1:])
        self._in_history.update(digests[:-1])

    @property
    def num_repeated(self) -> int:
        return sum(count for digest, count in self._in_history.items() if digest in self._asked)

    def without_repeats(self, chat: Chat) -> Chat:
        """Gives a weight of 0 to each earlier reply of a request that has a request of its own in the log."""
        messages = list(chat.messages)
        for position, digest in list(_prompt_digests(chat))[:-1]:
            if digest in self._asked:
                messages[position] = messages[position] | {"weight": 0}
        return replace(chat, messages=messages)


def _prompt_digests(chat: Chat) -> Iterator[tuple[int, bytes]]:
    """Yields the position of each reply of a logged request, and a hash of the turns before it.

    Thinking is not hashed, since a client may drop it from the history.
    """
    if not chat.is_request:
        return
    digest = blake2b(digest_size=HASH_BYTES)
    start = 0
    for position in reply_positions(chat):
        for message in chat.messages[start:position]:
            calls = [call["function"] for call in message.get("tool_calls", ())]
            digest.update(json.dumps([message["role"], message["content"], calls], default=str).encode())
        start = position
        yield position, digest.digest()
