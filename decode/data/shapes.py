"""Tells what a row holds by its fields, and makes it a chat, a text or tokens."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any

from decode.data.files import column_name, parse_json
from heads.errors import InputError, require

Message = dict[str, Any]
MOST_NESTING, MOST_UNREAD = 64, 20
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "prompts", "instruction", "question", "query")
REPLIES = ("completion", "response", "output", "answer", "reply")
TOKENS = ("input_ids", "loss_mask", "labels", "attention_mask")
INPUTS = ("context", "input")  # what an instruction is about
SYSTEMS = ("system", "system_prompt")
COLUMNS = {*CHATS, *PROMPTS, *REPLIES, *INPUTS, *SYSTEMS, *TOKENS, "turns", "text", "category"}
# A value as Python prints it, and any gap before the next. NumPy puts no comma there.
PRINTED = re.compile(r"""('(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?|[\]}\d])(\s++(?=['"\[{\d-]))?""", re.DOTALL)
EXAMPLE = (
    'Write rows like {"messages": [{"role": "user", "content": "Hi"}]}, {"prompt": "Hi"} or {"text": "Rain fell."}'
)


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] | None = None
    follow_ups: Sequence[str] = ()  # the user's later turns, where the data has no replies to stand between them


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Tokens:
    ids: Sequence[int]
    supervised: Sequence[bool]

    def check(self, vocab_size: int, model: str) -> None:
        require(
            self.ids and min(self.ids) >= 0 and max(self.ids) < vocab_size,
            f"input_ids are not all from 0 to {vocab_size - 1}, the tokens of {model}",
        )


Content = Chat | Text | Tokens


@contextmanager
def at(place: str, advice: str = "Mend it.") -> Iterator[None]:
    """Gives a row's error its place."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {str(error).rstrip('.')}. {advice}") from None


def understand(value: Any, unread: set[str] | None = None) -> tuple[Content, str | None]:
    """What a row holds, and its category. The names of its other fields are added to `unread`."""
    row = _fields(
        {"messages": value} if isinstance(value, list) else {"prompt": value} if isinstance(value, str) else value
    )
    # A blank cell is an absent field. But corpora do have blank texts.
    row = {name: x for name, x in row.items() if name == "text" or not (isinstance(x, str) and not x.strip())}
    require(not {"image", "images"} & row.keys(), "it has an image, and heads learn only text")
    content, category = _take_content(row), row.pop("category" if "category" in row else "source", None)
    if unread is not None and len(unread) < MOST_UNREAD:
        unread.update(row)
    return content, None if category is None else _text(str(category), "category")


def _take_content(row: dict[str, Any]) -> Content:
    """Removes the fields that it reads."""
    if "input_ids" in row:
        return _tokens({column: row.pop(column) for column in TOKENS if column in row})
    follow_ups: list[str] = []
    if (chat := _take(row, CHATS)) is not None:
        turns = _list(chat, "its chat")
    elif "turns" in row:
        turns = _list(row.pop("turns"), "turns")
        if not isinstance(turns[0], dict):
            first, *follow_ups = (_text(turn, "a turn") for turn in turns)
            turns = [{"role": "user", "content": first}]
    elif row.keys() & {"input", *PROMPTS}:
        turns = _take_prompt(row)
    elif "text" in row:
        return Text(_text(row.pop("text"), "text"))
    else:
        raise InputError(f"it has no chat, prompt or text in its fields ({', '.join(row)[:200] or 'none'}). {EXAMPLE}")
    messages = list(map(_message, turns))
    is_open = messages[-1]["role"] != "assistant" and not follow_ups
    if is_open and (reply := _take(row, REPLIES)) is not None:
        messages += map(_message, _turns(reply, "assistant"))
    if messages[0]["role"] != "system" and (system := _take(row, SYSTEMS)) is not None:
        messages.insert(0, {"role": "system", "content": _text(system, "system")})
    tools = _structure(row.pop("tools", None)) or None
    require(tools is None or (isinstance(tools, list) and all(isinstance(x, dict) for x in tools)), "tools is no list")
    _check_value([messages, tools])
    return Chat(messages, tools, follow_ups)


def _take_prompt(row: dict[str, Any]) -> list[Any]:
    """A lone prompt, or Alpaca's history, instruction and input."""
    asked = [x for x in (_take(row, PROMPTS), *(row.pop(column, None) for column in INPUTS)) if x is not None]
    prompt = asked[0] if len(asked) == 1 else "\n\n".join(_text(x, "its instruction or input") for x in asked)
    history = [] if (given := row.pop("history", "[]")) == "[]" else _list(given, "history")
    require(all(isinstance(pair, list) and len(pair) == 2 for pair in history), "history is not a list of pairs")
    earlier = [{"role": role, "content": pair[n]} for pair in history for n, role in enumerate(("user", "assistant"))]
    return earlier + _turns(prompt, "user")


def _turns(value: Any, role: str) -> list[Any]:
    if isinstance(value, str) and value.startswith(('[{"', "[{'")):  # a table's cell may hold messages
        with suppress(InputError):
            return list(map(_message, _list(value, role)))
    has_roles = isinstance(value, list) and all(isinstance(x, dict) and "type" not in x for x in value)
    return value if has_roles else [{"role": role, "content": value}]


def _message(turn: Any) -> Message:
    fields = _fields(turn, "a turn")
    named, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", None))
    role = column_name(named)
    require(role in ROLES, f"the role {str(named)[:40]!r} is not one of {', '.join(ROLES)}")
    if role == "function_call":
        calls = _structure(content)
        fields["tool_calls"], content = calls if isinstance(calls, list) else [calls], None
    elif "function_call" in fields:  # OpenAI's older name
        fields.setdefault("tool_calls", [fields.pop("function_call")])
    if "tool_calls" in fields:
        fields["tool_calls"] = list(map(_call, _list(fields["tool_calls"], "tool_calls")))
    if isinstance(content, list):
        parts = [{"text": part} if isinstance(part, str) else _fields(part, "a part of a turn") for part in content]
        for part in parts:
            kind = str(part.get("type", "text" if "text" in part else " and ".join(part)))
            require(kind.endswith("text"), f"a turn has a part of the type {kind[:40]}, and heads learn only text")
        content = "".join(_text(part.get("text"), "a part of a turn") for part in parts)
    elif isinstance(content, dict) and ROLES[role] == "tool":
        _check_value(content)
        content = json.dumps(content, ensure_ascii=False)
    require(content is not None or "tool_calls" in fields, "a turn has no text")
    return {**fields, "role": ROLES[role], "content": "" if content is None else _text(content, "a turn")}


def _call(call: Any) -> dict[str, Any]:
    """Templates want the arguments as an object, and OpenAI's API gives them as text."""
    fields = _fields(call, "a tool call")
    function = _fields(fields.pop("function"), "a function") if "function" in fields else {}
    name, arguments = (function.get(key, fields.pop(key, None)) for key in ("name", "arguments"))
    require(isinstance(name, str), "a tool call has no name")
    with suppress(InputError):  # a model may have written broken JSON, and that is then what it wrote
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    return {**fields, "type": "function", "function": {"name": name, "arguments": arguments or {}}}


def _tokens(row: dict[str, Any]) -> Tokens:
    def numbers(column: str) -> list[int]:
        values = _list(row[column], column)
        require(all(isinstance(value, int) for value in values), f"{column} holds more than whole numbers")
        return values

    ids = numbers("input_ids")
    masks = {}
    if "loss_mask" in row:
        require({*numbers("loss_mask")} <= {0, 1}, "loss_mask holds more than 0 and 1")
        masks["loss_mask"] = list(map(bool, numbers("loss_mask")))
    if "labels" in row:
        labels = numbers("labels")
        require(
            all(x in (-100, token) for x, token in zip(labels, ids, strict=False)), "labels are not input_ids or -100"
        )
        masks["labels"] = [label != -100 for label in labels]
    attended = list(map(bool, numbers("attention_mask"))) if "attention_mask" in row else [True] * len(ids)
    for column, mask in (masks | {"attention_mask": attended}).items():
        require(len(mask) == len(ids), f"{column} has {len(mask)} entries, and input_ids {len(ids)}")
    supervised = next(iter(masks.values()), attended)
    return Tokens(list(compress(ids, attended)), list(compress(supervised, attended)))


def _fields(value: Any, what: str = "it") -> dict[str, Any]:
    """Under plain names, and without the empty ones."""
    require(isinstance(value, dict), f"{what} is not an object")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if item is not None and item != [] and item == item:  # pandas writes NaN for an empty cell
            name = column_name(key)
            require(fields.setdefault(name, item) == item, f"{what} has two fields named {name}")
    return fields


def _take(row: dict[str, Any], synonyms: Sequence[str]) -> Any:
    found = {column: row.pop(column) for column in synonyms if column in row}
    first = next(iter(found.values()), None)
    require(all(value == first for value in found.values()), f"it has both {' and '.join(found)}: keep one")
    return first


def _structure(value: Any) -> Any:
    """A table's cell holds a list as JSON, or as pandas prints it."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except InputError:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(PRINTED.sub(lambda found: found[1] + "," * bool(found[2]), value.strip()))
        raise


def _list(value: Any, what: str) -> list[Any]:
    with suppress(InputError):
        value = _structure(value)
    require(isinstance(value, list) and value, f"{what} is not a list, or is an empty one")
    return value


def _text(value: Any, what: str) -> str:
    """A number is text too, as it would be in a table."""
    require(isinstance(value, str | int | float), f"{what} is not text")
    _check_value(value)
    return str(value)


def _check_value(value: Any, depth: int = 0) -> None:
    require(depth <= MOST_NESTING, f"it is nested more than {MOST_NESTING} levels deep, which is the limit")
    if isinstance(value, list | dict):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_value(item, depth + 1)
    elif isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeError:
            raise InputError("it has half a character, or the file is not saved as UTF-8 or UTF-16") from None
