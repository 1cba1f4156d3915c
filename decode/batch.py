"""Holds the requests of one forward pass as tensors. A decode step reads only these, so it never waits for the host."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor

from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.core.staging import Staged, Stager, bucket_size, to_device
from decode.kv_cache.cache import PagedCache
from decode.kv_cache.page_pool import SPARE_PAGE
from decode.sampling.sampler import Sampler
from spec_kernels import AttentionMetadata

# A CUDA graph's page table covers this many tokens, times a power of two. Attention reads only the part in use.
MIN_PAGE_TABLE_TOKENS = 1024
MIN_STOP_IDS = 8  # With this width most requests share their graphs and compiled kernels, whatever ends them.


@dataclass
class Batch:
    requests: Sequence[Request]
    page_table: Tensor  # [B, P]
    page_size: int
    rows: Tensor  # [B]: each request's row in the drafters' tables
    context_lens: Tensor  # [B]: how many tokens are in the KV cache, which is also the position of the tree's root
    last_token_ids: Tensor  # [B]: the token after the context; in a decode step, the last one emitted
    remaining_tokens: Tensor  # [B]: how many tokens may still be emitted
    encoder_lens: Tensor  # [B]: how many of the first tokens are an encoder's input; 0 for a decoder-only model
    stop_ids: Tensor  # [B, S], padded with -1
    sampler: Sampler
    is_prefill: bool = False  # If true, the pass never runs in a graph, and may read its tensors on the host.
    for_graph: bool = False  # whether the batch is staged for a CUDA graph
    num_pad_rows: int = 0  # They follow `requests`. A step uses `is_real_row`, since one graph serves any count.
    # The model runner sets the rest, for a decode step.
    draft_size: int = 1  # the most nodes of each tree that will be verified, the root included
    min_node_probability: float = 0.0  # A drafter may stop where its next nodes would be less likely than this.
    needs_draft_probs: bool = False  # whether the verifier can use `Tree.draft_probs`
    draft_inputs: Staged = field(default_factory=Staged)  # what `Drafter.prepare_inputs` returned
    verifier_inputs: Staged = field(default_factory=Staged)  # what `Verifier.prepare_inputs` returned

    @classmethod
    def of(
        cls,
        requests: Sequence[Request],
        cache: PagedCache,
        new_tokens: int,
        stager: Stager,
        context_lens: Sequence[int] = (),  # By default they are the requests' `num_computed_tokens`.
        padding: Sequence[Request] = (),  # These fill the other rows of a graph.
        is_prefill: bool = False,
    ) -> "Batch":
        """Stages the requests, with a page table that covers `new_tokens` entries after each context."""
        all_requests = [*requests, *padding]
        context_lens = context_lens or [request.num_computed_tokens for request in all_requests]
        covered_tokens = max(context_lens) + new_tokens
        if stager.for_graph:
            covered_tokens = bucket_size(covered_tokens, MIN_PAGE_TABLE_TOKENS)
        stop_width = bucket_size(max(len(request.stop_ids) for request in all_requests), MIN_STOP_IDS)
        fields = [
            _flatten_padded([request.pages for request in all_requests], cache.pages_for(covered_tokens), SPARE_PAGE),
            [request.row for request in all_requests],
            context_lens,
            [request.tokens[length] for request, length in zip(all_requests, context_lens, strict=True)],
            [request.max_length - len(request.tokens) for request in all_requests],
            [request.encoder_len for request in all_requests],
            _flatten_padded([list(request.stop_ids) for request in all_requests], stop_width, -1),
        ]
        # All fields travel as one tensor, because making and sending a tensor costs far more than its numbers do.
        numbers = stager.send(torch.frombuffer(array("q", chain(*fields)), dtype=torch.int64))
        pages, rows, contexts, last_ids, remaining, encoder_lens, stop_ids = numbers.split_with_sizes(
            [len(values) for values in fields]
        )
        return cls(
            requests=requests,
            page_table=pages.view(len(all_requests), -1),
            page_size=cache.page_size,
            rows=rows,
            context_lens=contexts,
            last_token_ids=last_ids,
            remaining_tokens=remaining,
            encoder_lens=encoder_lens,
            stop_ids=stop_ids.view(len(all_requests), -1),
            sampler=Sampler(all_requests, stager),
            is_prefill=is_prefill,
            for_graph=stager.for_graph,
            num_pad_rows=len(padding),
        )

    @property
    def graph_key(self) -> Hashable:
        """Returns everything on the host that decides what a step does, beside the shapes that its stager sent."""
        # These two are slices of one staged tensor, whose length alone does not tell their shapes.
        slice_shapes = self.page_table.shape, self.stop_ids.shape
        staged_keys = self.sampler.graph_key, self.draft_inputs.graph_key, self.verifier_inputs.graph_key
        return slice_shapes, self.draft_size, staged_keys

    @property
    def is_real_row(self) -> Tensor:
        """Returns [B] bool, which is false for the rows of padding."""
        return self.page_table[:, 0] != SPARE_PAGE

    def metadata(self, offsets: Tensor, ancestors: Tensor | None) -> AttentionMetadata:
        """Describes new tokens that lie at `offsets` [B, N] from the root's position."""
        positions = self.context_lens[:, None] + offsets
        return AttentionMetadata.uniform(self.page_table, self.page_size, self.context_lens, positions, ancestors)

    def causal_metadata(self, new_tokens: int) -> AttentionMetadata:
        """Describes a run of new tokens that follows each context."""
        if new_tokens == 1:
            positions = self.context_lens[:, None]
            return AttentionMetadata.uniform(self.page_table, self.page_size, self.context_lens, positions)
        return self.metadata(torch.arange(new_tokens, device=self.context_lens.device), None)


def padding_request(row: int) -> Request:
    """Makes the request that pads a batch. It has no pages, so it writes to the spare one. No other may have `row`."""
    request = Request([0, 0], SamplingParams(max_tokens=1), None, set(), room=3)
    request.row = row
    # With no entry before its root, an encoder-decoder would attend to nothing, and fill the spare page with NaN.
    request.num_computed_tokens = 1
    request.encoder_len = 1
    return request


def token_window(
    requests: Sequence[Request], starts: Sequence[int], ends: Sequence[int], width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns each request's tokens [B, width + 1] from its start, and how many [B] of them a prefill computes.

    The extra token is there because a head pairs each hidden state with the token after it. After the end of a prompt
    that token has yet to be sampled, and -1 holds its place.
    """
    rows = [request.tokens[start : start + width + 1] for request, start in zip(requests, starts, strict=True)]
    tokens = to_device(_flatten_padded(rows, width + 1, -1), device)
    lengths = [min(width, end - start) for start, end in zip(starts, ends, strict=True)]
    return tokens.view(len(rows), width + 1), to_device(lengths, device)


def _flatten_padded(rows: Sequence[Sequence[int]], width: int, fill: int) -> list[int]:
    """Joins the rows into one list, each of them cut or padded to `width`."""
    flat: list[int] = []
    for row in rows:
        flat += row[:width]
        flat += [fill] * (width - len(row))
    return flat
