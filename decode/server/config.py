"""The server's settings."""

from dataclasses import dataclass, field

from decode.cli.args import MAX_LOGPROB_TOKENS
from decode.constants import DRAIN_SECONDS, KEY_VARIABLE, MAX_BODY_BYTES, MAX_QUEUE
from spec_common.errors import require


@dataclass
class Settings:
    served_model_name: str
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = MAX_BODY_BYTES
    max_queue: int = MAX_QUEUE
    drain_seconds: float = DRAIN_SECONDS
    max_logprob_tokens: int = MAX_LOGPROB_TOKENS

    def __post_init__(self) -> None:
        require(self.served_model_name, "--served-model-name is empty. Give a name, or drop the flag.")
        require(
            self.api_key is None or (self.api_key and all("!" <= character <= "~" for character in self.api_key)),
            f"The key in --api-key or {KEY_VARIABLE} is empty, or has spaces or characters beyond ASCII. Set another.",
        )
        require(self.max_body_bytes > 0, f"--max-body-bytes is {self.max_body_bytes}. Set it above 0.")
        require(self.max_queue >= 0, f"--max-queue is {self.max_queue}. Set it to 0 or more.")
        require(self.max_logprob_tokens > 0, f"--max-logprob-tokens is {self.max_logprob_tokens}. Set it above 0.")
        require(0 <= self.drain_seconds <= 86400, f"--drain-seconds is {self.drain_seconds}. Set it from 0 to 86400.")
