"""A step that the device has been given, and whose results the host has not read."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from decode.batch import Batch
from decode.request import Logprob, Request
from decode.rules.base import Verdict
from decode.transfer import Span, to_device
from decode.tree import Tree


@dataclass
class Outcome:
    request: Request
    tokens: list[int]
    logprobs: list[dict[int, Logprob]] | None
    drafted: int  # how many draft tokens were verified
    ranks: list[int]  # of the accepted nodes in their tree, the likeliest first


class Flight:
    def __init__(self, batch: Batch, tree: Tree, verdict: Verdict, span: Span) -> None:
        self.requests, self.draft_size, self.verdict = batch.requests, batch.draft_size, verdict
        self.most_tokens = tree.max_depth + 1
        counts = torch.stack([verdict.lengths, tree.valid.sum(1) - 1], dim=1)
        ranks = tree.ranks.gather(1, verdict.paths)
        self.span = span.end(torch.cat([counts, verdict.tokens, ranks], dim=1), *(verdict.logprobs or ()))

    def forward(self, batch: Batch) -> None:
        """Moves a batch that was staged without this step's results on past them, on the device."""
        places = {request: place for place, request in enumerate(self.requests)}
        index = to_device([places.get(request, -1) for request in batch.requests], batch.context.device)
        lengths = F.pad(self.verdict.lengths, (0, 1))[index]
        last = self.verdict.tokens.gather(1, self.verdict.lengths[:, None] - 1)[:, 0]
        batch.context, batch.roots = batch.context + lengths, torch.where(index < 0, batch.roots, last[index])
        # A request that this step ends takes one more, whose tokens are dropped.
        batch.budgets = (batch.budgets - lengths).clamp(min=1)

    def land(self) -> tuple[float, list[Outcome]]:
        """Waits for the step. Its seconds, and what it did for each request."""
        seconds, (rows, *logprobs) = self.span.wait()
        outcomes, split = [], self.most_tokens
        for request, (length, drafted, *rest), each in zip(self.requests, rows, by_request(logprobs), strict=False):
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
