"""What a caller asks of one reply. Whatever passes here cannot fail a step, which other requests share."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch

from spec_common.errors import InputError, first_line, require

MAX_LOGPROBS = 20
WHOLE_NUMBERS = {
    "max_tokens": (1, math.inf),
    "min_tokens": (0, math.inf),
    "top_k": (0, math.inf),
    "seed": (-math.inf, math.inf),
    "n": (1, 1024),
    "logprobs": (0, MAX_LOGPROBS),
    "end_id": (0, math.inf),
    "pad_id": (-math.inf, math.inf),
}
REAL_NUMBERS = {
    "temperature": (0, 1000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
SWITCHES = ("ignore_eos", "include_stop_str_in_output", "add_special_tokens", "skip_special_tokens")
# Every request of a batch is padded to the longest such list, in every step.
MAX_STOP_IDS, MAX_BIASES = 256, 1024


@dataclass
class SamplingParams:
    """Greedy unless `temperature`, `top_k`, `top_p` or `min_p` is set.

    One seed gives one text with any drafter, except where rounding flips a near-tie, as is common in half precision.
    The logits go through the bias, the penalties, `min_tokens`, the temperature, top-k, top-p and min-p, in that order.
    """

    max_tokens: int = 32
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    n: int = 1  # replies to the prompt; `LLM` makes a request of each
    logprobs: int | None = None  # report each token's, and those of this many of the likeliest, from the raw logits
    draft_tokens: Sequence[int] | None = None  # the caller's guess at how the reply begins
    draft_logits: Any = None  # [len(draft_tokens), V]: the distributions from which it sampled them
    min_p: float | None = None  # drops tokens less likely than this share of the likeliest
    min_tokens: int | None = None  # none of the reply's first so many tokens is a stop id, or ends a stop string
    end_id: int | None = None  # in place of the model's EOS ids
    pad_id: int | None = None  # has no meaning here, since no reply is padded
    repetition_penalty: float | None = None  # scales the logits of the prompt's and reply's tokens, as transformers
    presence_penalty: float | None = None  # taken off the logit of each token in the reply, as OpenAI
    frequency_penalty: float | None = None  # the same, for each time that it occurs
    logit_bias: dict[int, float] | None = None  # added to the logits of these tokens

    def __post_init__(self) -> None:
        for kind, ranges in ((int, WHOLE_NUMBERS), (float, REAL_NUMBERS)):
            for name, bounds in ranges.items():
                if (value := getattr(self, name)) is not None or name in ("max_tokens", "n"):
                    setattr(self, name, number(name, value, kind, *bounds))
        for name in SWITCHES:
            value = getattr(self, name)
            require(isinstance(value, bool), f"{name} is {shown(value)}. Set it to True or False.")
        require(
            (self.min_tokens or 0) <= self.max_tokens,
            f"min_tokens is {shown(self.min_tokens)}, above max_tokens, {shown(self.max_tokens)}. Change either.",
        )
        require(
            isinstance(self.stop, Sequence | None) and all(isinstance(stop, str) for stop in self.stop_strings),
            f"stop is {shown(self.stop)}. Give a string, or a list of strings.",
        )
        require(all(self.stop_strings), "stop holds an empty string, which would match at once. Remove it.")
        if self.stop_token_ids is not None:
            self.stop_token_ids = _ids("stop_token_ids", self.stop_token_ids, MAX_STOP_IDS)
        if self.draft_tokens is not None:
            self.draft_tokens = _ids("draft_tokens", self.draft_tokens)
        if self.draft_logits is not None:
            self.draft_logits = _draft_logits(self.draft_logits, len(self.draft_tokens or ()))
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)

    def check(self, vocab_size: int) -> None:
        """Refuses what this model cannot honour."""
        for name, ids in (
            ("draft_tokens", self.draft_tokens),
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
                "draft_logits gives one of draft_tokens no chance. Row i must be the one that token i was drawn from.",
            )

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    @property
    def effective_temperature(self) -> float:
        """0 for every spelling of greedy."""
        unset = (self.temperature, self.top_k, self.top_p) == (None,) * 3 and not self.min_p
        if unset or self.top_k == 1 or self.top_p == 0:
            return 0.0
        return 1.0 if self.temperature is None else self.temperature


def number(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> Any:
    """`value` as a plain int or float, if it is one from `low` to `high`. NaN is not."""
    is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if is_number and low <= value <= high:
        return kind(value)
    bounds = f" from {low}" * (low > -math.inf) + f" to {high}" * (high < math.inf)
    raise InputError(f"{name} is {shown(value)}. Set it to a {'whole ' * (kind is int)}number{bounds}.")


def _ids(name: str, ids: Any, most: float = math.inf) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    require(isinstance(ids, list | tuple | set | range), f"{name} is {shown(ids)}. Give a list of token ids.")
    require(len(ids) <= most, f"{name} has {len(ids)} ids. Give at most {most}.")
    return [number(f"An id in {name}", token, int, 0) for token in ids]


def _biases(biases: Any) -> dict[int, float]:
    require(isinstance(biases, Mapping), f"logit_bias is {shown(biases)}. Give a dict from token ids to numbers.")
    values = (number("A value in logit_bias", bias, float, -100, 100) for bias in biases.values())
    return dict(zip(_ids("logit_bias", list(biases), MAX_BIASES), values, strict=True))


def _draft_logits(values: Any, rows: int) -> torch.Tensor:
    try:
        logits = torch.as_tensor(values, dtype=torch.float32, device="cpu").detach()
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"draft_logits is no table of numbers ({first_line(error)}). Give a tensor.") from None
    require(
        logits.ndim == 2 and len(logits) == rows,
        f"draft_logits has the shape {list(logits.shape)}. Give one row for each of the {rows} draft_tokens.",
    )
    require((logits < math.inf).all(), "draft_logits holds NaN or +inf. Give numbers, or -inf to rule a token out.")
    return logits


def shown(value: Any) -> str:
    """Returns a value's repr, cut short enough to quote in a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an int of thousands of digits
        return "too long to print"
