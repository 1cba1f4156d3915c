"""Turns chats into tokens with the target's own template, so that no header pattern is kept by hand."""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from decode.data.shapes import Chat, Content, Message, Text
from decode.source import ModelSource
from heads.errors import require

Transcript = tuple[list[int], list[bool]]  # tokens, and which of them are learnt
CLOCK_CALL = re.compile(r"""\bstrftime_now\(\s*(['"])([^'"]*)\1\s*\)""")


def pin_clock(source: ModelSource, moment: datetime) -> None:
    """Some templates write today's date, so after midnight the same chats would be other data.

    transformers hands a template no function of ours, so each call is replaced by its result.
    """
    if source.tokenizer.chat_template:
        source.tokenizer.chat_template = CLOCK_CALL.sub(
            lambda call: json.dumps(moment.strftime(call[2]), ensure_ascii=False), source.tokenizer.get_chat_template()
        )


def prompts(source: ModelSource, chat: Chat) -> Iterator[list[int]]:
    """One wherever the assistant's turn comes, after the history that the chat gives it."""
    roles = [message["role"] for message in chat.messages]
    for end, (role, following) in enumerate(zip(roles, [*roles[1:], "assistant"], strict=True), start=1):
        if role in ("user", "tool") and following == "assistant":
            yield source.chat.ids(chat.messages[:end], chat.tools)


def followed_up(chat: Chat, reply: str) -> Chat:
    turns = [{"role": "assistant", "content": reply}, {"role": "user", "content": chat.follow_ups[0]}]
    return Chat([*chat.messages, *turns], chat.tools, chat.follow_ups[1:])


def transcripts(source: ModelSource, content: Content, eos_ids: set[int]) -> Iterator[Transcript]:
    """Of the data's own words. Each reply of a chat stands after the very prompt that serving would build.

    That is one transcript, unless the template rewrites history, as those that drop old thinking do.
    """
    if isinstance(content, Text):
        yield (ids := source.chat.plain_text_ids(content.text)), [True] * len(ids)
        return
    if not isinstance(content, Chat):
        yield list(content.ids), list(content.supervised)
        return
    tokens: list[int] = []
    supervised: list[bool] = []
    messages, asked = content.messages, False
    for turn, message in enumerate(messages):
        asked |= message["role"] == "user"
        if message["role"] != "assistant" or not asked:
            continue
        prompt = source.chat.ids(messages[:turn], content.tools)
        if prompt[: len(tokens)] != tokens:
            yield tokens, supervised
            supervised = []
        reply = _reply(source, messages[: turn + 1], content.tools, eos_ids)
        tokens, is_learnt = prompt + reply, message.get("weight") != 0  # as in OpenAI's fine-tuning files
        supervised = supervised + [False] * (len(prompt) - len(supervised)) + [is_learnt] * len(reply)
    if tokens:
        yield tokens, supervised


def user_turn_start(source: ModelSource) -> list[int]:
    """The template up to where the user's words begin. From there, a chat model writes a prompt."""
    require(
        source.tokenizer.chat_template,
        f"{source.name} has no chat template, so it cannot write its own prompts. Give some in data.path.",
    )
    mark = "\ue000"
    before = source.chat.text([{"role": "user", "content": mark}]).partition(mark)[0]
    return source.tokenizer.encode(before, add_special_tokens=False)


def _reply(source: ModelSource, messages: Sequence[Message], tools: Any, eos_ids: set[int]) -> list[int]:
    """The last message as the model would write it, up to its end mark."""
    text = "\n\n" * (not source.tokenizer.chat_template) + messages[-1]["content"] + (source.tokenizer.eos_token or "")
    if source.tokenizer.chat_template:
        before = source.chat.text(messages[:-1], tools)
        whole = source.chat.text(messages, tools, add_generation_prompt=False)
        if whole.startswith(before):
            text = whole[len(before) :]
        elif thought := messages[-1].get("reasoning_content"):  # the prompt opens a thought that history leaves out
            text = f"{thought}\n</think>\n\n{text}"
    ids = source.tokenizer.encode(text, add_special_tokens=False, verbose=False)
    # The reply may quote an end mark, so it is the last one that ends it.
    return ids[: max((end for end, token in enumerate(ids, start=1) if token in eos_ids), default=len(ids))]
