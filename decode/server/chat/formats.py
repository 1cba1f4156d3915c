"""Describes how model families write their thinking and their tool calls.

The fields here are those of a `response_template`, which transformers' response parser takes.
"""

import re
from dataclasses import dataclass

from decode.server.protocol.base import Json

NAME = r"(?P<name>[\w.-]+)"
NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# A JSON string holds no line break, so this seldom matches inside an argument that quotes the mark.
END_OF_CALL = r"(?<=[}\]\n])</tool_call>"
START_OF_ANSWER = r"(?:\A|(?<=</think>|\[/THINK\]))"


@dataclass(frozen=True)
class Thinking:
    """Holds the marks around the thinking with which a reply may begin."""

    start: str
    end: str
    prompt_may_close: bool = True  # whether a prompt that ends with `end` has turned the thinking off


@dataclass(frozen=True)
class CallSyntax:
    """Holds the text around calls whose arguments are JSON, from which a grammar for them is built."""

    trigger: str  # The calls begin with this, and other text does not hold it. It is empty if they have no mark.
    before_name: str
    before_arguments: str
    after_arguments: str
    separator: str | None  # is between two calls, or None if a reply holds only one
    opening: str = ""  # follows the trigger
    closing: str = ""  # follows the last call


@dataclass(frozen=True)
class CallFormat:
    """Says how to read one family's tool calls, and how to force them."""

    field: Json
    syntax: CallSyntax | None
    # A family whose arguments are not JSON is made to write this other format wherever they must obey a schema.
    constrained_as: "CallFormat | None" = None
    # These are set only for a family that puts a header before every part of a reply.
    thinking: Thinking | None = None
    content_field: Json | None = None
    before_content: str = ""


def _json_syntax(trigger: str, separator: str | None, arguments_key: str = "arguments", **others: str) -> CallSyntax:
    """Returns the syntax of calls that are each one JSON object."""
    return CallSyntax(trigger, '{"name": "', f'", "{arguments_key}": ', "}", separator, **others)


HERMES = CallFormat(
    {"open": "<tool_call>", "close_pattern": END_OF_CALL, "content": "json"},
    _json_syntax("<tool_call>", "\n</tool_call>\n<tool_call>\n", opening="\n", closing="\n</tool_call>"),
)
HERMES_LIST = CallFormat(
    {"open_pattern": r"<tool_call>\s*(?=\[)", "close_pattern": END_OF_CALL, "content": "json"},
    _json_syntax("<tool_call>", ", ", opening="[", closing="]</tool_call>"),
)
QWEN_XML = CallFormat(
    {
        "open_pattern": rf"<tool_call>\s*<function={NAME}>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        # Only the line breaks around a value are markup. Other white space may be a file's indentation.
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": NAMED_CALL,
    },
    syntax=None,
    constrained_as=HERMES,
)
LLAMA3 = CallFormat(
    {"open_pattern": START_OF_ANSWER + r'\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")', "content": "json"},
    _json_syntax("", None, "parameters"),
)
MISTRAL = CallFormat(
    {
        "open_pattern": rf"\[TOOL_CALLS\]{NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        "transform": NAMED_CALL,
    },
    CallSyntax("[TOOL_CALLS]", "", "[ARGS]", "", "[TOOL_CALLS]"),
)
MISTRAL_LIST = CallFormat(
    {"open_pattern": r"\[TOOL_CALLS\]\s*(?=\[\s*\{)", "content": "json"},
    _json_syntax("[TOOL_CALLS]", ", ", opening="[", closing="]"),
)
GPT_OSS = CallFormat(
    {
        # The recipient may come before the channel or after it.
        "open_pattern": rf"to=functions\.{NAME}.*?<\|message\|>",
        "close": ["<|call|>", "<|end|>"],
        "content": "json",
        "transform": NAMED_CALL,
    },
    CallSyntax("", "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "", None),
    thinking=Thinking("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", prompt_may_close=False),
    content_field={
        "open_pattern": r"<\|channel\|>(?:final.*?|commentary)<\|message\|>",
        "close": ["<|return|>", "<|end|>"],
    },
    before_content="<|channel|>final<|message|>",
)
# A model whose own syntax we do not know is made to write a bare list where it must call a tool.
BARE_LIST = CallFormat({"open_pattern": r"(?=\[)", "content": "json"}, _json_syntax("", ", ", opening="[", closing="]"))

# These are the values of --response-template. They are tried in this order, so a narrower one comes first.
CALL_FORMATS = {
    "hermes_list": HERMES_LIST,
    "hermes": HERMES,
    "qwen_xml": QWEN_XML,
    "llama3": LLAMA3,
    "mistral": MISTRAL,
    "mistral_list": MISTRAL_LIST,
    "gpt_oss": GPT_OSS,
}
THINKING_MARKS = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))


def response_template(calls: CallFormat | None, thinking: Thinking | None) -> Json:
    """Puts a response template together. All that it takes from the prompt is whether that has opened the thinking."""
    fields: Json = {"content": (calls and calls.content_field) or {}}
    anchor = r"\Z"
    if thinking:
        start = re.escape(thinking.start)
        fields["reasoning_content"] = {"open_pattern": rf"\A\s*{start}", "close": thinking.end}
        anchor = rf"(?={start}\s*\Z)|(?<!{start}\s*)\Z"
    if calls:
        fields["tool_calls"] = calls.field
    return {"start_anchor_pattern": anchor, "fields": fields}
