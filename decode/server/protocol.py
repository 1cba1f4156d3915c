"""Parses and validates the bodies of OpenAI's two completion requests. An unsupported field is an error."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from decode.core.sampling_params import MAX_BIASES, MAX_LOGPROBS, MAX_STOP_IDS, Penalty, SamplingParams, Share
from decode.core.tree import MAX_DEPTH
from decode.server.errors import ApiError
from decode.server.prompt_length import ChatLength
from spec_common.typed_config import shown

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1)]
# Every step pays for a request's stops and biases, and the whole batch waits for it.
MAX_STOPS = 32
Stops = list[Annotated[str, Field(min_length=1, max_length=256)]]
Bias = dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]


@dataclass(frozen=True)
class Limits:
    """Holds the sizes that this server takes. They are checked before any item of a list or an object is read."""

    context: int
    max_replies: int
    chat_length: ChatLength
    max_draft_tokens: int

    def check_sampling(self, given: dict[str, Any]) -> None:
        for name, max_size in (("stop", MAX_STOPS), ("stop_token_ids", MAX_STOP_IDS), ("logit_bias", MAX_BIASES)):
            size = _size(given.get(name))
            if size > max_size:
                raise ApiError(400, f"{name} has {size} items. Give at most {max_size}.", name)
        num_draft_tokens = _size(given.get("draft_tokens"))
        if num_draft_tokens > self.max_draft_tokens:
            message = (
                f"The draft has {num_draft_tokens} tokens, and this server takes {self.max_draft_tokens}. "
                f"To take up to {MAX_DEPTH}, start it with --drafter external and --draft-depth."
            )
            raise ApiError(400, message, "draft_tokens")

    def check_prompt(self, prompt: Any) -> None:
        if not isinstance(prompt, list) or not prompt:
            return
        prompts = prompt if isinstance(prompt[0], str | list) else [prompt]
        self.check_replies(len(prompts))
        longest = max(map(_size, prompts))
        if longest >= self.context:
            raise self.too_long(f"The prompt has {longest} tokens")

    def check_messages(self, messages: Any) -> None:
        if not isinstance(messages, list):
            return
        bound = self.chat_length.bound(messages, self.context)
        if bound > self.context:
            raise self.too_long(f"The chat has {len(messages)} messages, which make at least {bound} tokens")

    def check_replies(self, replies: int) -> None:
        if replies > self.max_replies:
            message = (
                f"The request asks for {shown(replies)} replies, and the server holds {self.max_replies}. Split it."
            )
            raise ApiError(400, message, "n")

    def too_long(self, found: str, advice: str = "Shorten it.") -> ApiError:
        message = f"{found}, and the context holds {self.context} tokens, the reply included. {advice}"
        return ApiError(400, message, code="context_length_exceeded")


def _size(value: Any) -> int:
    return len(value) if isinstance(value, list | dict) else 0


@cache
def _field_names(model: type[BaseModel]) -> frozenset[str]:
    """Reads `model_fields` once, since it is slow and a chat may have thousands of messages."""
    return frozenset(model.model_fields)


class StrictModel(BaseModel):
    """Converts no types, treats null as absent, and refuses an unknown field unless its value asks for nothing."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    # These are OpenAI's fields that we do not support, with the values at which they ask for nothing.
    neutral_values: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = _field_names(cls)
        for name, value in given.items():
            if value is None or name in known:
                continue
            allowed = cls.neutral_values.get(name, ())
            if value not in allowed:
                advice = f"Leave it out, or set it to {json.dumps(allowed[0])}." if allowed else "Leave it out."
                raise ApiError(400, f"This server does not support {name:.80}. {advice}", name[:80])
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(StrictModel):
    neutral_values = {"include_obfuscation": (False,)}

    include_usage: bool = False


class SamplingFields(StrictModel):
    """Holds the fields that `SamplingParams` has under the same name.

    They are checked here too, so that an error names its `param`, and because some of the API's ranges are narrower.
    """

    n: Count = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Share | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stops | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Bias | None = None
    # The rest are not in OpenAI's API, and have vLLM's names.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    draft_tokens: TokenIds | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class Body(SamplingFields):
    """Holds the fields that both routes take."""

    model: str | None = None
    max_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    # These three are the client's own labels, and have no effect.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    default_max_tokens: ClassVar[int | None] = None  # None lets the reply fill the context.

    @classmethod
    def parse(cls, raw: bytes | bytearray, limits: Limits) -> Self:
        """Checks the sizes before pydantic sees any item, so that an oversized field is cheap to refuse."""
        try:
            given = from_json(raw, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body is not a JSON object. Send one with the request's fields.")
        cls._check_sizes(given, limits)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            param = ".".join(map(str, first["loc"]))[:80]
            raise ApiError(400, f"{param}: {first['msg']}.", param) from None

    @classmethod
    def _check_sizes(cls, given: dict[str, Any], limits: Limits) -> None:
        limits.check_sampling(given)

    @model_validator(mode="after")
    def _check_stream_options(self) -> Self:
        if self.stream_options and not self.stream:
            raise ApiError(400, "stream_options needs a stream. Set stream to true, or leave it out.", "stream_options")
        return self

    @property
    def num_replies(self) -> int:
        return self.n

    @property
    def num_top_logprobs(self) -> int | None:
        """Returns how many of the likeliest tokens to report at each position, or None for no logprobs at all."""
        raise NotImplementedError

    def sampling_params(self, max_tokens: int) -> SamplingParams:
        given = self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        if self.top_k == -1:  # vLLM uses -1 for no limit.
            del given["top_k"]
        if self.logit_bias is not None:
            given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return SamplingParams(max_tokens, logprobs=self.num_top_logprobs, **given)


class CompletionBody(Body):
    """Holds a request to /v1/completions."""

    neutral_values = {"echo": (False,), "best_of": (1,), "suffix": ("",)}
    default_max_tokens = 16

    prompt: list[Any]  # texts, or lists of ids
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None

    @classmethod
    def _check_sizes(cls, given: dict[str, Any], limits: Limits) -> None:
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


class Message(StrictModel):
    neutral_values = {"tool_calls": ([],), "annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_text_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise ApiError(
                    400, 'This server accepts only text. Give parts as {"type": "text", "text": ...}.', "content"
                )
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, str]:
        """Returns the message for a chat template. Few know `developer`, OpenAI's newer name for `system`."""
        role = "system" if self.role == "developer" else self.role
        message = {"role": role, "content": self.content}
        if self.name is not None:
            message["name"] = self.name
        return message


class ChatBody(Body):
    """Holds a request to /v1/chat/completions."""

    neutral_values = {
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (False, True),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "metadata": ({},),
        "service_tier": ("auto", "default"),
    }

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0

    @classmethod
    def _check_sizes(cls, given: dict[str, Any], limits: Limits) -> None:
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
