"""Brings a decode step's results from the device to the host."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.request import Logprob, Request
from decode.core.staging import AsyncCopy
from decode.core.tree import Tree
from decode.verify.base import Logprobs, VerifyOutput

TokenLogprobs = list[dict[int, Logprob]]  # for each emitted token: its own logprob, and those of the likeliest tokens


@dataclass
class RequestStepOutput:
    """What one step did for one request."""

    request: Request
    tokens: list[int]
    logprobs: TokenLogprobs | None
    num_draft_tokens: int  # how many were verified
    ranks: list[int]  # of the accepted nodes in their tree, where the likeliest node has rank 0
    has_non_finite_logits: bool  # whether the target's logits after `tokens` were not finite


@dataclass
class StepResults:
    """All that the host needs of a step, while it is still on the device."""

    # A row is [number emitted, number drafted, `max_tokens` tokens, `max_tokens` ranks]. Without a draft it is [token].
    table: Tensor
    top_logits: Tensor  # as in `VerifyOutput`
    logprobs: Logprobs | None
    max_tokens: int  # the most that a request can have emitted

    @classmethod
    def of(cls, tree: Tree, verified: VerifyOutput) -> "StepResults":
        assert verified.top_logits is not None
        if tree.size == 1:
            return cls(verified.tokens, verified.top_logits, verified.logprobs, max_tokens=1)
        num_drafted = tree.valid[:, 1:].sum(1, keepdim=True)
        ranks = tree.ranks.gather(1, verified.paths)
        table = torch.cat([verified.lengths[:, None], num_drafted, verified.tokens, ranks], dim=1)
        return cls(table, verified.top_logits, verified.logprobs, max_tokens=tree.max_depth + 1)


class PendingStep:
    """A step that the device has been given, and whose results the host has not read."""

    def __init__(self, batch: Batch, results: StepResults, timer: AsyncCopy, was_captured: bool) -> None:
        """Starts the copy to the host at once, because the next replay of any graph may overwrite the results."""
        self.requests = batch.requests
        self.draft_size = batch.draft_size
        self.max_tokens = results.max_tokens
        self.was_captured = was_captured
        self.copy = timer.end(results.table, results.top_logits, *(results.logprobs or ()))

    def wait(self) -> tuple[float, list[RequestStepOutput]]:
        """Waits for the step, and returns its seconds and each request's output. Rows of padding are left out."""
        seconds, (rows, top_logits, *logprobs) = self.copy.wait()
        outputs = []
        for index, request in enumerate(self.requests):
            row = rows[index]
            if len(row) == 1:
                num_emitted, num_drafted, tokens, ranks = 1, 0, row, [0]
            else:
                num_emitted, num_drafted = row[:2]
                tokens = row[2 : 2 + num_emitted]
                ranks = row[2 + self.max_tokens :][:num_emitted]
            num_valid = next((n for n in range(num_emitted) if not math.isfinite(top_logits[index][n])), num_emitted)
            output = RequestStepOutput(
                request,
                tokens[:num_valid],
                logprobs_of_row(logprobs, index),
                num_drafted,
                ranks,
                has_non_finite_logits=num_valid < num_emitted,
            )
            outputs.append(output)
        return seconds, outputs


def logprobs_of_row(logprobs: list[list], row: int) -> TokenLogprobs | None:
    """Picks one request out of the three lists of a `Logprobs`. Returns None if the step computed no logprobs."""
    if not logprobs:
        return None
    token_ids, values, ranks = (field[row] for field in logprobs)
    return [
        {token: Logprob(value, rank) for token, value, rank in zip(*position, strict=True)}
        for position in zip(token_ids, values, ranks, strict=True)
    ]
