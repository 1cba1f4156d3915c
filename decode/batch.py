"""The requests of one step, as tensors. A step only reads these, so it never waits for the host."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.core.staging import bucket_size, to_device
from decode.kv_cache.cache import PagedCache
from decode.kv_cache.page_pool import SPARE_PAGE
from decode.sampling.sampler import Sampler
from spec_kernels import AttentionMetadata

# A graph's page table covers this many tokens, times a power of two. The attention kernel reads only what is in use.
MIN_PAGE_TABLE_TOKENS = 1024
MIN_STOP_IDS = 8  # so that most requests share their graphs and compiled kernels, whatever ends them


def padded(rows: Sequence[Sequence[int]], width: int, fill: int, device: torch.device) -> Tensor:
    """[len(rows), width] int64; longer rows are cut."""
    return to_device(_joined(rows, width, fill), device).view(len(rows), width)


def _joined(rows: Sequence[Sequence[int]], width: int, fill: int) -> list[int]:
    joined: list[int] = []
    for row in rows:
        joined += row[:width]
        joined += [fill] * (width - len(row))
    return joined


def padding_request(row: int) -> Request:
    """Pads a batch. It has no pages, so it writes to the spare one, and `row` is one that no request is given."""
    request = Request([0, 0], SamplingParams(max_tokens=1), None, set(), room=3)
    # With no entry before its root, an encoder-decoder would attend to nothing, and fill the spare page with NaN.
    request.row, request.num_computed_tokens, request.encoder_len = row, 1, 1
    return request


@dataclass
class Batch:
    requests: Sequence[Request]
    page_table: Tensor  # [B, P]
    page_size: int
    rows: Tensor  # [B]: each request's row in the drafters' tables
    context_lens: Tensor  # [B]: how many tokens have KV, which is also the root's position
    last_token_ids: Tensor  # [B]: the token after the context; in a step, the last one emitted
    remaining_tokens: Tensor  # [B]: how many tokens may still be emitted
    encoder_len: Tensor  # [B]: how many of the context's first tokens an encoder read
    stop_ids: Tensor  # [B, S], padded with -1
    sampler: Sampler
    draft_size: int = 1  # the most nodes that will be verified of each tree, the root included
    min_node_probability: float = 0.0  # above 0, a drafter may stop where its next nodes would be less likely than this
    needs_draft_probs: bool = False  # whether the rule can use `Tree.draft_probs`
    for_graph: bool = False  # whether it is staged for a graph, so that shapes should stay the same from step to step
    num_pad_rows: int = (
        0  # rows of padding after `requests`. Inside a step use `real`, since one graph serves any count
    )

    @classmethod
    def of(
        cls,
        requests: Sequence[Request],
        cache: PagedCache,
        new: int,
        device: torch.device,
        contexts: Sequence[int] = (),  # by default, all that each has cached
        num_pad_rows: Sequence[Request] | None = None,  # for a graph: what fills its other rows
    ) -> "Batch":
        """With a page table that covers `new` entries after each context."""
        real, requests = requests, [*requests, *(num_pad_rows or ())]
        contexts = contexts or [request.num_computed_tokens for request in requests]
        reach = max(contexts) + new
        width = cache.pages_for(reach if num_pad_rows is None else bucket_size(reach, MIN_PAGE_TABLE_TOKENS))
        stops = bucket_size(max(len(r.stop_ids) for r in requests), MIN_STOP_IDS)
        fields = [
            _joined([r.pages for r in requests], width, SPARE_PAGE),
            [r.row for r in requests],
            contexts,
            [r.tokens[context] for r, context in zip(requests, contexts, strict=True)],
            [r.max_length - len(r.tokens) for r in requests],
            [r.encoder_len for r in requests],
            _joined([list(r.stop_ids) for r in requests], stops, -1),
        ]
        # One tensor, cut up on the device: to make or send one costs far more than its numbers do.
        numbers = to_device(torch.frombuffer(array("q", chain(*fields)), dtype=torch.int64), device)
        pages, rows, context, roots, remaining_tokens, encoder_len, stop_ids = numbers.split_with_sizes(
            list(map(len, fields))
        )
        return cls(
            real,
            pages.view(len(requests), -1),
            cache.page_size,
            rows,
            context,
            roots,
            remaining_tokens,
            encoder_len,
            stop_ids.view(len(requests), -1),
            Sampler(requests, device),
            for_graph=num_pad_rows is not None,
            num_pad_rows=len(num_pad_rows or ()),
        )

    @property
    def is_real_row(self) -> Tensor:
        """[B] bool: the rows that are not blank."""
        return self.page_table[:, 0] != SPARE_PAGE

    def metadata(self, offsets: Tensor, ancestors: Tensor | None) -> AttentionMetadata:
        """For new tokens at `offsets` [B, N] from the root's position."""
        positions = self.context_lens[:, None] + offsets
        return AttentionMetadata(self.page_table, self.page_size, self.context_lens, positions, ancestors)

    def causal_metadata(self, new: int) -> AttentionMetadata:
        if new == 1:
            return AttentionMetadata(self.page_table, self.page_size, self.context_lens, self.context_lens[:, None])
        return self.metadata(torch.arange(new, device=self.context_lens.device), None)
