"""Holds and validates the server's settings."""

import re
from dataclasses import dataclass, field
from typing import Any

from decode.constants import DRAIN_SECONDS, KEY_VARIABLE, MAX_BODY_BYTES, MAX_LOGPROB_TOKENS, MAX_QUEUE
from spec_common.errors import require

MAX_DRAIN_SECONDS = 86400


@dataclass
class Settings:
    """Holds the flags of `serve` that concern HTTP. Each field has its flag's name."""

    served_model_name: str
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = MAX_BODY_BYTES
    max_queue: int = MAX_QUEUE
    drain_seconds: float = DRAIN_SECONDS
    max_logprob_tokens: int = MAX_LOGPROB_TOKENS
    response_template: str | dict[str, Any] | None = None  # a name, or what the flag's file holds

    def __post_init__(self) -> None:
        require(self.served_model_name, "--served-model-name is empty. Give a name, or drop the flag.")
        require(
            self.api_key is None or re.fullmatch("[!-~]+", self.api_key),
            f"The key in --api-key or {KEY_VARIABLE} is empty, or has spaces or non-ASCII characters. Choose another.",
        )
        require(self.max_body_bytes > 0, f"--max-body-bytes is {self.max_body_bytes}. Set it above 0.")
        require(self.max_queue >= 0, f"--max-queue is {self.max_queue}. Set it to 0 or more.")
        require(self.max_logprob_tokens > 0, f"--max-logprob-tokens is {self.max_logprob_tokens}. Set it above 0.")
        require(
            0 <= self.drain_seconds <= MAX_DRAIN_SECONDS,
            f"--drain-seconds is {self.drain_seconds}. Set it from 0 to {MAX_DRAIN_SECONDS}.",
        )
