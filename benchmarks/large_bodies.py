"""Builds request bodies in which one field takes all the bytes that the server allows."""

import json
import random
import string
from collections.abc import Callable, Iterator
from itertools import count, repeat
from typing import Any, NamedTuple

from decode.server.protocol.chat import ChatBody
from decode.server.protocol.completions import CompletionBody
from decode.server.protocol.generation import StreamOptions
from decode.server.protocol.messages import Function, Message

PLACEHOLDER = "the filling goes here"
OTHER_FIELDS_BYTES = 384  # for the fields around the large one
MESSAGE = {"role": "user", "content": "Hi"}
SENTENCE = "The tide came in over the stones, and an owl watched it from the bridge. "


class Field(NamedTuple):
    """Names one field of a route, and builds bodies in which it has a given value."""

    route: str
    name: str
    template: str  # a body in JSON, with `PLACEHOLDER` as this field's value

    def filled(self, filling: bytes) -> bytes:
        return self.template.encode().replace(json.dumps(PLACEHOLDER).encode(), filling)


def fields() -> Iterator[Field]:
    """Yields every field of both routes, the nested ones, and an unknown one at each level."""
    for route, model, base in (
        ("/v1/completions", CompletionBody, {"prompt": "Hi"}),
        ("/v1/chat/completions", ChatBody, {"messages": [MESSAGE]}),
    ):
        changes: dict[str, dict[str, Any]] = {name: {name: PLACEHOLDER} for name in _field_names(model)}
        for name in _field_names(StreamOptions):
            changes[f"stream_options.{name}"] = {"stream": True, "stream_options": {name: PLACEHOLDER}}
        changes["stop.0"] = {"stop": [PLACEHOLDER]}
        changes["logit_bias.5"] = {"logit_bias": {"5": PLACEHOLDER}}
        changes["prediction.content"] = {"prediction": {"type": "content", "content": PLACEHOLDER}}
        if model is CompletionBody:
            changes["prompt.1"] = {"prompt": ["Hi", PLACEHOLDER]}
        else:
            for name in _field_names(Message):
                changes[f"messages.0.{name}"] = {"messages": [MESSAGE | {name: PLACEHOLDER}]}
            for name in _field_names(Function):
                tool = {"type": "function", "function": {"name": "a", name: PLACEHOLDER}}
                changes[f"tools.0.function.{name}"] = {"tools": [tool], "tool_choice": "required"}
            for name in ("type", "text", "unknown"):
                part = {"type": "text", "text": "Hi", name: PLACEHOLDER}
                changes[f"messages.0.content.0.{name}"] = {"messages": [MESSAGE | {"content": [part]}]}
        for name, change in changes.items():
            yield Field(route, name, json.dumps({"max_tokens": 1, **base, **change}))
        yield Field(route, "the whole body", json.dumps(PLACEHOLDER))


def fillings(body_bytes: int) -> dict[str, bytes]:
    """Returns JSON values by name, each of which almost fills a body of this size."""
    size = body_bytes - OTHER_FIELDS_BYTES
    rng = random.Random(0)

    def text(unit: str) -> bytes:
        return b'"' + unit.encode() * (size // len(unit.encode())) + b'"'

    def items(values: Iterator[str], last: str = "", brackets: str = "[]") -> bytes:
        taken = []
        remaining = size - len(last)
        for value in values:
            remaining -= len(value) + 1
            if remaining < 0:
                break
            taken.append(value)
        if last:
            taken.append(last)
        return f"{brackets[0]}{','.join(taken)}{brackets[1]}".encode()

    def keys(entry: Callable[[int], str]) -> bytes:
        return items(map(entry, count()), brackets="{}")

    message = '{"role":"user","content":""}'
    long_message = json.dumps(MESSAGE | {"content": SENTENCE * 7})
    part = '{"type":"text","text":"a"}'
    one_of_200_texts = json.dumps(SENTENCE * max(1, size // len(SENTENCE) // 200))
    return {
        "prose": text(SENTENCE),
        "one letter": text("a"),
        "spaces": text(" "),
        "random letters": text("".join(rng.choices(string.ascii_letters, k=size))),
        "Chinese": text("漢字"),
        "escapes": text("\\u00e9\\n"),
        "a long whole number": b"9" * size,
        "a long fraction": b"0." + b"9" * size,
        "numbers of 4,000 digits": items(repeat("9" * 4000)),
        "token ids": items(repeat("5")),
        "token ids, then a text": items(repeat("5"), last='"a"'),
        "short texts": items(repeat('"a"')),
        "200 texts, then an empty one": items(repeat(one_of_200_texts), last='""'),
        "empty lists": items(repeat("[]")),
        "lists of one id": items(repeat("[5]")),
        "empty objects": items(repeat("{}")),
        "nested lists": items(repeat("[" * 100 + "]" * 100)),
        "one deep list": b"[" * (size // 2) + b"]" * (size // 2),
        "biases": keys(lambda n: f'"{n}":1'),
        "wrong biases": keys(lambda n: f'"x{n}":[]'),
        "null keys": keys(lambda n: f'"x{n}":null'),
        "one long key": b"{" + text("k") + b":1}",
        "empty messages": items(repeat(message)),
        "short messages": items(repeat(json.dumps(MESSAGE | {"content": SENTENCE[:40]}))),
        "long messages": items(repeat(long_message)),
        "long messages, then a number": items(repeat(long_message), last="5"),
        "text parts": items(repeat(part)),
        "text parts, then a number": items(repeat(part), last="5"),
    }


def _field_names(model: Any) -> list[str]:
    return [*model.model_fields, *model.neutral_values, "unknown"]
