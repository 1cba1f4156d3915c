"""A step that the device has been given, and whose results the host has not read."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from decode.batch import Batch
from decode.request import Logprob, Request
from decode.rules.base import Logprobs, Verdict
from decode.transfer import Span
from decode.tree import Tree


@dataclass
class Outcome:
    request: Request
    tokens: list[int]
    logprobs: list[dict[int, Logprob]] | None
    drafted: int  # how many draft tokens were verified
    ranks: list[int]  # of the accepted nodes in their tree, the likeliest first


@dataclass
class StepResults:
    """All that the host needs of a step, while it is still on the device."""

    # [B, 2 + 2 * most_tokens]: how many tokens were emitted and drafted, the tokens, and their nodes' ranks.
    # [B, 1] for a lone root, of which only the token is news.
    table: Tensor
    logprobs: Logprobs | None
    most_tokens: int

    @classmethod
    def of(cls, tree: Tree, verdict: Verdict) -> "StepResults":
        if tree.size == 1:
            return cls(verdict.tokens, verdict.logprobs, 1)
        emitted, drafted = verdict.lengths[:, None], tree.valid[:, 1:].sum(1, keepdim=True)
        table = torch.cat([emitted, drafted, verdict.tokens, tree.ranks.gather(1, verdict.paths)], dim=1)
        return cls(table, verdict.logprobs, tree.max_depth + 1)


class Flight:
    def __init__(self, batch: Batch, results: StepResults, span: Span, captured: bool) -> None:
        """Sends for the results at once, for the next replay of any graph may overwrite it."""
        self.requests, self.draft_size, self.most_tokens = batch.requests, batch.draft_size, results.most_tokens
        self.span, self.captured = span.end(results.table, *(results.logprobs or ())), captured

    def land(self) -> tuple[float, list[Outcome]]:
        """Waits for the step. Its seconds, and what it did for each request."""
        seconds, (rows, *logprobs) = self.span.wait()
        outcomes, split = [], self.most_tokens
        for request, row, each in zip(self.requests, rows, by_request(logprobs), strict=False):  # blank rows come last
            length, drafted, *rest = row if len(row) > 1 else (1, 0, *row, 0)
            outcomes.append(Outcome(request, rest[:length], each, drafted, rest[split : split + length]))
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
