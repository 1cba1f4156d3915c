"""Holds a chat's messages and tools, and turns them into what a chat template takes."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import from_json

from decode.server.errors import ApiError
from decode.server.protocol.base import Json, StrictModel, Text
from spec_common.data.messages import Arguments

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class Function(StrictModel):
    name: ToolName
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    strict: bool = False  # whether the arguments must obey `parameters` even if the model chooses the tool itself


class Tool(StrictModel):
    type: Literal["function"]
    function: Function

    def for_template(self) -> Json:
        function = self.function
        definition = {"name": function.name, "description": function.description, "parameters": function.parameters}
        return {"type": "function", "function": definition}


class CalledFunction(StrictModel):
    name: str
    arguments: str
    parsed_arguments: Any = None  # The `openai` package adds this copy of the arguments.


class ToolCall(StrictModel):
    """Holds a call that the assistant made earlier in the chat."""

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None  # It is left over where a client has put a call together from a stream.

    def for_template(self) -> Json:
        function = {"name": self.function.name, "arguments": self._arguments()}
        return {"id": self.id, "type": "function", "function": function}

    def _arguments(self) -> Arguments:
        text = self.function.arguments or "{}"
        try:
            parsed = from_json(text, allow_inf_nan=False)
        except ValueError:
            parsed = None
        if not isinstance(parsed, dict):
            problem = f"The arguments of the tool call {json.dumps(self.id[:80])} are not a JSON object."
            raise ApiError(400, f"{problem} Send them as the server gave them.", "messages")
        return Arguments(parsed, text)


class Message(StrictModel):
    neutral_values = {"annotations": ([],), "provider_specific_fields": ({},)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    # Clients send the thinking back under either name.
    reasoning_content: str | None = None
    reasoning: str | None = None
    parsed: Any = None  # The `openai` package adds this copy of the content.

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role == "assistant":
            return self
        if self.content is None:
            raise ApiError(400, f"A {self.role} message has no content. Give it a text.", "messages")
        if self.tool_calls or self.reasoning_content or self.reasoning:
            problem = f"A {self.role} message has tool calls or reasoning. Only the assistant's may."
            raise ApiError(400, problem, "messages")
        return self

    def for_template(self) -> Json:
        """Returns the message for a chat template. Few know `developer`, OpenAI's newer name for `system`."""
        message: Json = {"role": "system" if self.role == "developer" else self.role, "content": self.content or ""}
        if self.name is not None:
            message["name"] = self.name
        if self.tool_call_id is not None:
            message["tool_call_id"] = self.tool_call_id
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        if self.reasoning_content or self.reasoning:
            message["reasoning_content"] = self.reasoning_content or self.reasoning
        return message


Messages = Annotated[list[Message], Field(min_length=1, fail_fast=True)]
Tools = Annotated[list[Tool], Field(fail_fast=True)]
