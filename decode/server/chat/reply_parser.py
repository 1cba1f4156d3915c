"""Splits a reply into its reasoning, its content and its tool calls, as its text arrives."""

import json
import re
import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from transformers.utils.chat_parsing import ResponseParser, parse_response

from decode.server.chat.formats import Thinking
from decode.server.protocol.base import Json

CALLS = "tool_calls"
KIND_OF_FIELD: dict[str, Literal["reasoning", "content"]] = {
    "reasoning_content": "reasoning",
    "reasoning": "reasoning",
    "thinking": "reasoning",
    "content": "content",
}
CALL_ID_LENGTH = 9  # Mistral's templates take only ids of nine letters and digits.


@dataclass(frozen=True)
class Text:
    """Holds the next piece of a reply's reasoning or content."""

    kind: Literal["reasoning", "content"]
    text: str


@dataclass(frozen=True)
class Call:
    """Holds one whole tool call."""

    id: str
    name: str
    arguments: str  # a JSON object


Part = Text | Call


class ReplyParser:
    """Takes all of a reply as its content. It serves where there can be neither reasoning nor a call."""

    num_calls = 0

    def feed(self, text: str, is_last: bool) -> list[Part]:
        """Takes the next piece of the reply's text, and returns the parts that are now certain."""
        return [Text("content", text)] if text else []

    def count_reasoning_tokens(self, tokens: Sequence[int], token_bytes: Mapping[int, bytes]) -> int:
        """Returns how many tokens of the reply, which has been fed whole, come before the end of its thinking."""
        return 0


@dataclass(frozen=True)
class ParserOptions:
    """Says what to look for in the replies to one request."""

    template: Json  # a `response_template` of transformers
    thinking: Thinking | None = None
    prompt_end: str = ""  # It may have opened the thinking.
    tools: Sequence[Json] = ()  # Without any, nothing is taken for a call.
    allows_several_calls: bool = True
    # This matches the special tokens, if they are in the text only because some of them are marks.
    hidden_tokens: re.Pattern[str] | None = None


class TemplateParser(ReplyParser):
    """Parses one reply by a response template. Its parts, once joined, do not depend on how the text was cut up.

    transformers' parser raises on a call that is not well formed, and cannot go on. So it first only finds where each
    call begins and ends, and then parses that call alone. One that does not parse is returned as content.
    """

    def __init__(self, options: ParserOptions) -> None:
        self.options = options
        regions = _region_template(options.template, finds_calls=bool(options.tools))
        self.regions = ResponseParser(regions, prefix=options.prompt_end)
        self.has_reasoned = False
        self.last_kind: str | None = None  # of the last part
        self.held_space = ""  # white space that is dropped if it turns out to be beside a mark

    def feed(self, text: str, is_last: bool) -> list[Part]:
        events = self.regions.feed(text)
        if is_last:
            events += self.regions.finalize()[1]
        parts = [part for event in events for part in self._parts(event)]
        if is_last and self.held_space and self.last_kind in (None, "content"):
            parts.append(Text("content", self.held_space))
        return parts

    def count_reasoning_tokens(self, tokens: Sequence[int], token_bytes: Mapping[int, bytes]) -> int:
        if not (self.has_reasoned and self.options.thinking):
            return 0
        end_mark = self.options.thinking.end.encode()
        recent = b""
        for count, token in enumerate(tokens, 1):
            recent = recent[-len(end_mark) :] + token_bytes[token]
            if end_mark in recent:
                return count
        return len(tokens)

    def _parts(self, event: Json) -> list[Part]:
        kind = KIND_OF_FIELD.get(event["field"])
        self.has_reasoned |= kind == "reasoning"
        if event["field"] == CALLS and event["type"] == "region_close":
            return self._call_parts("".join(event["value"]))
        if kind and event["type"] == "region_chunk":
            return self._text_parts(kind, event["text"])
        if kind == "reasoning":  # It opens or closes, and may be empty.
            self.last_kind = "mark"
            self.held_space = ""
        return []

    def _text_parts(self, kind: Literal["reasoning", "content"], text: str) -> list[Part]:
        if self.options.hidden_tokens:
            text = self.options.hidden_tokens.sub("", text)
        text = self.held_space + text
        begins_the_reply = self.last_kind is None and kind == "content"
        if kind != self.last_kind and not begins_the_reply:
            text = text.lstrip()
        certain = text.rstrip()
        self.held_space = text[len(certain) :]
        if not certain:
            return []
        self.last_kind = kind
        return [Text(kind, certain)]

    def _call_parts(self, region: str) -> list[Part]:
        calls = read_calls(region, self.options.template, self.options.tools)
        if calls is None:
            return self._text_parts("content", region)
        if not self.options.allows_several_calls:
            calls = calls[: 1 - self.num_calls]
        self.num_calls += len(calls)
        self.last_kind = "mark"
        self.held_space = ""
        return list(calls)


def read_calls(text: str, template: Json, tools: Sequence[Json]) -> list[Call] | None:
    """Returns the calls in a text, or None if there is no place for one or one is not well formed."""
    calls_only = {"start_anchor_pattern": r"\Z", "fields": {CALLS: template["fields"][CALLS] | {"repeats": True}}}
    try:
        found = parse_response(text, calls_only, prefix="", tools=list(tools))[CALLS]
        listed = [call for region in found for call in (region if isinstance(region, list) else [region])]
        return list(map(_as_call, listed))
    except (ValueError, KeyError, TypeError, RecursionError):  # A tool's odd schema gives a TypeError.
        return None


def _as_call(found: Any) -> Call:
    function = found.get("function", found) if isinstance(found, dict) else None
    match function:
        case {"name": str(name), "arguments": dict(arguments)} | {"name": str(name), "parameters": dict(arguments)}:
            call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            # A lone surrogate goes back to its JSON escape, since no client could send it back as a character.
            return Call(call_id, name, text.encode(errors="backslashreplace").decode())
    raise ValueError("A call needs a name and arguments.")


def _region_template(template: Json, finds_calls: bool) -> Json:
    """Returns a template that finds the same regions, but reads none, so that no reply can make it raise."""
    fields = {}
    for name, field in template["fields"].items():
        marks = {key: value for key, value in field.items() if key.startswith(("open", "close"))}
        if name != CALLS:
            fields[name] = marks | {"transform": "{content}"}
        elif finds_calls:
            fields[name] = _with_captured_marks(marks)
    return template | {"fields": fields}


def _with_captured_marks(marks: Json) -> Json:
    """Returns a field whose value is its opening mark, its text and its closing mark, which may be missing."""
    field = {
        "open_pattern": f"(?P<opening>{_pattern(marks, 'open')})(?P<closing>)",
        "content_args": {"strip": False},
        "transform": ["{opening}", "{content}", "{closing}"],
    }
    closing = _pattern(marks, "close")
    return field | {"close_pattern": f"(?P<closing>{closing})"} if closing else field


def _pattern(marks: Json, key: str) -> str:
    """Returns a mark as a pattern. A template gives it as a pattern, a text or a list of texts."""
    texts = marks.get(key, [])
    listed = [texts] if isinstance(texts, str) else sorted(texts, key=len, reverse=True)
    return marks.get(f"{key}_pattern") or "|".join(map(re.escape, listed))
