"""Works out the tokens in which the target would write a given reply, after the prompt that serving builds.

Mostly the chat template tells, since the whole chat begins with that prompt. But a prompt may open or close a thought
that the template writes differently in history, and some templates end a turn only by starting the next one.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from decode.model.tokenizer import MARKER, ChatFormat
from spec_common.data.row_formats import Message
from spec_common.data.thinking import CLOSE, OPEN, has_structured_thinking, split_thinking
from spec_common.errors import InputError

# The marks with which a prompt may open a thought, and the mark that closes each.
THOUGHT_MARKS = {OPEN: CLOSE, "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}


@dataclass(frozen=True)
class EncodedReply:
    ids: list[int]  # the whole chat, up to the reply's end token
    start: int  # where the reply begins; a token that spans the end of the prompt belongs to the reply
    lost_thinking: bool


class ReplyEncoder:
    """Encodes replies to one history."""

    def __init__(self, chat: ChatFormat, history: Sequence[Message], tools: Any, eos_ids: set[int]) -> None:
        self.chat, self.history, self.tools, self.eos_ids = chat, history, tools, eos_ids
        self.prompt = chat.text(history, tools)

    def encode(self, reply: Message) -> EncodedReply:
        text = self._text(reply)
        # Tokenized on its own, a reply would gain SentencePiece's leading space and lose merges with the prompt.
        ids = self.chat.encode(self.prompt + text)
        start = _shared_length(self.chat.encode(self.prompt), ids)
        thinking, answer = split_thinking(reply)
        own_words = [words for words in (thinking, answer["content"].strip()) if words in text]
        own_words.append(json.dumps(reply.get("tool_calls", []), ensure_ascii=False, default=str))
        quoted = len(self._end_tokens_in(" ".join(own_words)))
        ends = [end for end in range(start, len(ids)) if ids[end] in self.eos_ids]
        if len(ends) > quoted:
            ids = ids[: ends[quoted] + 1]
        else:
            ids += self._end_token_of_next_turn(reply)
        return EncodedReply(ids, start, lost_thinking=thinking not in text or has_structured_thinking(reply))

    def _text(self, reply: Message) -> str:
        if not self.chat.has_template:
            return f"\n\n{reply['content']}{self.chat.tokenizer.eos_token or ''}"
        written = self._continuation(reply)
        thinking, answer = split_thinking(reply)
        opening = next((mark for mark in THOUGHT_MARKS if self.prompt.rstrip().endswith(mark)), None)
        if opening is None:
            return self._header_and_body(answer)[1] if written is None else written

        closing = THOUGHT_MARKS[opening]
        if written is not None and not written.lstrip().startswith(opening):
            thought, is_closed, _ = written.partition(closing)
            if is_closed and thinking in thought:
                return written
        # The template does not carry on the thought that its own prompt opens, so that part is written here.
        header, body = self._header_and_body(answer)
        line_break = "\n" if self.prompt.endswith("\n") else ""
        gap = header.rpartition(closing)[2] if closing in header else 2 * line_break
        return thinking + line_break + closing + gap + body

    def _continuation(self, reply: Message) -> str | None:
        """Returns what the template writes after the prompt, or None if it begins the reply in another way."""
        whole = self.chat.text([*self.history, reply], self.tools, add_generation_prompt=False)
        if whole.startswith(self.prompt):
            return whole.removeprefix(self.prompt)
        # The template may have rewritten earlier turns, so only what follows them is compared.
        prompt_end, whole_end = self._after_history([]), self._after_history([reply])
        return whole_end.removeprefix(prompt_end) if whole_end.startswith(prompt_end) else None

    def _header_and_body(self, answer: Message) -> tuple[str, str]:
        """Splits what the template writes for a reply without thinking at the place where its own words begin."""
        turn = self._after_history([answer])
        header = self._after_history([{"role": "assistant", "content": f"{MARKER}Reply"}]).partition(MARKER)[0]
        if not turn.startswith(header):  # a tool call may have a header of its own, and no tag must be cut in two
            header = re.sub(r"<[^<>]*$", "", header[: _shared_length(header, turn)])
        return header, turn.removeprefix(header)

    def _after_history(self, turns: list[Message]) -> str:
        """Returns what the template writes after the history's last words. With no turns, that ends the prompt."""
        *earlier, last = self.history
        marker = f"{MARKER}History"
        marked = [*earlier, last | {"content": last["content"] + marker}]
        return self.chat.text(marked + turns, self.tools, add_generation_prompt=not turns).rpartition(marker)[2]

    def _end_token_of_next_turn(self, reply: Message) -> list[int]:
        """Finds the end token of a model such as GLM, which stops by writing the header of the next turn."""
        stand_in: Message = {"role": "assistant", "content": "Hello"}
        following: Message = {"role": "user", "content": MARKER}
        if calls := reply.get("tool_calls"):
            stand_in = {"role": "assistant", "content": "", "tool_calls": calls}
            following = {"role": "tool", "content": MARKER, "tool_call_id": calls[0].get("id", "")}
        with suppress(InputError):
            between, is_written, _ = self._after_history([stand_in, following]).partition(MARKER)
            if is_written:
                return self._end_tokens_in(between)[-1:]
        return []

    def _end_tokens_in(self, text: str) -> list[int]:
        ids = self.chat.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return [token for token in ids if token in self.eos_ids]


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (n for n, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
