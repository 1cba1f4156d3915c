"""Gives one shape to the chats in users' files."""

from collections.abc import Mapping
from typing import Any

from decode.source import Message
from heads.errors import InputError, require

Chat = list[Message]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}


def to_chat(row: Mapping[str, Any]) -> Chat:
    """Absent fields may be None, because a table gives every row every column."""
    turns = row.get("messages") or row.get("conversations")
    if not turns and row.get("prompt"):
        turns = _as_turns(row["prompt"], "user") + _as_turns(row.get("completion") or row.get("response"), "assistant")
    if not isinstance(turns, list) or not turns:
        raise InputError(f"no chat or prompt is in its fields ({', '.join(row)})")
    return [_to_message(turn) for turn in turns]


def _as_turns(field: Any, role: str) -> list[Any]:
    return field if isinstance(field, list) else [{"role": role, "content": field}] if field else []


def _to_message(turn: Any) -> Message:
    require(isinstance(turn, dict), "a turn is not an object")
    fields = {key: value for key, value in turn.items() if value is not None}
    role, content = (fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", None)))
    require(str(role).lower() in ROLES, f"the role {role!r} is not one of {', '.join(ROLES)}")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        require(all(isinstance(text, str) for text in texts), "a turn has a part that is not text")
        content = "".join(map(str, texts))
    require(isinstance(content, str) or "tool_calls" in fields, "a turn has no text")
    return {**fields, "role": ROLES[role.lower()], "content": content or ""}
