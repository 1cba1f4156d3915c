"""Turns chats into tokens with the target's own template, so that no header pattern is kept by hand."""

import json
import re
from collections.abc import Iterator
from datetime import datetime

from decode.chats import Chat
from decode.questions import Question
from decode.source import ModelSource
from heads.errors import require

CLOCK_CALL = re.compile(r"""\bstrftime_now\(\s*(['"])([^'"]*)\1\s*\)""")


def pin_clock(source: ModelSource, moment: datetime) -> None:
    """Some templates write today's date, so after midnight the same chats would be other data.

    transformers hands a template no function of ours, so each call is replaced by its result.
    """
    if source.tokenizer.chat_template:
        source.tokenizer.chat_template = CLOCK_CALL.sub(
            lambda call: json.dumps(moment.strftime(call[2]), ensure_ascii=False), source.tokenizer.get_chat_template()
        )


def opening(chat: Chat) -> Question | None:
    """A chat's first question, which is what validation asks."""
    system = chat[0]["content"] if chat[0]["role"] == "system" else None
    first = next((message["content"] for message in chat if message["role"] == "user"), None)
    return None if first is None else Question("held-out", (first,), system)


def prompts(source: ModelSource, chat: Chat) -> Iterator[list[int]]:
    """One for each user turn, after the history that the chat gives it."""
    for end, message in enumerate(chat, start=1):
        if message["role"] == "user":
            yield source.chat_ids(chat[:end])


def transcripts(source: ModelSource, chat: Chat, eos_ids: set[int]) -> Iterator[tuple[list[int], list[bool]]]:
    """Tokens and labels for the chat's own replies, each after the very prompt that serving would build.

    That is one sample, unless the template rewrites history, as those that drop old thinking do.
    """
    tokens: list[int] = []
    supervised: list[bool] = []
    for turn, message in enumerate(chat):
        if message["role"] != "assistant" or not any(earlier["role"] == "user" for earlier in chat[:turn]):
            continue
        prompt = source.chat_ids(chat[:turn])
        if prompt[: len(tokens)] != tokens:
            yield tokens, supervised
            supervised = []
        reply = _reply(source, chat[: turn + 1], eos_ids)
        tokens = prompt + reply
        supervised = supervised + [False] * (len(prompt) - len(supervised)) + [True] * len(reply)
    if tokens:
        yield tokens, supervised


def user_turn_start(source: ModelSource) -> list[int]:
    """The template up to where the user's words begin. From there, a chat model writes a prompt."""
    require(
        source.tokenizer.chat_template,
        f"{source.name} has no chat template, so it cannot write its own prompts. Give some in data.path.",
    )
    mark = "\ue000"
    before = source.chat_text([{"role": "user", "content": mark}]).partition(mark)[0]
    return source.tokenizer.encode(before, add_special_tokens=False)


def _reply(source: ModelSource, chat: Chat, eos_ids: set[int]) -> list[int]:
    """The last message as the model would write it, up to its end mark."""
    text = chat[-1]["content"] + (source.tokenizer.eos_token or "")
    if source.tokenizer.chat_template:
        before, whole = source.chat_text(chat[:-1]), source.chat_text(chat, add_generation_prompt=False)
        if whole.startswith(before):
            text = whole[len(before) :]
    ids = source.tokenizer.encode(text, add_special_tokens=False)
    return ids[: next((end for end, token in enumerate(ids, start=1) if token in eos_ids), len(ids))]
