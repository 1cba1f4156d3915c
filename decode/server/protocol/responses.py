"""Holds a request to /v1/responses, and turns it into the chat request that means the same."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from decode.core.sampling_params import Share
from decode.server.errors import ApiError
from decode.server.protocol.base import Body, Json, Labels, StrictModel, Text
from decode.server.protocol.chat import ChatBody, ReasoningEffort
from decode.server.protocol.generation import Count, Temperature
from decode.server.protocol.limits import Limits
from decode.server.protocol.messages import Function

STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt")


class Item(StrictModel):
    """Holds one item of the input. An item of an earlier response comes back with its id and status."""

    id: str | None = None
    status: str | None = None


class MessageItem(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text
    phase: str | None = None  # a label on an earlier reply


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None  # The `openai` package adds this copy of the arguments.


class CallOutputItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Text


class ReasoningItem(Item):
    neutral_values = {"summary": ([],)}

    type: Literal["reasoning"]
    content: Text = ""


InputItem = Annotated[MessageItem | CallItem | CallOutputItem | ReasoningItem, Field(discriminator="type")]


class FunctionTool(Function):
    type: Literal["function"]


class Reasoning(StrictModel):
    neutral_values = {"summary": ("auto",)}  # The reasoning is given whole.

    effort: ReasoningEffort | None = None


class TextOptions(StrictModel):
    neutral_values = {"verbosity": ("medium",)}

    format: Json = {"type": "text"}


class ResponsesBody(Labels, Body):
    """Asks for a response to a whole conversation. The server keeps nothing between requests."""

    neutral_values = {
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        "include": ([], ["reasoning.encrypted_content"]),  # The reasoning is given as plain text.
        "stream_options": ({"include_obfuscation": False}, {}),
    }

    input: Annotated[list[InputItem], Field(min_length=1, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    temperature: Temperature = 1.0
    top_p: Share | None = None
    stream: bool = False
    tools: Annotated[list[FunctionTool], Field(fail_fast=True)] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    # The rest are not in OpenAI's API. `ChatBody` checks their ranges.
    seed: int | None = None
    top_k: int | None = None
    ignore_eos: bool | None = None
    chat_template_kwargs: Json = {}

    @classmethod
    def _check_sizes(cls, given: Json, limits: Limits) -> None:
        for name in STATEFUL_FIELDS:
            if given.get(name) is not None:
                problem = f"This server stores nothing, so it cannot take {name}. Send the whole conversation as input."
                raise ApiError(400, problem, name)
        super()._check_sizes(given, limits)
        limits.check_input_items(given.get("input"))

    @field_validator("input", mode="before")
    @classmethod
    def _typed_items(cls, given: Any) -> Any:
        """Turns a text into a user's message. An item without a type is a message too."""
        if isinstance(given, str):
            return [{"type": "message", "role": "user", "content": given}]
        if not isinstance(given, list):
            return given
        return [{"type": "message"} | item if isinstance(item, dict) else item for item in given]

    def repeated_fields(self) -> Json:
        """Returns the fields of the request that its response repeats."""
        names = {"instructions", "max_output_tokens", "temperature", "top_p", "metadata", "text", "reasoning"}
        return self.model_dump(include=names | {"tools", "tool_choice", "parallel_tool_calls"}) | {"store": False}

    def as_chat(self) -> ChatBody:
        shared = ("model", "temperature", "top_p", "stream", "parallel_tool_calls", "seed", "top_k", "ignore_eos")
        fields = {name: getattr(self, name) for name in shared}
        fields["messages"] = self._messages()
        fields["max_tokens"] = self.max_output_tokens
        fields["tools"] = [{"type": "function", "function": tool} for tool in self.tools]
        fields["tool_choice"] = _nested(self.tool_choice, "function")
        fields["response_format"] = _nested(self.text.format, "json_schema")
        fields["reasoning_effort"] = self.reasoning.effort
        fields["chat_template_kwargs"] = self.chat_template_kwargs
        return ChatBody.from_fields(fields)

    def _messages(self) -> list[Json]:
        """Joins the items of one reply, which are its reasoning, its text and its calls, into one message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def reply_without(*fields: str) -> Json:
            """Returns the last message if it is the assistant's and has none of these fields, or else a new one."""
            if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & fields:
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in self.input:
            match item:
                case ReasoningItem():
                    reply_without("reasoning", "content", "tool_calls")["reasoning"] = item.content
                case MessageItem(role="assistant"):
                    reply_without("content")["content"] = item.content
                case MessageItem():
                    messages.append({"role": item.role, "content": item.content})
                case CallItem():
                    call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                    reply_without().setdefault("tool_calls", []).append(call)
                case CallOutputItem():
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        return messages


def _nested(value: str | Json, kind: str) -> str | Json:
    """Moves the fields of a flat object of this type under the type's name, which is where a chat request has them."""
    if not isinstance(value, dict) or value.get("type") != kind:
        return value
    return {"type": kind, kind: {name: field for name, field in value.items() if name != "type"}}
