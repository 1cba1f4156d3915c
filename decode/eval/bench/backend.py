"""Defines the interface through which the benchmark generates with an engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from decode.core.sampling_params import SamplingParams
from decode.core.stats import SpecDecodeStats


@dataclass(kw_only=True)
class Reply:
    """Holds one generated reply. Its times are measured from when its batch was submitted."""

    length: int  # in tokens
    first_token_seconds: float
    seconds: float
    text: str
    tokens: list[int] | None = None  # A server reports neither these nor the acceptance.
    acceptance: SpecDecodeStats | None = None
    cached_tokens: int = 0  # the prompt tokens that came from a prefix cache


class Backend(ABC):
    """Generates the replies for one row of the report."""

    name: str

    @abstractmethod
    def generate(self, prompts: Sequence[list[int]], params: SamplingParams) -> list[Reply]:
        """Generates a reply to each prompt, as one batch."""
