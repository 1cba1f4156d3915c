"""Holds a request's sampling options. They are checked here so that they cannot fail a step that others share."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, InstanceOf, StrictBool, StrictStr, ValidationInfo

from decode.grammar.params import GuidedDecodingParams
from spec_common.errors import InputError, first_line, require
from spec_common.typed_config import Range, config, shown

MAX_LOGPROBS = 20
MAX_REPLIES = 1024
# In every step, each request of a batch is padded to the longest such list.
MAX_STOP_IDS = 256
MAX_BIASES = 1024


def _as_id_list(ids: Any, info: ValidationInfo, max_size: float = math.inf) -> list[Any]:
    """Returns any collection of token ids as a list. Its size is checked before pydantic looks at each id."""
    name = info.field_name
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    require(isinstance(ids, list | tuple | set | range), f"{name} is {shown(ids)}. Give a list of token ids.")
    require(len(ids) <= max_size, f"{name} has {len(ids)} ids. Give at most {max_size}.")
    return list(ids)


def _as_bias_dict(biases: Any) -> dict[Any, Any]:
    """Returns any mapping as a dict. Its size is checked before pydantic looks at each entry."""
    require(isinstance(biases, Mapping), f"logit_bias is {shown(biases)}. Give a dict from token ids to numbers.")
    require(len(biases) <= MAX_BIASES, f"logit_bias has {len(biases)} ids. Give at most {MAX_BIASES}.")
    return dict(biases)


Integer = Annotated[int, Range(strict=True)]
Count = Annotated[int, Range(ge=0, strict=True)]
TokenId = Annotated[int, Range(ge=0, strict=True)]
Share = Annotated[float, Range(ge=0, le=1, strict=True)]
Penalty = Annotated[float, Range(ge=-2, le=2, strict=True)]
Bias = Annotated[float, Range(ge=-100, le=100, strict=True)]
TokenIds = Annotated[Sequence[TokenId], BeforeValidator(_as_id_list)]
StopTokenIds = Annotated[Sequence[TokenId], BeforeValidator(partial(_as_id_list, max_size=MAX_STOP_IDS))]
LogitBias = Annotated[dict[TokenId, Bias], BeforeValidator(_as_bias_dict)]


@config
class SamplingParams:
    """Says how to generate a reply. Decoding is greedy unless `temperature`, `top_k`, `top_p` or `min_p` is set.

    One seed gives one text with any drafter, except where rounding flips a near-tie, as is common in half precision.
    The logits go through the grammar, the bias, the penalties, `min_tokens`, the temperature, top-k, top-p and min-p,
    in that order.
    """

    max_tokens: Annotated[int, Range(ge=1, strict=True)] = 32
    temperature: Annotated[float, Range(ge=0, le=1000, strict=True)] | None = None
    top_k: Count | None = None
    top_p: Share | None = None
    seed: Integer | None = None
    stop: StrictStr | Sequence[StrictStr] | None = None
    stop_token_ids: StopTokenIds | None = None
    ignore_eos: StrictBool = False
    include_stop_str_in_output: StrictBool = False
    add_special_tokens: StrictBool = True
    skip_special_tokens: StrictBool = True
    # This many replies are generated for the prompt. `LLM` makes a request for each.
    n: Annotated[int, Range(ge=1, le=MAX_REPLIES, strict=True)] = 1
    # Each token's logprob is reported, with those of this many of the likeliest tokens, from the raw logits.
    logprobs: Annotated[int, Range(ge=0, le=MAX_LOGPROBS, strict=True)] | None = None
    draft_tokens: TokenIds | None = None  # the caller's own draft of how the reply begins
    draft_logits: Any = None  # [len(draft_tokens), V]: the distributions from which the caller sampled them
    min_p: Share | None = None  # drops tokens whose probability is below this share of the highest
    min_tokens: Count | None = None  # Stop ids and stop strings cannot end the reply within this many tokens.
    end_id: TokenId | None = None  # replaces the model's EOS ids
    pad_id: Integer | None = None  # is ignored, since no reply is padded
    # This scales the logits of the prompt's and the reply's tokens, as in transformers.
    repetition_penalty: Annotated[float, Range(ge=0.01, le=100, strict=True)] | None = None
    presence_penalty: Penalty | None = None  # is subtracted once from the logit of each token in the reply
    frequency_penalty: Penalty | None = None  # is subtracted for each occurrence; both are as in OpenAI's API
    logit_bias: LogitBias | None = None  # is added to the logits of these tokens
    guided_decoding: InstanceOf[GuidedDecodingParams] | None = None  # constrains the reply to a schema or a grammar
    # This is a text, or its token ids, that the reply is expected to repeat in large part. It only serves as a draft.
    prediction: StrictStr | TokenIds | None = None
    prompt_logprobs: Annotated[int, Range(ge=0, le=MAX_LOGPROBS, strict=True)] | None = None  # as `logprobs`

    def __post_init__(self) -> None:
        if (self.min_tokens or 0) > self.max_tokens:
            raise InputError(
                f"min_tokens is {shown(self.min_tokens)}, above max_tokens, {shown(self.max_tokens)}. "
                "Lower min_tokens or raise max_tokens."
            )
        require(all(self.stop_strings), "stop holds an empty string, which would match at once. Remove it.")
        require(
            not (self.guided_decoding and (self.ignore_eos or self.min_tokens)),
            "A constrained reply must be able to end when its grammar does. Remove ignore_eos and min_tokens.",
        )
        if self.draft_logits is not None:
            self.draft_logits = _draft_logits(self.draft_logits, len(self.draft_tokens or ()))

    def check(self, vocab_size: int) -> None:
        """Refuses token ids and draft logits that do not fit a vocabulary of this size."""
        for name, ids in (
            ("draft_tokens", self.draft_tokens),
            ("prediction", None if isinstance(self.prediction, str) else self.prediction),
            ("stop_token_ids", self.stop_token_ids),
            ("logit_bias", self.logit_bias),
            ("end_id", [self.end_id or 0]),
        ):
            require(
                max(ids or [0]) < vocab_size,
                f"{name} has ids outside 0 to {vocab_size - 1}. Take them from this model's tokenizer.",
            )
        if self.draft_tokens and self.draft_logits is not None:
            width = self.draft_logits.shape[1]
            require(width == vocab_size, f"draft_logits has {width} columns. Give one for each of {vocab_size} tokens.")
            require(
                self.draft_logits[range(len(self.draft_tokens)), self.draft_tokens].isfinite().all(),
                "draft_logits gives one of draft_tokens a probability of 0. "
                "Row i must be the one that token i was sampled from.",
            )

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    @property
    def effective_temperature(self) -> float:
        """Returns the temperature to sample at, which is 0 for every way of asking for greedy decoding."""
        unset = self.temperature is None and self.top_k is None and self.top_p is None and not self.min_p
        if unset or self.top_k == 1 or self.top_p == 0:
            return 0.0
        return 1.0 if self.temperature is None else self.temperature


def _draft_logits(values: Any, rows: int) -> torch.Tensor:
    """Returns the caller's draft logits as a float32 tensor [rows, V] on the CPU."""
    try:
        logits = torch.as_tensor(values, dtype=torch.float32, device="cpu").detach()
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"draft_logits is not a table of numbers ({first_line(error)}). Give a tensor.") from None
    require(
        logits.ndim == 2 and len(logits) == rows,
        f"draft_logits has the shape {list(logits.shape)}. Give one row for each of the {rows} draft_tokens.",
    )
    require((logits < math.inf).all(), "draft_logits holds NaN or +inf. Give numbers, or -inf to rule a token out.")
    return logits
