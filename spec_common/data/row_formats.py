"""Tells what a row holds by its fields, and makes it a chat, a text or tokens."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any

from spec_common.data.readers import column_name, parse_json
from spec_common.errors import InputError, require

Message = dict[str, Any]
MAX_NESTING, MAX_UNREAD = 64, 20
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


class Arguments(dict[str, Any]):
    """Holds a tool call's parsed arguments, and keeps the text that they came as for templates that need text."""

    def __init__(self, parsed: dict[str, Any], given_as: str) -> None:
        super().__init__(parsed)
        self.given_as = given_as


@contextmanager
def at(place: str, advice: str = "Mend it.") -> Iterator[None]:
    """Gives a row's error its place."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {str(error).rstrip('.')}. {advice}") from None


def parse_row(value: Any, unread: set[str] | None = None) -> tuple[Content, str | None]:
    """What a row holds, and its category. The names of its other fields are added to `unread`."""
    row = _fields(
        {"messages": value} if isinstance(value, list) else {"prompt": value} if isinstance(value, str) else value
    )
    # A blank cell is an absent field. But corpora do have blank texts.
    row = {name: x for name, x in row.items() if name == "text" or not (isinstance(x, str) and not x.strip())}
    require(not {"image", "images"} & row.keys(), "it has an image, and heads learn only text")
    content, category = _take_content(row), row.pop("category" if "category" in row else "source", None)
    if unread is not None and len(unread) < MAX_UNREAD:
        unread.update(row)
    return content, None if category is None else _text(str(category), "category")


def _take_content(row: dict[str, Any]) -> Content:
    """Removes the fields that it reads."""
    if "input_ids" in row:
        return _tokens({column: row.pop(column) for column in TOKENS if column in row})
    follow_ups: list[str] = []
    if row.keys() & CHATS:
        field, chat = _take(row, CHATS)
        messages = _messages(_list(chat, field), field)
    elif "turns" in row:
        turns = _list(row.pop("turns"), "turns")
        if isinstance(turns[0], dict):
            messages = _messages(turns, "turns")
        else:
            first, *follow_ups = _texts(turns, "turns")
            messages = [{"role": "user", "content": first}]
    elif row.keys() & {"input", *PROMPTS}:
        messages, follow_ups = _take_prompt(row)
    elif "text" in row:
        return Text(_text(row.pop("text"), "text"))
    else:
        raise InputError(f"it has no chat, prompt or text in its fields ({', '.join(row)[:200] or 'none'}). {EXAMPLE}")
    if messages[-1]["role"] != "assistant" and not follow_ups and row.keys() & REPLIES:
        messages += _take_reply(row)
    if messages[0]["role"] != "system" and row.keys() & SYSTEMS:
        field, system = _take(row, SYSTEMS)
        messages.insert(0, {"role": "system", "content": _text(system, field)})
    tools = _take_tools(row)
    _check_value([messages, tools])
    return Chat(messages, tools, follow_ups)


def _take_prompt(row: dict[str, Any]) -> tuple[list[Message], list[str]]:
    """Reads a prompt, or Alpaca's history, instruction and input. It returns the chat and the user's later turns."""
    asked = [_take(row, PROMPTS)] if row.keys() & PROMPTS else []
    asked += [(column, row.pop(column)) for column in INPUTS if column in row]
    field, prompt = asked[0]
    follow_ups: list[str] = []
    if len(asked) > 1:
        prompt = "\n\n".join(_text(value, column) for column, value in asked)
    elif _is_list_of_texts(prompt):
        prompt, *follow_ups = _texts(prompt, field)
    return _take_history(row) + _turns(prompt, "user", field), follow_ups


def _take_history(row: dict[str, Any]) -> list[Message]:
    given = row.pop("history", "[]")
    messages = []
    for n, pair in enumerate([] if given == "[]" else _list(given, "history")):
        require(isinstance(pair, list) and len(pair) == 2, f"history[{n}] is not a pair of a prompt and a reply")
        for side, role in enumerate(("user", "assistant")):
            messages.append({"role": role, "content": _content(pair[side], f"history[{n}][{side}]")})
    return messages


def _take_reply(row: dict[str, Any]) -> list[Message]:
    """Reads the last reply. A list of texts holds alternatives, so all but the first stay in the row as unread."""
    field, reply = _take(row, REPLIES)
    if _is_list_of_texts(reply):
        reply, *alternatives = reply
        if alternatives:
            row[f"{field}[1:]"] = alternatives
    return _turns(reply, "assistant", field)


def _take_tools(row: dict[str, Any]) -> list[dict[str, Any]] | None:
    tools = row.pop("tools", None)
    with suppress(InputError):
        tools = _structure(tools)
    if not tools:
        return None
    require(isinstance(tools, list) and all(isinstance(x, dict) for x in tools), "tools is not a list of objects")
    return tools


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _turns(value: Any, role: str, field: str) -> list[Message]:
    if isinstance(value, str) and value.startswith(('[{"', "[{'")):  # a table's cell may hold messages
        with suppress(InputError):
            return _messages(_list(value, field), field)
    if isinstance(value, list) and all(isinstance(x, dict) and "type" not in x for x in value):
        return _messages(value, field)
    return [{"role": role, "content": _content(value, field)}]


def _messages(turns: list[Any], field: str) -> list[Message]:
    return [_message(turn, f"{field}[{n}]") for n, turn in enumerate(turns)]


def _message(turn: Any, field: str) -> Message:
    fields = _fields(turn, field)
    content_field = f"{field}.value" if "value" in fields and "content" not in fields else f"{field}.content"
    named, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", None))
    require(named is not None, f"{field} has no role")
    role = column_name(named)
    require(role in ROLES, f"the role {str(named)[:40]!r} of {field} is not one of {', '.join(ROLES)}")
    calls_field = f"{field}.tool_calls"
    if role == "function_call":
        calls, calls_field = content, content_field
        with suppress(InputError):
            calls = _structure(content)
        fields["tool_calls"], content = calls if isinstance(calls, list) else [calls], None
    elif "function_call" in fields:  # OpenAI's older name
        fields.setdefault("tool_calls", [fields.pop("function_call")])
    if "tool_calls" in fields:
        calls = _list(fields["tool_calls"], calls_field)
        fields["tool_calls"] = [_call(call, f"{calls_field}[{n}]") for n, call in enumerate(calls)]
        content = "" if content is None else content
    if isinstance(content, dict) and ROLES[role] == "tool":
        _check_value(content)
        content = json.dumps(content, ensure_ascii=False)
    require(content is not None, f"a turn has no text in {content_field}")
    return {**fields, "role": ROLES[role], "content": _content(content, content_field)}


def _content(content: Any, field: str) -> str:
    """Returns a turn's text. Text parts are joined with line breaks, as the server joins them."""
    if not isinstance(content, list):
        return _text(content, field)
    return "\n".join(_part(part, f"{field}[{n}]") for n, part in enumerate(content))


def _part(part: Any, field: str) -> str:
    if isinstance(part, str):
        return _text(part, field)
    fields = _fields(part, field)
    kind = str(fields.get("type", "text" if "text" in fields else " and ".join(fields)))
    require(kind.endswith("text"), f"{field} is a part of the type {kind[:40]}, and heads learn only text")
    return _text(fields.get("text"), f"{field}.text")


def _call(call: Any, field: str) -> dict[str, Any]:
    """Most templates want the arguments as an object, and OpenAI's API gives them as text."""
    fields = _fields(call, field)
    function = _fields(fields.pop("function"), f"{field}.function") if "function" in fields else {}
    name, arguments = (function.get(key, fields.pop(key, None)) for key in ("name", "arguments"))
    require(isinstance(name, str), f"{field} has no name")
    if isinstance(arguments, str):
        with suppress(InputError):  # a model may have written broken JSON, and that is then what it wrote
            parsed = parse_json(arguments)
            arguments = Arguments(parsed, arguments) if isinstance(parsed, dict) else parsed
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


def _take(row: dict[str, Any], synonyms: Sequence[str]) -> tuple[str, Any]:
    """Removes a field that the row has under one of several names, and returns that name and its value."""
    found = {column: row.pop(column) for column in synonyms if column in row}
    name, first = next(iter(found.items()))
    require(all(value == first for value in found.values()), f"it has both {' and '.join(found)}: keep one")
    return name, first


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
    if not isinstance(value, str | int | float):
        found = {dict: "an object", list: "a list", type(None): "missing"}.get(type(value), type(value).__name__)
        raise InputError(f"{what} is not text: it is {found}")
    _check_value(value)
    return str(value)


def _texts(values: list[Any], field: str) -> list[str]:
    return [_text(value, f"{field}[{n}]") for n, value in enumerate(values)]


def _check_value(value: Any, depth: int = 0) -> None:
    require(depth <= MAX_NESTING, f"it is nested more than {MAX_NESTING} levels deep, which is the limit")
    if isinstance(value, list | dict):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_value(item, depth + 1)
    elif isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeError:
            raise InputError("it has half a character, or the file is not saved as UTF-8 or UTF-16") from None
