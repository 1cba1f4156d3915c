"""Writes the grammar of a reply whose tool calls must obey their schemas, in llguidance's Lark syntax."""

import json

from decode.grammar.compiler import GrammarCompiler
from decode.grammar.params import GuidedDecodingParams
from decode.server.chat.formats import CallFormat
from decode.server.errors import ApiError
from decode.server.protocol.chat import ChatBody

ANY_OBJECT = {"type": "object"}
ANY_TEXT = "/(?s:.*)/"
TEXT_THAT_IS_NO_OBJECT = r"/\s*[^\s{](?s:.*)/"


def call_grammar(
    body: ChatBody, calls: CallFormat, content: GuidedDecodingParams | None, compiler: GrammarCompiler
) -> str:
    """Returns the grammar of what follows the thinking. `content` constrains a reply that calls no tool."""
    syntax = calls.syntax
    assert syntax
    literal = compiler.literal
    is_required = body.tool_choice.mode == "required"

    choices = []
    for tool in body.callable_tools:
        function = tool.function
        schema = function.parameters | ANY_OBJECT if is_required or function.strict else ANY_OBJECT
        header = syntax.before_name + function.name + syntax.before_arguments
        choices.append(f"{literal(header)} {compiler.json_value(schema)}")
    call = f"call {literal(syntax.after_arguments)}"
    more_calls = f"({literal(syntax.separator)} {call})*" if syntax.separator and body.allows_several_calls else ""
    rules = [
        f"calls: {literal(syntax.opening)} {call} {more_calls} {literal(syntax.closing)}",
        "call: " + "\n    | ".join(choices),
    ]

    only_calls = f"{literal(syntax.trigger)} calls"
    before_content = literal(calls.before_content)
    if is_required:
        start = only_calls
    elif content:
        start = f"{only_calls} | {before_content} {_json_content(content, compiler)}"
    elif syntax.trigger:
        start = "TEXT_WITHOUT_TRIGGER | up_to_trigger calls"
        rules.append(f"TEXT_WITHOUT_TRIGGER: {ANY_TEXT} & ~({ANY_TEXT} {json.dumps(syntax.trigger)} {ANY_TEXT})")
        rules.append(compiler.text_until("up_to_trigger", syntax.trigger))
    else:
        start = f"{only_calls} | {before_content} {ANY_TEXT if calls.before_content else TEXT_THAT_IS_NO_OBJECT}"
    return "\n".join([f"start: {start}", *rules])


def _json_content(content: GuidedDecodingParams, compiler: GrammarCompiler) -> str:
    if content.json is None and not content.json_object:
        problem = 'Of the constraints, only JSON can be combined with tools. Remove it, or set tool_choice to "none".'
        raise ApiError(400, problem, "tools")
    return compiler.json_value(ANY_OBJECT if content.json_object else content.json)
