"""Holds the requests to /tokenize and /detokenize, which have vLLM's fields."""

from typing import Self

from pydantic import model_validator

from decode.server.errors import ApiError
from decode.server.protocol.base import Body, Json
from decode.server.protocol.chat import PromptFields
from decode.server.protocol.generation import TokenIds
from decode.server.protocol.limits import Limits
from decode.server.protocol.messages import Messages


class TokenizeBody(PromptFields, Body):
    """Asks for the tokens of a text, or for those of a chat's prompt."""

    neutral_values = {"add_generation_prompt": (True,), "continue_final_message": (False,)}

    messages: Messages = []
    prompt: str | None = None
    add_special_tokens: bool | None = None  # By default, a text gets them. A chat has those of its template.
    return_token_strs: bool = False

    @classmethod
    def _check_sizes(cls, given: Json, limits: Limits) -> None:
        super()._check_sizes(given, limits)
        limits.check_input_items(given.get("messages"))

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise ApiError(400, "Give either prompt or messages.", "prompt")
        if self.messages and self.add_special_tokens:
            problem = "A chat gets its special tokens from its template. Leave add_special_tokens out."
            raise ApiError(400, problem, "add_special_tokens")
        if not self.messages and (self.tools or self.chat_template_kwargs or self.reasoning_effort):
            raise ApiError(400, "A prompt does not go through the chat template. Give messages instead.", "prompt")
        return self


class DetokenizeBody(Body):
    """Asks for the text of token ids."""

    tokens: TokenIds

    @classmethod
    def _check_sizes(cls, given: Json, limits: Limits) -> None:
        limits.check_input_items(given.get("tokens"))
