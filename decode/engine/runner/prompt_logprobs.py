"""Computes the logprobs of prompts' own tokens, from the rows of a step's chunks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from decode.core.request import Request
from decode.core.staging import int_vector
from decode.engine.token_budget import ScheduledStep
from decode.verify.base import Logprobs

ROWS_AT_ONCE = 128  # The logits of a whole step's chunks could take gigabytes.


@dataclass(frozen=True)
class PromptLogprobsPlan:
    rows: Tensor  # [P]: rows of the pass, in the order of `unscored_positions`
    num_logprobs: int  # the most top logprobs that any request wants

    @classmethod
    def of(cls, step: ScheduledStep) -> "PromptLogprobsPlan | None":
        """Returns None if the step has no prompt whose logprobs are wanted."""
        unscored = unscored_positions(step)
        rows: list[int] = []
        first_row = 0
        for request, length in step.chunks.items():
            rows += [first_row + position - request.num_computed_tokens for position in unscored.get(request, ())]
            first_row += length
        if not rows:
            return None
        return cls(int_vector(rows), max(request.params.prompt_logprobs or 0 for request in unscored))

    def compute(self, logits_of: Callable[[Tensor], Tensor], final_states: Tensor, next_tokens: Tensor) -> Logprobs:
        """Takes the pass's final states and the token after each row of its chunks. Each result is [P, 1 + top]."""
        parts = [
            Logprobs.of(logits_of(final_states[rows]), next_tokens[rows], self.num_logprobs)
            for rows in self.rows.split(ROWS_AT_ONCE)
        ]
        return Logprobs(*map(torch.cat, zip(*parts, strict=True)))


def unscored_positions(step: ScheduledStep) -> dict[Request, range]:
    """Returns the positions in each chunk whose logprobs are wanted. A preempted request's chunk may hold its reply."""
    return {
        request: range(request.num_computed_tokens, min(request.num_computed_tokens + length, request.prompt_length))
        for request, length in step.chunks.items()
        if request.lacks_prompt_logprobs
    }
