"""The requests of one step, as tensors. A step only reads these, so it never waits for the host."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.core.staging import doubled_to, to_device
from decode.kv_cache.cache import PagedCache
from decode.kv_cache.page_pool import SPARE_PAGE
from decode.sampling.sampler import Sampler
from spec_kernels import Layout

# A graph's page table covers this many tokens, times a power of two. The attention kernel reads only what is in use.
SHORTEST_TABLE = 1024
FEWEST_STOPS = 8  # so that most requests share their graphs and compiled kernels, whatever ends them


def padded(rows: Sequence[Sequence[int]], width: int, fill: int, device: torch.device) -> Tensor:
    """[len(rows), width] int64; longer rows are cut."""
    return to_device(_joined(rows, width, fill), device).view(len(rows), width)


def _joined(rows: Sequence[Sequence[int]], width: int, fill: int) -> list[int]:
    joined: list[int] = []
    for row in rows:
        joined += row[:width]
        joined += [fill] * (width - len(row))
    return joined


def blank_request(row: int) -> Request:
    """Pads a batch. It has no pages, so it writes to the spare one, and `row` is one that no request is given."""
    request = Request([0, 0], SamplingParams(max_tokens=1), None, set(), room=3)
    # With no entry before its root, an encoder-decoder would attend to nothing, and fill the spare page with NaN.
    request.row, request.cached, request.encoded = row, 1, 1
    return request


@dataclass
class Batch:
    requests: Sequence[Request]
    page_table: Tensor  # [B, P]
    page_size: int
    rows: Tensor  # [B]: each request's row in the drafters' tables
    context: Tensor  # [B]: how many tokens have KV, which is also the root's position
    roots: Tensor  # [B]: the token after the context; in a step, the last one emitted
    budgets: Tensor  # [B]: how many tokens may still be emitted
    encoded: Tensor  # [B]: how many of the context's first tokens an encoder read
    stop_ids: Tensor  # [B, S], padded with -1
    sampler: Sampler
    draft_size: int = 1  # the most nodes that will be verified of each tree, the root included
    least_chance: float = 0.0  # above 0, a drafter may stop where its next nodes would be less likely than this
    needs_proposals: bool = False  # whether the rule can use `Tree.proposals`
    steady: bool = False  # whether it is staged for a graph, so that shapes should stay the same from step to step
    blanks: int = 0  # rows of padding after `requests`. Inside a step use `real`, since one graph serves any count

    @classmethod
    def of(
        cls,
        requests: Sequence[Request],
        cache: PagedCache,
        new: int,
        device: torch.device,
        contexts: Sequence[int] = (),  # by default, all that each has cached
        blanks: Sequence[Request] | None = None,  # for a graph: what fills its other rows
    ) -> "Batch":
        """With a page table that covers `new` entries after each context."""
        real, requests = requests, [*requests, *(blanks or ())]
        contexts = contexts or [request.cached for request in requests]
        reach = max(contexts) + new
        width = cache.pages_for(reach if blanks is None else doubled_to(reach, SHORTEST_TABLE))
        stops = doubled_to(max(len(r.stop_ids) for r in requests), FEWEST_STOPS)
        fields = [
            _joined([r.pages for r in requests], width, SPARE_PAGE),
            [r.row for r in requests],
            contexts,
            [r.tokens[context] for r, context in zip(requests, contexts, strict=True)],
            [r.max_length - len(r.tokens) for r in requests],
            [r.encoded for r in requests],
            _joined([list(r.stop_ids) for r in requests], stops, -1),
        ]
        # One tensor, cut up on the device: to make or send one costs far more than its numbers do.
        numbers = to_device(torch.frombuffer(array("q", chain(*fields)), dtype=torch.int64), device)
        pages, rows, context, roots, budgets, encoded, stop_ids = numbers.split_with_sizes(list(map(len, fields)))
        return cls(
            real,
            pages.view(len(requests), -1),
            cache.page_size,
            rows,
            context,
            roots,
            budgets,
            encoded,
            stop_ids.view(len(requests), -1),
            Sampler(requests, device),
            steady=blanks is not None,
            blanks=len(blanks or ()),
        )

    @property
    def real(self) -> Tensor:
        """[B] bool: the rows that are not blank."""
        return self.page_table[:, 0] != SPARE_PAGE

    def layout(self, offsets: Tensor, ancestors: Tensor | None) -> Layout:
        """For new tokens at `offsets` [B, N] from the root's position."""
        positions = self.context[:, None] + offsets
        return Layout(self.page_table, self.page_size, self.context, positions, ancestors)

    def causal_layout(self, new: int) -> Layout:
        if new == 1:
            return Layout(self.page_table, self.page_size, self.context, self.context[:, None])
        return self.layout(torch.arange(new, device=self.context.device), None)
