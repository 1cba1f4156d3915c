"""Recognises a row's format by its fields, and parses it into a chat, a text or tokens.

The errors here are clauses about the row. The caller puts the row's place before them, and advice after them.
"""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any

from spec_common.data.anthropic_blocks import anthropic_tools, has_blocks, without_blocks
from spec_common.data.logs import REQUESTS, Unwrapped, unwrap
from spec_common.data.readers import SkippedRowError, check_text, column_name, parse_json
from spec_common.errors import InputError, require

Message = dict[str, Any]
MAX_NESTING = 64
MAX_UNUSED_FIELDS = 20  # No more names of unused fields are collected once there are this many.
IGNORED_LABEL = -100  # transformers marks a token without a loss in this way.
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
CONTENTS = {*CHATS, *PROMPTS, "input_ids", "turns", "text"}
COLUMNS = {*CONTENTS, *REPLIES, *INPUTS, *SYSTEMS, *TOKENS, *REQUESTS, "category"}
# This matches the end of a value as Python prints it, and any gap before the next, in which NumPy puts no comma.
PRINTED_VALUE = re.compile(r"""('(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?|[\]}\d])(\s++(?=['"\[{\d-]))?""", re.DOTALL)
EXAMPLE = (
    'Write rows like {"messages": [{"role": "user", "content": "Hi"}]}, {"prompt": "Hi"} or {"text": "Rain fell."}'
)


@dataclass(frozen=True)
class Chat:
    """Holds a conversation in OpenAI's message format."""

    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] | None = None
    follow_ups: Sequence[str] = ()  # the user's later turns, where the data has no replies to stand between them
    template_kwargs: dict[str, Any] | None = None  # the chat template's variables, such as enable_thinking
    is_request: bool = False  # whether it is one logged call of an API, which asked only for the last reply
    notes: Sequence[str] = ()  # what reading it left out, as things to count


@dataclass(frozen=True)
class Text:
    """Holds a plain text, all of which is learnt."""

    text: str


@dataclass(frozen=True)
class Tokens:
    """Holds a row that is already tokenized, and its loss mask."""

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
def error_context(place: str, advice: str = "Fix that row.") -> Iterator[None]:
    """Adds a row's place and `advice` to an `InputError` that is raised inside it."""
    try:
        yield
    except SkippedRowError:
        raise
    except InputError as error:
        raise InputError(f"{place}: {str(error).rstrip('.')}. {advice}") from None


def parse_row(value: Any, unused_fields: set[str] | None = None) -> tuple[Content, str | None]:
    """Returns a row's content and category. The names of its other fields are added to `unused_fields`.

    It raises `SkippedRowError` for a log's row that holds no chat, such as a failed request.
    """
    if isinstance(value, list):
        value = {"messages": value}
    elif isinstance(value, str):
        value = {"prompt": value}
    # A blank cell counts as a missing field, except for `text`, since corpora do have blank texts.
    row = {name: item for name, item in _fields(value).items() if name == "text" or not _is_blank(item)}
    log = unwrap(row, is_plain=bool(row.keys() & CONTENTS))
    require(not {"image", "images"} & {*row, *log.row}, "it has an image, and heads learn only text")
    row = log.row
    content = _take_content(row, log)
    category = row.pop("category" if "category" in row else "source", None)
    if unused_fields is not None and len(unused_fields) < MAX_UNUSED_FIELDS:
        unused_fields.update(map(str, row), log.unused)
    return content, None if category is None else _text(str(category), "category")


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _take_content(row: dict[str, Any], log: Unwrapped) -> Content:
    """Returns the row's content. Like every `_take` function, it removes the fields that it reads from `row`."""
    if "input_ids" in row:
        return _tokens({column: row.pop(column) for column in TOKENS if column in row})
    follow_ups: list[str] = []
    notes = log.notes
    if row.keys() & CHATS:
        field, chat = _take(row, CHATS)
        messages = _messages(_list(chat, field), field, notes)
    elif "turns" in row:
        turns = _list(row.pop("turns"), "turns")
        if isinstance(turns[0], dict):
            messages = _messages(turns, "turns", notes)
        else:
            first, *follow_ups = _texts(turns, "turns")
            messages = [{"role": "user", "content": first}]
    elif row.keys() & {"input", *PROMPTS}:
        messages, follow_ups = _take_prompt(row, notes)
    elif "text" in row:
        return Text(_text(row.pop("text"), "text"))
    else:
        raise InputError(f"it has no chat, prompt or text in its fields ({', '.join(row)[:200] or 'none'}). {EXAMPLE}")
    require(messages, "it has no messages")
    if log.reply:
        messages = _with_response(messages, _messages(log.reply, "response", notes))
    if messages[-1]["role"] != "assistant" and not follow_ups and row.keys() & REPLIES:
        messages += _take_reply(row, notes)
    if messages[0]["role"] != "system" and row.keys() & SYSTEMS:
        field, system = _take(row, SYSTEMS)
        is_blocks = isinstance(system, list) and not _is_list_of_texts(system)
        messages.insert(0, {"role": "system", "content": (_content if is_blocks else _text)(system, field)})
    tools = anthropic_tools(_take_tools(row) or [], notes) or None
    _check_value([messages, tools])
    return Chat(messages, tools, follow_ups, _take_template_kwargs(row), log.is_request, tuple(dict.fromkeys(notes)))


def _with_response(messages: list[Message], response: list[Message]) -> list[Message]:
    """Appends a response. If the request ends with the beginning of a reply, the response continues that."""
    last = messages[-1]
    if not response or last["role"] != "assistant" or "tool_calls" in last:
        return messages + response
    first, *others = response
    return [*messages[:-1], first | {"content": last["content"] + first["content"]}, *others]


def _take_prompt(row: dict[str, Any], notes: list[str]) -> tuple[list[Message], list[str]]:
    """Reads a prompt, or Alpaca's history, instruction and input. It returns the chat and the user's later turns."""
    asked = [_take(row, PROMPTS)] if row.keys() & PROMPTS else []
    asked += [(column, row.pop(column)) for column in INPUTS if column in row]
    field, prompt = asked[0]
    follow_ups: list[str] = []
    if len(asked) > 1:
        prompt = "\n\n".join(_text(value, column) for column, value in asked)
    elif _is_list_of_texts(prompt):
        prompt, *follow_ups = _texts(prompt, field)
    return _take_history(row) + _turns(prompt, "user", field, notes), follow_ups


def _take_history(row: dict[str, Any]) -> list[Message]:
    given = row.pop("history", "[]")
    messages = []
    pairs = [] if given == "[]" else _list(given, "history")
    for index, pair in enumerate(pairs):
        require(isinstance(pair, list) and len(pair) == 2, f"history[{index}] is not a pair of a prompt and a reply")
        for side, role in enumerate(("user", "assistant")):
            messages.append({"role": role, "content": _content(pair[side], f"history[{index}][{side}]")})
    return messages


def _take_reply(row: dict[str, Any], notes: list[str]) -> list[Message]:
    """Reads the last reply. A list of texts holds alternatives, so all but the first stay in the row, unused."""
    field, reply = _take(row, REPLIES)
    if _is_list_of_texts(reply):
        reply, *alternatives = reply
        if alternatives:
            row[f"{field}[1:]"] = alternatives
    return _turns(reply, "assistant", field, notes)


def _take_tools(row: dict[str, Any]) -> list[dict[str, Any]] | None:
    tools = row.pop("tools", None)
    with suppress(InputError):
        tools = _parse_cell(tools)
    if not tools:
        return None
    is_list_of_objects = isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
    require(is_list_of_objects, "tools is not a list of objects")
    return tools


def _take_template_kwargs(row: dict[str, Any]) -> dict[str, Any] | None:
    given = row.pop("chat_template_kwargs", {})
    with suppress(InputError):
        given = _parse_cell(given)
    require(isinstance(given, dict), "chat_template_kwargs is not an object")
    _check_value(given)
    require(is_json(given), "chat_template_kwargs has a name or a value that JSON cannot hold")
    # Parquet gives a null for each variable that only other rows set.
    return {name: value for name, value in given.items() if value is not None} or None


def is_json(value: Any) -> bool:
    """Tells whether a value stays the same when it is written as JSON and read back."""
    try:
        return json.loads(json.dumps(value, allow_nan=False)) == value
    except (TypeError, ValueError, RecursionError):
        return False


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _turns(value: Any, role: str, field: str, notes: list[str]) -> list[Message]:
    """Reads a prompt or a reply, which is either the content of one turn of `role` or a list of messages."""
    if isinstance(value, str) and value.startswith(('[{"', "[{'")):  # A table's cell may hold messages.
        with suppress(InputError):
            return _messages(_list(value, field), field, notes)
    if isinstance(value, list) and all(isinstance(item, dict) and "type" not in item for item in value):
        return _messages(value, field, notes)
    if has_blocks(value):
        return _messages([{"role": role, "content": value}], field, notes)
    return [{"role": role, "content": _content(value, field)}]


def _messages(turns: list[Any], field: str, notes: list[str]) -> list[Message]:
    messages = []
    for index, turn in enumerate(turns):
        place = f"{field}[{index}]"
        messages += [_message(each, place) for each in without_blocks(turn, place, notes)]
    return messages


def _message(turn: Any, field: str) -> Message:
    """Converts a turn in OpenAI's or ShareGPT's format into a message."""
    fields = _fields(turn, field)
    content_field = f"{field}.value" if "value" in fields and "content" not in fields else f"{field}.content"
    given_role = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", None))
    require(given_role is not None, f"{field} has no role")
    role = column_name(given_role)
    require(role in ROLES, f"the role {str(given_role)[:40]!r} of {field} is not one of {', '.join(ROLES)}")
    calls_field = f"{field}.tool_calls"
    if role == "function_call":
        calls = content
        calls_field = content_field
        with suppress(InputError):
            calls = _parse_cell(content)
        fields["tool_calls"] = calls if isinstance(calls, list) else [calls]
        content = None
    elif "function_call" in fields:  # OpenAI's older name
        fields.setdefault("tool_calls", [fields.pop("function_call")])
    if "tool_calls" in fields:
        calls = _list(fields["tool_calls"], calls_field)
        fields["tool_calls"] = [_call(call, f"{calls_field}[{index}]") for index, call in enumerate(calls)]
        content = "" if content is None else content
    if isinstance(content, dict) and ROLES[role] == "tool":
        _check_value(content)
        content = json.dumps(content, ensure_ascii=False)
    if content is None and ROLES[role] == "assistant":
        content = fields.pop("refusal", None)
    require(content is not None, f"a turn has no text in {content_field}")
    return {**fields, "role": ROLES[role], "content": _content(content, content_field)}


def _content(content: Any, field: str) -> str:
    """Returns a turn's text. Text parts are joined with line breaks, as the server joins them."""
    if not isinstance(content, list):
        return _text(content, field)
    return "\n".join(_part(part, f"{field}[{index}]") for index, part in enumerate(content))


def _part(part: Any, field: str) -> str:
    if isinstance(part, str):
        return _text(part, field)
    fields = _fields(part, field)
    kind = str(fields.get("type", "text" if "text" in fields else " and ".join(fields)))
    if kind == "refusal":
        return _text(fields.get("refusal"), f"{field}.refusal")
    require(kind.endswith("text"), f"{field} is a part of the type {kind[:40]}, and heads learn only text")
    return _text(fields.get("text"), f"{field}.text")


def _call(call: Any, field: str) -> dict[str, Any]:
    """Normalises a tool call. Most templates need the arguments as an object, and OpenAI's API gives them as text."""
    fields = _fields(call, field)
    function = _fields(fields.pop("function"), f"{field}.function") if "function" in fields else {}
    name = function.get("name", fields.pop("name", None))
    arguments = function.get("arguments", fields.pop("arguments", None))
    require(isinstance(name, str), f"{field} has no name")
    if isinstance(arguments, str):
        with suppress(InputError):  # Broken JSON is kept as it is, since a model may have generated it.
            parsed = parse_json(arguments)
            arguments = Arguments(parsed, arguments) if isinstance(parsed, dict) else parsed
    return {**fields, "type": "function", "function": {"name": name, "arguments": arguments or {}}}


def _tokens(row: dict[str, Any]) -> Tokens:
    """Reads `input_ids` without their padding. The mask is `loss_mask`, or else `labels`, or else every token."""

    def numbers(column: str) -> list[int]:
        values = _list(row[column], column)
        require(all(isinstance(value, int) for value in values), f"{column} has a non-integer value")
        return values

    ids = numbers("input_ids")
    masks = {}
    if "loss_mask" in row:
        require({*numbers("loss_mask")} <= {0, 1}, "loss_mask has values other than 0 and 1")
        masks["loss_mask"] = list(map(bool, numbers("loss_mask")))
    if "labels" in row:
        labels = numbers("labels")
        match_ids = all(label in (IGNORED_LABEL, token) for label, token in zip(labels, ids, strict=False))
        require(match_ids, f"each of its labels must equal the token in input_ids, or be {IGNORED_LABEL}")
        masks["labels"] = [label != IGNORED_LABEL for label in labels]
    attended = list(map(bool, numbers("attention_mask"))) if "attention_mask" in row else [True] * len(ids)
    for column, mask in (masks | {"attention_mask": attended}).items():
        require(len(mask) == len(ids), f"{column} has {len(mask)} entries, but input_ids has {len(ids)}")
    supervised = next(iter(masks.values()), attended)
    return Tokens(list(compress(ids, attended)), list(compress(supervised, attended)))


def _fields(value: Any, what: str = "it") -> dict[str, Any]:
    """Returns an object's fields under normalised names, without the empty ones."""
    require(isinstance(value, dict), f"{what} is not an object")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        is_nan = item != item  # pandas writes NaN for an empty cell.
        if item is not None and item != [] and not is_nan:
            name = column_name(key)
            require(fields.setdefault(name, item) == item, f"{what} has two fields named {name}")
    return fields


def _take(row: dict[str, Any], synonyms: Sequence[str]) -> tuple[str, Any]:
    """Removes a field that the row has under one of several names, and returns that name and its value."""
    found = {column: row.pop(column) for column in synonyms if column in row}
    name, first = next(iter(found.items()))
    require(all(value == first for value in found.values()), f"it has both {' and '.join(found)}: keep one")
    return name, first


def _parse_cell(value: Any) -> Any:
    """Parses a table's cell that holds a list or an object, as JSON or as pandas prints it."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except InputError:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(PRINTED_VALUE.sub(_comma_for_gap, value.strip()))
        raise


def _comma_for_gap(match: re.Match[str]) -> str:
    value_end, gap = match.groups()
    return f"{value_end}," if gap else value_end


def _list(value: Any, what: str) -> list[Any]:
    with suppress(InputError):
        value = _parse_cell(value)
    require(isinstance(value, list) and value, f"{what} is not a list, or is an empty one")
    return value


def _text(value: Any, what: str) -> str:
    """Returns a value as text. A number counts as text, as it would in a table."""
    if not isinstance(value, str | int | float):
        found = {dict: "an object", list: "a list", type(None): "missing"}.get(type(value), type(value).__name__)
        raise InputError(f"{what} is not text: it is {found}")
    _check_value(value)
    return str(value)


def _texts(values: list[Any], field: str) -> list[str]:
    return [_text(value, f"{field}[{index}]") for index, value in enumerate(values)]


def _check_value(value: Any, depth: int = 0) -> None:
    """Rejects a value that is nested too deeply, or that has invalid text anywhere in it."""
    require(depth <= MAX_NESTING, f"it is nested more than {MAX_NESTING} levels deep, which is the limit")
    if isinstance(value, dict):
        value = [*value.keys(), *value.values()]
    if isinstance(value, list):
        for item in value:
            _check_value(item, depth + 1)
    elif isinstance(value, str):
        check_text(value)
