"""Converts the items and tools of OpenAI's Responses into those of Chat Completions."""

from typing import Any

from spec_common.errors import InputError

ITEM_TYPES = ("message", "function_call", "function_call_output", "reasoning")
FUNCTION_FIELDS = ("name", "description", "parameters")
HIDDEN_THINKING = "chats with thinking that is encrypted or only summarised, and is left out"


def are_items(value: Any) -> bool:
    """Tells a list of items from one of chat messages, or of a message's parts."""
    is_list_of_objects = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    return is_list_of_objects and any(item.get("type") in ITEM_TYPES for item in value)


def items_as_messages(items: list[Any], field: str, notes: list[str]) -> list[dict[str, Any]]:
    """The reasoning, text and calls of one turn are separate items, which become one message."""
    messages: list[dict[str, Any]] = []
    for index, item in enumerate(items):
        place = f"{field}[{index}]"
        if not isinstance(item, dict):
            raise InputError(f"{place} is not an object")
        kind = item.get("type") or "message"
        if kind == "function_call_output":
            result = {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output") or ""}
            messages.append(result)
        elif kind == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            _open_reply(messages).setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
        elif kind == "reasoning":
            _add_reasoning(item, messages, notes)
        elif kind != "message":
            raise InputError(f"{place} is an item of the type {str(kind)[:40]}, which a chat cannot hold")
        elif item.get("role") == "assistant" and not item.get("tool_calls"):
            _open_reply(messages)["content"] += _parts(item.get("content"))
        else:
            messages.append({name: value for name, value in item.items() if name not in ("type", "id", "status")})
    return [message | {"content": message.get("content") or ""} for message in messages]


def _open_reply(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the assistant's turn that the messages end with, which is added if they end otherwise."""
    if not messages or messages[-1].get("role") != "assistant":
        messages.append({"role": "assistant"})
    reply = messages[-1]
    reply["content"] = _parts(reply.get("content"))
    if "tool_calls" in reply:
        reply["tool_calls"] = _parts(reply["tool_calls"])
    return reply


def _parts(content: Any) -> list[Any]:
    if not content:
        return []
    return list(content) if isinstance(content, list) else [content]


def _add_reasoning(item: dict[str, Any], messages: list[dict[str, Any]], notes: list[str]) -> None:
    """Takes only the reasoning's own text. A summary of it is not what the model generated."""
    texts = [part.get("text") if isinstance(part, dict) else part for part in _parts(item.get("content"))]
    if not texts or not all(isinstance(text, str) for text in texts):
        notes.append(HIDDEN_THINKING)
        return
    reply = _open_reply(messages)
    reply["reasoning_content"] = "\n".join(map(str, [*_parts(reply.get("reasoning_content")), *texts]))


def with_instructions(messages: list[dict[str, Any]], instructions: Any) -> list[dict[str, Any]]:
    """Puts `instructions` first. Many templates take only one system prompt, so they join any that is there."""
    if not instructions:
        return messages
    if messages and messages[0].get("role") in ("system", "developer"):
        return [messages[0] | {"content": _parts(instructions) + _parts(messages[0]["content"])}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def responses_tools(tools: Any, notes: list[str]) -> Any:
    """Nests each function's fields. The other tools are built into the provider's models, so no template has them."""
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        return tools  # The caller refuses it.
    converted = []
    for tool in tools:
        if "function" in tool:
            converted.append(tool)
        elif tool.get("type", "function") == "function":
            function = {name: tool[name] for name in FUNCTION_FIELDS if tool.get(name) is not None}
            converted.append({"type": "function", "function": function})
        else:
            notes.append(left_out_tool(tool))
    return converted


def left_out_tool(tool: dict[str, Any]) -> str:
    return f"chats with a tool of the type {str(tool['type'])[:40]!a}, which is left out"
