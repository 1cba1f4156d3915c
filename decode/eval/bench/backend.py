"""What the benchmark asks of a way of decoding."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from decode.core.sampling_params import SamplingParams
from decode.core.stats import SpecDecodeStats


@dataclass(kw_only=True)
class Reply:
    """Its times count from when its batch was handed in."""

    length: int  # in tokens
    first_token_seconds: float
    seconds: float
    text: str
    tokens: list[int] | None = None  # a server tells neither these nor its acceptance
    acceptance: SpecDecodeStats | None = None
    cached_tokens: int = 0  # of the prompt, which it did not have to read


class Backend(ABC):
    name: str

    @abstractmethod
    def generate(self, prompts: Sequence[list[int]], params: SamplingParams) -> list[Reply]:
        """Answers the prompts as one batch."""
