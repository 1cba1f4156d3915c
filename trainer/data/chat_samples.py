"""Tokenizes chats with the target's own template, so that no model needs a hand-written pattern for its headers."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from decode.model.checkpoint import ModelCheckpoint
from decode.model.tokenizer import ChatFormat
from spec_common.data.messages import Message
from spec_common.data.row_formats import Chat, Content, Text
from spec_common.errors import require
from trainer.data.reply_encoder import ReplyEncoder

Transcript = tuple[list[int], list[bool]]  # tokens, and which of them are learnt
PLACEHOLDER = "\ue000"  # This private-use character shows where a template puts the content of a turn.
CLOCK_CALL = re.compile(r"""\bstrftime_now\(\s*(['"])([^'"]*)\1\s*\)""")


def pin_clock(source: ModelCheckpoint, moment: datetime) -> None:
    """Fixes the date that a template renders. Otherwise the same chats would give other tokens after midnight.

    transformers passes no function of ours to a template, so each call is replaced by its result.
    """

    def pinned(template: str) -> str:
        return CLOCK_CALL.sub(lambda call: json.dumps(moment.strftime(call[2]), ensure_ascii=False), template)

    templates = source.tokenizer.chat_template
    if isinstance(templates, dict):  # named templates, such as `default` and `tool_use`
        source.tokenizer.chat_template = {name: pinned(template) for name, template in templates.items()}
    elif templates:
        source.tokenizer.chat_template = pinned(templates)


def format_of(source: ModelCheckpoint, chat: Chat) -> ChatFormat:
    """Returns the format that renders this chat, with the row's own template variables over the recipe's."""
    return source.chat.with_template_kwargs(chat.template_kwargs)


def next_prompt(source: ModelCheckpoint, chat: Chat) -> list[int]:
    """Returns the prompt for the reply that follows all of a chat's messages."""
    return format_of(source, chat).ids(chat.messages, chat.tools)


def is_learnt(reply: Message) -> bool:
    """Tells whether a reply is trained on. A weight of 0 makes it context only, as in OpenAI's fine-tuning files."""
    return reply.get("weight") not in (0, "0")


def awaits_reply(chat: Chat) -> bool:
    return chat.messages[-1]["role"] in ("user", "tool")


def reply_positions(chat: Chat) -> Iterator[int]:
    """Yields the index wherever the assistant's turn comes, unless the data gives that turn a weight of 0."""
    following = [*chat.messages[1:], {"role": "assistant"}]
    for end, (message, reply) in enumerate(zip(chat.messages, following, strict=True), start=1):
        if message["role"] in ("user", "tool") and reply["role"] == "assistant" and is_learnt(reply):
            yield end


def prompts(source: ModelCheckpoint, chat: Chat) -> Iterator[list[int]]:
    """Yields the prompt of each reply that is learnt."""
    for end in reply_positions(chat):
        yield next_prompt(source, replace(chat, messages=chat.messages[:end]))


def followed_up(chat: Chat, reply: str) -> Chat:
    """Returns the chat extended by `reply` and by the user's next turn."""
    turns = [{"role": "assistant", "content": reply}, {"role": "user", "content": chat.follow_ups[0]}]
    return replace(chat, messages=[*chat.messages, *turns], follow_ups=chat.follow_ups[1:])


def transcripts(
    source: ModelCheckpoint, content: Content, eos_ids: set[int], omitted: set[str] | None = None
) -> Iterator[Transcript]:
    """Tokenizes a row with its own replies, and adds a note to `omitted` for each thing that this leaves out.

    Each reply follows the prompt that serving would build. That gives one transcript, unless the template
    rewrites history, as those that drop old thinking do.
    """
    if isinstance(content, Text):
        ids = source.chat.plain_text_ids(content.text)
        yield ids, [True] * len(ids)
        return
    if not isinstance(content, Chat):
        yield list(content.ids), list(content.supervised)
        return
    omitted = set() if omitted is None else omitted
    tokens: list[int] = []
    supervised: list[bool] = []
    has_prompt = False
    chat_format = format_of(source, content)
    for turn, message in enumerate(content.messages):
        has_prompt |= message["role"] == "user"
        if message["role"] != "assistant" or not is_learnt(message):
            continue
        if not has_prompt:
            omitted.add("chats with a reply before any prompt, which is not learnt")
            continue
        reply = ReplyEncoder(chat_format, content.messages[:turn], content.tools, eos_ids).encode(message)
        if reply.lost_thinking:
            omitted.add("chats with thinking that the template leaves out")
        extends_transcript = reply.ids[: reply.start][: len(tokens)] == tokens
        if not extends_transcript:
            yield tokens, supervised
            supervised = []
        tokens = reply.ids
        prompt_mask = [False] * (reply.start - len(supervised))
        reply_mask = [True] * (len(tokens) - reply.start)
        supervised = supervised + prompt_mask + reply_mask
    if tokens:
        yield tokens, supervised


def user_turn_start(source: ModelCheckpoint) -> list[int]:
    """Returns the template's tokens up to where the user's text begins. From there, a chat model generates a prompt."""
    require(
        source.chat.has_template,
        f"{source.name} has no chat template, so it cannot generate its own prompts. Give some in data.path.",
    )
    before = source.chat.text([{"role": "user", "content": PLACEHOLDER}]).partition(PLACEHOLDER)[0]
    return source.tokenizer.encode(before, add_special_tokens=False)
