"""Holds a request to /v1/completions."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from decode.core.sampling_params import MAX_LOGPROBS
from decode.server.errors import ApiError
from decode.server.protocol.base import Json
from decode.server.protocol.generation import GenerationBody
from decode.server.protocol.limits import Limits


class CompletionBody(GenerationBody):
    """Asks to continue one or more prompts as they are."""

    neutral_values = GenerationBody.neutral_values | {"suffix": ("",)}
    default_max_tokens = 16

    prompt: list[Any]  # texts, or lists of ids
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    add_special_tokens: bool = True
    echo: bool = False
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    _is_prompt_only = False

    @model_validator(mode="after")
    def _check_max_tokens(self) -> Self:
        """The engine gives every prompt a token, which the response leaves out if none is wanted."""
        if self.max_tokens == 0:
            if not self.echo:
                raise ApiError(400, "max_tokens is 0, which asks for nothing. Raise it, or set echo.", "max_tokens")
            self._is_prompt_only = True
            self.max_tokens = 1
        return self

    @property
    def is_prompt_only(self) -> bool:
        return self._is_prompt_only

    @classmethod
    def _check_sizes(cls, given: Json, limits: Limits) -> None:
        super()._check_sizes(given, limits)
        limits.check_prompt(given.get("prompt"))

    @property
    def num_replies(self) -> int:
        return self.n * len(self.prompt)

    @field_validator("prompt", mode="before")
    @classmethod
    def _prompt_list(cls, prompt: Any) -> list[Any]:
        def is_single_prompt(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) == {int})

        if is_single_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and prompt and all(map(is_single_prompt, prompt)):
            return prompt
        raise ApiError(400, "prompt must be a text, a list of token ids, or a list of those.", "prompt")

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    @property
    def num_top_prompt_logprobs(self) -> int | None:
        return self.logprobs if self.echo else None
