"""Converts the turns of a chat, in OpenAI's, Anthropic's or ShareGPT's format, into OpenAI's messages with text.

An argument named `field` is the value's place in its row, which errors name. `notes` collects what is left out.
"""

import json
from contextlib import suppress
from typing import Any

from spec_common.data.anthropic_blocks import has_blocks, without_blocks
from spec_common.data.readers import column_name, parse_json
from spec_common.data.values import as_list, as_text, check_value, fields_of, parse_cell
from spec_common.errors import InputError, require

Message = dict[str, Any]
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


class Arguments(dict[str, Any]):
    """Holds a tool call's parsed arguments, and keeps the text that they came as for templates that need text."""

    def __init__(self, parsed: dict[str, Any], given_as: str) -> None:
        super().__init__(parsed)
        self.given_as = given_as


def parse_turns(value: Any, role: str, field: str, notes: list[str]) -> list[Message]:
    """Reads a prompt or a reply, which is either the content of one turn of `role` or a list of messages."""
    if isinstance(value, str) and value.startswith(('[{"', "[{'")):  # A table's cell may hold messages.
        with suppress(InputError):
            return parse_messages(as_list(value, field), field, notes)
    if isinstance(value, list) and all(isinstance(item, dict) and "type" not in item for item in value):
        return parse_messages(value, field, notes)
    if has_blocks(value):
        return parse_messages([{"role": role, "content": value}], field, notes)
    return [{"role": role, "content": content_text(value, field)}]


def parse_messages(turns: list[Any], field: str, notes: list[str]) -> list[Message]:
    messages = []
    for index, turn in enumerate(turns):
        place = f"{field}[{index}]"
        messages += [_message(each, place) for each in without_blocks(turn, place, notes)]
    return messages


def _message(turn: Any, field: str) -> Message:
    """Converts a turn in OpenAI's or ShareGPT's format into a message."""
    fields = fields_of(turn, field)
    content_field = f"{field}.value" if "value" in fields and "content" not in fields else f"{field}.content"
    given_role = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", None))
    require(given_role is not None, f"{field} has no role")
    role = column_name(given_role)
    require(role in ROLES, f"the role {str(given_role)[:40]!r} of {field} is not one of {', '.join(ROLES)}")
    calls_field = f"{field}.tool_calls"
    if role == "function_call":
        calls = parse_cell(content)
        calls_field = content_field
        fields["tool_calls"] = calls if isinstance(calls, list) else [calls]
        content = None
    elif "function_call" in fields:  # OpenAI's older name
        fields.setdefault("tool_calls", [fields.pop("function_call")])
    if "tool_calls" in fields:
        calls = as_list(fields["tool_calls"], calls_field)
        fields["tool_calls"] = [_call(call, f"{calls_field}[{index}]") for index, call in enumerate(calls)]
        content = "" if content is None else content
    if isinstance(content, dict) and ROLES[role] == "tool":
        check_value(content)
        content = json.dumps(content, ensure_ascii=False)
    if content is None and ROLES[role] == "assistant":
        content = fields.pop("refusal", None)
    require(content is not None, f"a turn has no text in {content_field}")
    return {**fields, "role": ROLES[role], "content": content_text(content, content_field)}


def content_text(content: Any, field: str) -> str:
    """Returns a turn's text. Text parts are joined with line breaks, as the server joins them."""
    if not isinstance(content, list):
        return as_text(content, field)
    return "\n".join(_part(part, f"{field}[{index}]") for index, part in enumerate(content))


def _part(part: Any, field: str) -> str:
    if isinstance(part, str):
        return as_text(part, field)
    fields = fields_of(part, field)
    kind = str(fields.get("type", "text" if "text" in fields else " and ".join(fields)))
    if kind == "refusal":
        return as_text(fields.get("refusal"), f"{field}.refusal")
    require(kind.endswith("text"), f"{field} is a part of the type {kind[:40]}, and heads learn only text")
    return as_text(fields.get("text"), f"{field}.text")


def _call(call: Any, field: str) -> dict[str, Any]:
    """Normalises a tool call. Most templates need the arguments as an object, and OpenAI's API gives them as text."""
    fields = fields_of(call, field)
    function = fields_of(fields.pop("function"), f"{field}.function") if "function" in fields else {}
    name = function.get("name", fields.pop("name", None))
    arguments = function.get("arguments", fields.pop("arguments", None))
    require(isinstance(name, str), f"{field} has no name")
    if isinstance(arguments, str):
        with suppress(InputError):  # Broken JSON is kept as it is, since a model may have generated it.
            parsed = parse_json(arguments)
            arguments = Arguments(parsed, arguments) if isinstance(parsed, dict) else parsed
    return {**fields, "type": "function", "function": {"name": name, "arguments": arguments or {}}}
