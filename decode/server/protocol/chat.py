"""Holds a request to /v1/chat/completions."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from decode.core.sampling_params import MAX_LOGPROBS
from decode.server.errors import ApiError
from decode.server.protocol.base import Json, StrictModel
from decode.server.protocol.generation import Count, GenerationBody
from decode.server.protocol.limits import Limits
from decode.server.protocol.messages import Messages, Tool, Tools

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ToolChoice(StrictModel):
    """Says whether the reply may, must or must not call a tool, and perhaps which one."""

    mode: Literal["none", "auto", "required"] = "auto"
    name: str | None = None


class PromptFields(StrictModel):
    """Holds the fields from which a chat's prompt is rendered."""

    messages: Messages
    tools: Tools = []
    tool_choice: ToolChoice = ToolChoice()
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: Json = {}

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _read_tool_choice(cls, given: Any) -> ToolChoice:
        match given:
            case "none" | "auto" | "required":
                return ToolChoice(mode=given)
            case {"type": "function", "function": {"name": str(name)}}:
                return ToolChoice(mode="required", name=name)
        problem = 'tool_choice must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}.'
        raise ApiError(400, problem, "tool_choice")

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        names = {tool.function.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise ApiError(400, "Two tools have the same name. Rename one.", "tools")
        if self.tool_choice.mode == "required" and not self.callable_tools:
            problem = "tool_choice asks for a tool that is not in tools. Add it there, or leave tool_choice out."
            raise ApiError(400, problem, "tool_choice")
        return self

    @property
    def offered_tools(self) -> list[Tool]:
        """Returns the tools that the prompt shows."""
        return [] if self.tool_choice.mode == "none" else self.tools

    @property
    def callable_tools(self) -> list[Tool]:
        """Returns the tools that the reply may call."""
        return [tool for tool in self.offered_tools if self.tool_choice.name in (None, tool.function.name)]


class ChatBody(PromptFields, GenerationBody):
    """Asks for the assistant's next message."""

    neutral_values = GenerationBody.neutral_values | {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "echo": (False,),
        "add_special_tokens": (False,),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "include_reasoning": (True,),
    }

    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    parallel_tool_calls: bool = True

    @classmethod
    def _check_sizes(cls, given: Json, limits: Limits) -> None:
        super()._check_sizes(given, limits)
        limits.check_messages(given.get("messages"))

    @model_validator(mode="after")
    def _check_related_fields(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs. Set that to true, or leave this out.", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def allows_several_calls(self) -> bool:
        return self.parallel_tool_calls and self.tool_choice.name is None
