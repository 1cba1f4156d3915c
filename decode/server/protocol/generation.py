"""Holds the fields that chats and completions share."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from decode.core.sampling_params import Penalty, SamplingParams, Share
from decode.server.errors import ApiError
from decode.server.protocol.base import Body, Labels, StrictModel, Text
from decode.server.protocol.constraints import ConstraintFields

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1)]
Temperature = Annotated[float, Field(ge=0, le=2)]
Stops = list[Annotated[str, Field(min_length=1, max_length=256)]]
Bias = dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]


class StreamOptions(StrictModel):
    neutral_values = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's; with `include_usage`, every chunk has the usage so far


class PredictedOutput(StrictModel):
    type: Literal["content"]
    content: Text


class SamplingFields(StrictModel):
    """Holds the fields that `SamplingParams` has under the same name.

    They are checked here too, so that an error names its `param`, and because some of the API's ranges are narrower.
    """

    n: Count = 1
    temperature: Temperature = 1.0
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


class GenerationBody(SamplingFields, ConstraintFields, Labels, Body):
    """Holds a request for generated text."""

    neutral_values = {
        "best_of": (1,),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "bad_words": ([],),
        "priority": (0,),
        "spaces_between_special_tokens": (True,),
    }
    default_max_tokens: ClassVar[int | None] = None  # None lets the reply fill the context.

    max_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    prediction: PredictedOutput | None = None

    @model_validator(mode="after")
    def _check_stream_options(self) -> Self:
        if self.stream_options and not self.stream:
            raise ApiError(400, "stream_options needs a stream. Set stream to true, or leave it out.", "stream_options")
        return self

    @property
    def num_replies(self) -> int:
        return self.n

    @property
    def is_prompt_only(self) -> bool:
        """Tells whether the response leaves out the reply, as for a prompt that is only scored."""
        return False

    @property
    def num_top_logprobs(self) -> int | None:
        """Returns how many of the likeliest tokens to report at each position, or None for no logprobs at all."""
        raise NotImplementedError

    @property
    def num_top_prompt_logprobs(self) -> int | None:
        """Returns the same for the tokens of the prompt."""
        return None

    def sampling_params(self, max_tokens: int) -> SamplingParams:
        given = self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        if self.top_k == -1:  # vLLM uses -1 for no limit.
            del given["top_k"]
        if self.logit_bias is not None:
            given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return SamplingParams(
            max_tokens, logprobs=self.num_top_logprobs, prompt_logprobs=self.num_top_prompt_logprobs, **given
        )
