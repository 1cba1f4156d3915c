"""Works out the tokens in which the target would generate a given reply, after the prompt that serving builds.

Usually the chat template decides them, since the whole chat begins with that prompt. But a prompt may open or close a
thought that the template renders differently in history, and some templates end a turn only by starting the next one.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from decode.model.tokenizer import MARKER, ChatFormat
from spec_common.data.messages import Message
from spec_common.data.thinking import CLOSE, OPEN, has_structured_thinking, split_thinking
from spec_common.errors import InputError

# The marks with which a prompt may open a thought, and the mark that closes each.
THOUGHT_MARKS = {OPEN: CLOSE, "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}


@dataclass(frozen=True)
class EncodedReply:
    """Holds the tokens of a chat that ends with a reply."""

    ids: list[int]  # the whole chat, up to the reply's end token
    start: int  # where the reply begins; a token that spans the end of the prompt belongs to the reply
    lost_thinking: bool  # whether the template left out the reply's thinking


class ReplyEncoder:
    """Encodes replies to one history."""

    def __init__(self, chat: ChatFormat, history: Sequence[Message], tools: Any, eos_ids: set[int]) -> None:
        self.chat = chat
        self.history = history
        self.tools = tools
        self.eos_ids = eos_ids
        self.prompt = chat.text(history, tools)

    def encode(self, reply: Message) -> EncodedReply:
        text = self._text(reply)
        # Tokenized on its own, a reply would gain SentencePiece's leading space and lose merges with the prompt.
        ids = self.chat.encode(self.prompt + text)
        start = _common_prefix_length(self.chat.encode(self.prompt), ids)
        thinking, answer = split_thinking(reply)
        # The reply ends at the first end token beyond those that its own text quotes.
        own_words = [words for words in (thinking, answer["content"].strip()) if words in text]
        own_words.append(json.dumps(reply.get("tool_calls", []), ensure_ascii=False, default=str))
        num_quoted = len(self._end_tokens_in(" ".join(own_words)))
        ends = [end for end in range(start, len(ids)) if ids[end] in self.eos_ids]
        if len(ends) > num_quoted:
            ids = ids[: ends[num_quoted] + 1]
        else:
            ids += self._end_token_of_next_turn(reply)
        return EncodedReply(ids, start, lost_thinking=thinking not in text or has_structured_thinking(reply))

    def _text(self, reply: Message) -> str:
        """Returns the text that the target would generate after the prompt."""
        if not self.chat.has_template:
            return f"\n\n{reply['content']}{self.chat.tokenizer.eos_token or ''}"
        rendered = self._continuation(reply)
        thinking, answer = split_thinking(reply)
        opening = next((mark for mark in THOUGHT_MARKS if self.prompt.rstrip().endswith(mark)), None)
        if opening is None:
            return self._header_and_body(answer)[1] if rendered is None else rendered

        closing = THOUGHT_MARKS[opening]
        if rendered is not None and not rendered.lstrip().startswith(opening):
            thought, is_closed, _ = rendered.partition(closing)
            if is_closed and thinking in thought:
                return rendered
        # The template does not continue the thought that its own prompt opens, so that part is built here.
        header, body = self._header_and_body(answer)
        line_break = "\n" if self.prompt.endswith("\n") else ""
        gap = header.rpartition(closing)[2] if closing in header else line_break + line_break
        return thinking + line_break + closing + gap + body

    def _continuation(self, reply: Message) -> str | None:
        """Returns what the template renders after the prompt, or None if it begins the reply in another way."""
        whole = self.chat.text([*self.history, reply], self.tools, add_generation_prompt=False)
        if whole.startswith(self.prompt):
            return whole.removeprefix(self.prompt)
        # The template may have rewritten earlier turns, so only what follows them is compared.
        prompt_end = self._after_history([])
        whole_end = self._after_history([reply])
        return whole_end.removeprefix(prompt_end) if whole_end.startswith(prompt_end) else None

    def _header_and_body(self, answer: Message) -> tuple[str, str]:
        """Splits what the template renders for a reply without thinking at the place where its own words begin."""
        turn = self._after_history([answer])
        header = self._after_history([{"role": "assistant", "content": f"{MARKER}Reply"}]).partition(MARKER)[0]
        if not turn.startswith(header):  # A tool call may have its own header, and no tag may be cut in two.
            header = re.sub(r"<[^<>]*$", "", header[: _common_prefix_length(header, turn)])
        return header, turn.removeprefix(header)

    def _after_history(self, turns: list[Message]) -> str:
        """Returns what the template renders after the history's last words. With no turns, that ends the prompt."""
        *earlier, last = self.history
        marker = f"{MARKER}History"
        marked = [*earlier, last | {"content": last["content"] + marker}]
        return self.chat.text(marked + turns, self.tools, add_generation_prompt=not turns).rpartition(marker)[2]

    def _end_token_of_next_turn(self, reply: Message) -> list[int]:
        """Finds the end token of a model such as GLM, which stops by generating the header of the next turn."""
        stand_in: Message = {"role": "assistant", "content": "Hello"}
        following: Message = {"role": "user", "content": MARKER}
        calls = reply.get("tool_calls")
        if calls:
            stand_in = {"role": "assistant", "content": "", "tool_calls": calls}
            following = {"role": "tool", "content": MARKER, "tool_call_id": calls[0].get("id", "")}
        with suppress(InputError):
            between, is_rendered, _ = self._after_history([stand_in, following]).partition(MARKER)
            if is_rendered:
                return self._end_tokens_in(between)[-1:]
        return []

    def _end_tokens_in(self, text: str) -> list[int]:
        ids = self.chat.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return [token for token in ids if token in self.eos_ids]


def _common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
