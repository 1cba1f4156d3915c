"""A step that the device has been given, and whose results the host has not read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.request import Logprob, Request
from decode.core.staging import AsyncCopy
from decode.core.tree import Tree
from decode.verify.base import Logprobs, VerifyOutput


@dataclass
class Outcome:
    request: Request
    tokens: list[int]
    logprobs: list[dict[int, Logprob]] | None
    drafted: int  # how many draft tokens were verified
    ranks: list[int]  # of the accepted nodes in their tree, the likeliest first
    broken: bool  # whether the target's logits after `tokens` were not finite


@dataclass
class StepResults:
    """All that the host needs of a step, while it is still on the device."""

    # [B, 2 + 2 * most_tokens]: how many tokens were emitted and drafted, the tokens, and their nodes' ranks.
    # [B, 1] for a lone root, of which only the token is news.
    table: Tensor
    top_logits: Tensor  # as in `VerifyOutput`
    logprobs: Logprobs | None
    most_tokens: int

    @classmethod
    def of(cls, tree: Tree, verified: VerifyOutput) -> "StepResults":
        assert verified.top_logits is not None
        if tree.size == 1:
            return cls(verified.tokens, verified.top_logits, verified.logprobs, 1)
        emitted, drafted = verified.lengths[:, None], tree.valid[:, 1:].sum(1, keepdim=True)
        table = torch.cat([emitted, drafted, verified.tokens, tree.ranks.gather(1, verified.paths)], dim=1)
        return cls(table, verified.top_logits, verified.logprobs, tree.max_depth + 1)


class PendingStep:
    def __init__(self, batch: Batch, results: StepResults, span: AsyncCopy, captured: bool) -> None:
        """Sends for the results at once, for the next replay of any graph may overwrite it."""
        self.requests, self.draft_size, self.most_tokens = batch.requests, batch.draft_size, results.most_tokens
        self.span = span.end(results.table, results.top_logits, *(results.logprobs or ()))
        self.captured = captured

    def wait(self) -> tuple[float, list[Outcome]]:
        """Waits for the step. Its seconds, and what it did for each request."""
        seconds, (rows, top_logits, *logprobs) = self.span.wait()
        outcomes, split = [], self.most_tokens
        # Blank rows come last, and are left out.
        for request, row, tops, each in zip(self.requests, rows, top_logits, by_request(logprobs), strict=False):
            length, drafted, *rest = row if len(row) > 1 else (1, 0, *row, 0)
            valid = next((n for n in range(length) if not math.isfinite(tops[n])), length)
            ranks = rest[split : split + length]
            outcomes.append(Outcome(request, rest[:valid], each, drafted, ranks, broken=valid < length))
        return seconds, outcomes


def by_request(logprobs: list[list]) -> Iterator[list[dict[int, Logprob]] | None]:
    """From the lists of a verdict's `Logprobs`. Without any, None for every request."""
    while not logprobs:
        yield None
    for places in zip(*logprobs, strict=True):
        yield [
            {token: Logprob(value, rank) for token, value, rank in zip(*place, strict=True)}
            for place in zip(*places, strict=True)
        ]
