"""Turns chats into tokens with the target's own template, so that no header pattern is kept by hand."""

import json
import re
from collections.abc import Iterator
from datetime import datetime

from decode.model.checkpoint import ModelCheckpoint
from spec_common.data.row_formats import Chat, Content, Message, Text
from spec_common.errors import require
from trainer.data.replies import ReplyEncoder

Transcript = tuple[list[int], list[bool]]  # tokens, and which of them are learnt
CLOCK_CALL = re.compile(r"""\bstrftime_now\(\s*(['"])([^'"]*)\1\s*\)""")


def pin_clock(source: ModelCheckpoint, moment: datetime) -> None:
    """Some templates write today's date, so after midnight the same chats would be other data.

    transformers hands a template no function of ours, so each call is replaced by its result.
    """

    def pinned(template: str) -> str:
        return CLOCK_CALL.sub(lambda call: json.dumps(moment.strftime(call[2]), ensure_ascii=False), template)

    templates = source.tokenizer.chat_template
    if isinstance(templates, dict):  # named templates, such as `default` and `tool_use`
        source.tokenizer.chat_template = {name: pinned(template) for name, template in templates.items()}
    elif templates:
        source.tokenizer.chat_template = pinned(templates)


def is_learnt(reply: Message) -> bool:
    """A reply with a weight of 0 is context only, as in OpenAI's fine-tuning files."""
    return reply.get("weight") not in (0, "0")


def awaits_reply(chat: Chat) -> bool:
    return chat.messages[-1]["role"] in ("user", "tool")


def prompts(source: ModelCheckpoint, chat: Chat) -> Iterator[list[int]]:
    """Yields a prompt wherever the assistant's turn comes, unless the data gives that turn a weight of 0."""
    following = [*chat.messages[1:], {"role": "assistant"}]
    for end, (message, reply) in enumerate(zip(chat.messages, following, strict=True), start=1):
        if message["role"] in ("user", "tool") and reply["role"] == "assistant" and is_learnt(reply):
            yield source.chat.ids(chat.messages[:end], chat.tools)


def followed_up(chat: Chat, reply: str) -> Chat:
    turns = [{"role": "assistant", "content": reply}, {"role": "user", "content": chat.follow_ups[0]}]
    return Chat([*chat.messages, *turns], chat.tools, chat.follow_ups[1:])


def transcripts(
    source: ModelCheckpoint, content: Content, eos_ids: set[int], losses: set[str] | None = None
) -> Iterator[Transcript]:
    """Encodes the data's own words, and adds what this leaves out of a chat to `losses`.

    Each reply stands after the prompt that serving would build. That gives one transcript, unless the template
    rewrites history, as those that drop old thinking do.
    """
    if isinstance(content, Text):
        yield (ids := source.chat.plain_text_ids(content.text)), [True] * len(ids)
        return
    if not isinstance(content, Chat):
        yield list(content.ids), list(content.supervised)
        return
    losses = set() if losses is None else losses
    tokens: list[int] = []
    supervised: list[bool] = []
    asked = False
    for turn, message in enumerate(content.messages):
        asked |= message["role"] == "user"
        if message["role"] != "assistant" or not is_learnt(message):
            continue
        if not asked:
            losses.add("chats with a reply before any prompt, which is not learnt")
            continue
        reply = ReplyEncoder(source.chat, content.messages[:turn], content.tools, eos_ids).encode(message)
        if reply.lost_thinking:
            losses.add("chats with thinking that the template leaves out")
        if reply.ids[: reply.start][: len(tokens)] != tokens:
            yield tokens, supervised
            supervised = []
        tokens = reply.ids
        supervised = supervised + [False] * (reply.start - len(supervised)) + [True] * (len(tokens) - reply.start)
    if tokens:
        yield tokens, supervised


def user_turn_start(source: ModelCheckpoint) -> list[int]:
    """The template up to where the user's words begin. From there, a chat model writes a prompt."""
    require(
        source.chat.has_template,
        f"{source.name} has no chat template, so it cannot write its own prompts. Give some in data.path.",
    )
    mark = "\ue000"
    before = source.chat.text([{"role": "user", "content": mark}]).partition(mark)[0]
    return source.tokenizer.encode(before, add_special_tokens=False)
