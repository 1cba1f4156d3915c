"""Renders a request's chat with the model's template, and refuses what that template has no place for."""

from collections.abc import Iterator
from itertools import takewhile

from decode.model.tokenizer import ChatFormat
from decode.server.chat.reply_format import TemplateSupport
from decode.server.errors import ApiError
from decode.server.protocol.base import Json
from decode.server.protocol.chat import PromptFields
from spec_common.errors import InputError

TEMPLATE_ADVICE = "Start the server with a --chat-template that has"


class ChatRenderer:
    """Turns messages, tools and the reasoning effort into a prompt. Several threads may call it at once."""

    def __init__(self, chat: ChatFormat, model_thinks: bool) -> None:
        self.chat = chat
        self.model_thinks = model_thinks
        self.support = TemplateSupport.of(chat)

    def text(self, fields: PromptFields) -> str:
        self._check_tools(fields)
        messages = [message.for_template() for message in fields.messages]
        if not self.support.several_calls:
            messages = list(_one_call_at_a_time(messages))
        tools = [tool.for_template() for tool in fields.offered_tools]
        variables = self._effort_variables(fields.reasoning_effort) | fields.chat_template_kwargs
        try:
            chat = self.chat.with_template_kwargs(variables)
        except InputError as error:
            raise ApiError(400, str(error), "chat_template_kwargs") from None
        return chat.text(messages, tools or None)

    def _check_tools(self, fields: PromptFields) -> None:
        if fields.offered_tools and not self.support.tools:
            problem = f"The model's chat template has no place for tools. {TEMPLATE_ADVICE} one, or leave them out."
            raise ApiError(400, problem, "tools")
        if not self.support.history and any(m.tool_calls or m.role == "tool" for m in fields.messages):
            problem = f"The model's chat template has no place for tool calls and their results. {TEMPLATE_ADVICE} one."
            raise ApiError(400, problem, "messages")

    def _effort_variables(self, effort: str | None) -> Json:
        """Returns the template's variables for a reasoning effort. Many templates only turn thinking on or off."""
        if effort is None:
            return {}
        variables: Json = {}
        has_switch = self.chat.reads("enable_thinking")
        if has_switch:
            variables["enable_thinking"] = effort != "none"
        if self.chat.reads("reasoning_effort") and not (has_switch and effort == "none"):
            variables["reasoning_effort"] = effort
        if not variables and (effort != "none" or self.model_thinks):
            problem = "The model's chat template reads neither reasoning_effort nor enable_thinking. Leave it out."
            raise ApiError(400, problem, "reasoning_effort")
        return variables


def _one_call_at_a_time(messages: list[Json]) -> Iterator[Json]:
    """Rewrites a message with several calls as a turn for each call, followed by its result."""
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            yield message
            continue
        following = messages[position : position + len(calls)]
        results = {result.get("tool_call_id"): result for result in takewhile(_is_result, following)}
        if len(results) < len(calls) or results.keys() != {call["id"] for call in calls}:
            problem = "A message with several tool calls must be followed by one result for each. Check tool_call_id."
            raise ApiError(400, problem, "messages")
        position += len(calls)
        for call in calls:
            yield message | {"tool_calls": [call]}
            yield results[call["id"]]
            message = {"role": "assistant", "content": ""}


def _is_result(message: Json) -> bool:
    return message["role"] == "tool"
