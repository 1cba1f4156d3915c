"""Converts the content blocks and tools of Anthropic's Messages into those of OpenAI's Chat Completions."""

import re
from typing import Any

from spec_common.data.response_items import HIDDEN_THINKING, left_out_tool
from spec_common.errors import require

BLOCK_TYPES = ("tool_use", "tool_result", "thinking", "redacted_thinking")
BUILT_IN_TOOL = re.compile(r".*_\d{8}")  # Its type ends with the date of its version.


def has_blocks(content: Any) -> bool:
    return isinstance(content, list) and any(_type(block) in BLOCK_TYPES for block in content)


def _type(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def without_blocks(turn: Any, field: str, notes: list[str]) -> list[Any]:
    """Returns the messages of one turn, in which each tool result is one of its own. Other parts stay as they are."""
    if not isinstance(turn, dict) or not has_blocks(turn.get("content")):
        return [turn]
    results = []
    calls = []
    thoughts = []
    parts = []
    for index, block in enumerate(turn["content"]):
        kind = _type(block)
        if kind == "tool_result":
            content = block.get("content") or ""
            results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content})
        elif kind == "tool_use":
            calls.append({"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")})
        elif kind == "thinking" and block.get("thinking"):
            require(isinstance(block["thinking"], str), f"{field}.content[{index}].thinking is not text")
            thoughts.append(block["thinking"])
        elif kind in BLOCK_TYPES:
            notes.append(HIDDEN_THINKING)
        else:
            parts.append(block)
    if results and not (parts or calls or thoughts):
        return results
    message = turn | {"content": parts or ""}
    if calls:
        message["tool_calls"] = calls
    if thoughts:
        message["reasoning_content"] = "\n".join(thoughts)
    return [*results, message]


def anthropic_tools(tools: list[dict[str, Any]], notes: list[str]) -> list[dict[str, Any]]:
    """Makes a function of each tool with an `input_schema`. A built-in tool has no schema for a template to render."""
    converted = []
    for tool in tools:
        if "input_schema" in tool:
            function = {name: tool[name] for name in ("name", "description") if name in tool}
            converted.append({"type": "function", "function": function | {"parameters": tool["input_schema"]}})
        elif BUILT_IN_TOOL.fullmatch(str(tool.get("type"))):
            notes.append(left_out_tool(tool))
        else:
            converted.append(tool)
    return converted
