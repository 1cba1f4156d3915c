"""Finds out what a chat template can hold, and in which format the model writes its replies."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from transformers.utils.chat_parsing import ResponseParser

from decode.constants import NO_PARSING
from decode.model.tokenizer import MARKER, ChatFormat
from decode.server.chat.formats import BARE_LIST, CALL_FORMATS, THINKING_MARKS, CallFormat, Thinking, response_template
from decode.server.chat.reply_parser import CALLS, KIND_OF_FIELD, read_calls
from decode.server.prompt_length import added_tokens
from decode.server.protocol.base import Json
from spec_common.errors import InputError, first_line, require

TRIAL_ARGUMENTS = '{"city": "Oslo"}'
TRIAL_QUESTION = {"role": "user", "content": "Hi"}
TRIAL_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
TRIAL_TOOLS = [{"type": "function", "function": {"name": MARKER, "description": "A tool.", "parameters": TRIAL_SCHEMA}}]


@dataclass(frozen=True)
class ReplyFormat:
    """Says how a model writes its thinking and its tool calls."""

    name: str
    template: Json  # a `response_template` of transformers
    thinking: Thinking | None = None
    calls: CallFormat | None = None  # It is None for a template that is not one of ours.

    @classmethod
    def of(cls, name: str, calls: CallFormat | None, thinking: Thinking | None) -> Self:
        thinking = (calls and calls.thinking) or thinking
        return cls(name, response_template(calls, thinking), thinking, calls)

    @classmethod
    def of_template(cls, name: str, template: Json) -> Self:
        """Takes a user's or a tokenizer's own response template."""
        try:
            ResponseParser(template, prefix="")
        except (ValueError, TypeError) as error:
            raise InputError(f"{name} is not a response template of transformers: {first_line(error)}") from error
        fields = template["fields"]
        unknown = ", ".join(sorted(fields.keys() - {*KIND_OF_FIELD, CALLS}))
        require(not unknown, f"{name} has fields that the API lacks ({unknown}). Use content, thinking and {CALLS}.")
        require("content" in fields, f"{name} has no field named content. Add one.")
        opens_calls = CALLS not in fields or fields[CALLS].keys() & {"open", "open_pattern"}
        require(opens_calls, f"The field {CALLS} of {name} has no opening mark. Give it open or open_pattern.")
        thinking = None
        for field_name, field in fields.items():
            marks = (field.get("open"), field.get("close"))
            if KIND_OF_FIELD.get(field_name) == "reasoning" and all(isinstance(mark, str) for mark in marks):
                thinking = Thinking(*marks)
        return cls(name, template, thinking)

    @property
    def reads_calls(self) -> bool:
        return CALLS in self.template["fields"]

    @property
    def reads_reasoning(self) -> bool:
        return any(KIND_OF_FIELD.get(name) == "reasoning" for name in self.template["fields"])

    def uses_any(self, tokens: Iterable[str], with_calls: bool) -> bool:
        """Tells whether one of these tokens is part of a mark."""
        fields = [field for name, field in self.template["fields"].items() if with_calls or name != CALLS]
        marks = [str(value) for field in fields for key, value in field.items() if key.startswith(("open", "close"))]
        unescaped = " ".join(marks).replace("\\", "")
        return any(token in unescaped for token in tokens)

    def for_constrained_content(self) -> "ReplyFormat":
        """Returns the format of a reply that is only its thinking and its answer, with any header as part of a mark."""
        if not (self.calls and self.calls.before_content and self.thinking):
            return self
        return self.of(self.name, None, Thinking(self.thinking.start, self.thinking.end + self.calls.before_content))

    def for_constrained_calls(self) -> "ReplyFormat":
        """Returns the format, with a known syntax, in which the model is made to write calls that obey a schema."""
        if self.calls is None:
            return self.of(self.name, BARE_LIST, self.thinking)
        return self.of(self.name, self.calls.constrained_as or self.calls, self.thinking)


@dataclass(frozen=True)
class TemplateSupport:
    """Says which parts of a chat with tools a template renders."""

    tools: bool
    history: bool  # a call and its result
    several_calls: bool  # in one message

    @classmethod
    def of(cls, chat: ChatFormat) -> Self:
        def renders(num_calls: int) -> bool:
            calls = [_trial_call(index) for index in range(num_calls)]
            messages: list[Json] = [TRIAL_QUESTION]
            if calls:
                messages.append({"role": "assistant", "content": "", "tool_calls": calls})
                messages += [{"role": "tool", "tool_call_id": call["id"], "content": "Rain"} for call in calls]
            try:
                chat.text(messages, TRIAL_TOOLS)
            except InputError:
                return False
            omissions = chat.omissions(messages, TRIAL_TOOLS)
            return not (omissions - {"tools"} if calls else omissions)

        if not chat.has_template:
            return cls(False, False, False)
        return cls(tools=renders(0), history=renders(1), several_calls=renders(2))


def choose_reply_format(chat: ChatFormat, choice: str | Json | None) -> ReplyFormat:
    """Returns the format that --response-template names or holds. Without that flag, it is found from the model."""
    if isinstance(choice, dict):
        return ReplyFormat.of_template("--response-template", choice)
    if choice == NO_PARSING:
        return ReplyFormat.of(NO_PARSING, None, None)
    thinking = _thinking_marks(chat)
    if choice is not None:
        return ReplyFormat.of(choice, CALL_FORMATS[choice], thinking)
    trial_reply = _trial_reply(chat, thinking)
    for name, calls in CALL_FORMATS.items():
        reply_format = ReplyFormat.of(name, calls, thinking)
        found = read_calls(trial_reply, reply_format.template, TRIAL_TOOLS) or []
        if [(call.name, call.arguments) for call in found] == [(MARKER, TRIAL_ARGUMENTS)]:
            return reply_format
    own_template = getattr(chat.tokenizer, "response_template", None)
    if own_template:
        try:
            return ReplyFormat.of_template("the tokenizer's response_template", own_template)
        except InputError as error:  # The model can still be served, without tools.
            logging.getLogger(__name__).warning("Replies are not parsed, because %s", error)
    return ReplyFormat.of(NO_PARSING, None, thinking)


def special_tokens(chat: ChatFormat) -> list[str]:
    """Returns the tokens that decoding skips, the longest first. `all_special_tokens` has only the named ones."""
    found = [token.content for token in added_tokens(chat.tokenizer).values() if token.special]
    return sorted(found, key=len, reverse=True)


def _thinking_marks(chat: ChatFormat) -> Thinking | None:
    """Returns the marks that the template or the vocabulary knows. A model without a template has no thinking."""
    if not chat.has_template:
        return None
    vocabulary = chat.tokenizer.get_vocab()
    known = (marks for marks in THINKING_MARKS if marks.end in vocabulary or marks.end in chat.template_source)
    return next(known, None)


def _trial_call(index: int) -> Json:
    return {"id": f"call0000{index}", "type": "function", "function": {"name": MARKER, "arguments": {"city": "Oslo"}}}


def _trial_reply(chat: ChatFormat, thinking: Thinking | None) -> str:
    """Returns how the template writes a reply with one call, without the special tokens that end the turn."""
    if not chat.has_template:
        return ""
    reply = {"role": "assistant", "content": "", "tool_calls": [_trial_call(0)]}
    try:
        prompt = chat.text([TRIAL_QUESTION], TRIAL_TOOLS)
        whole = chat.text([TRIAL_QUESTION, reply], TRIAL_TOOLS, add_generation_prompt=False)
    except InputError:
        return ""
    if thinking:  # Its mark may begin as a call's does.
        prompt = prompt.rpartition(thinking.start)[0] or prompt
    differences = (index for index, pair in enumerate(zip(prompt, whole, strict=False)) if pair[0] != pair[1])
    text = whole[next(differences, len(prompt)) :]
    before, city, after = text.rpartition("Oslo")
    for token in special_tokens(chat):
        after = after.partition(token)[0]
    return before + city + after
