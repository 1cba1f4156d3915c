"""Holds the requests of one forward pass as tensors on the device. A step reads only these, and no `Request`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decode.core.packing import Packing
from decode.kv_cache.page_pool import SPARE_PAGE
from decode.sampling.sampler import Sampler
from spec_kernels import AttentionMetadata


@dataclass
class BatchRows:
    """Holds what a model needs to know of its requests, beside the attention metadata."""

    rows: Tensor  # [B]: each request's row in the page table, and in every other table that outlives a step
    encoder_lens: Tensor  # [B]: how many of the first tokens are an encoder's input; 0 for a decoder-only model


@dataclass
class Batch(BatchRows):
    page_table: Tensor  # [B, P]
    page_size: int
    context_lens: Tensor  # [B]: how many tokens are in the KV cache, which is also the position of the tree's root
    last_token_ids: Tensor  # [B]: the token after the context; in a decode step, the last one emitted

    @property
    def is_real_row(self) -> Tensor:
        """Returns [B] bool, which is false for the rows that pad a graph or warm the engine up."""
        return self.page_table[:, 0] != SPARE_PAGE

    def metadata(self, offsets: Tensor, ancestors: Tensor | None) -> AttentionMetadata:
        """Describes as many new tokens for each request, which lie at `offsets` [B, N] from the root's position."""
        positions = self.context_lens[:, None] + offsets
        return AttentionMetadata.uniform(self.page_table, self.page_size, self.context_lens, positions, ancestors)

    def causal_metadata(self, new_tokens: int) -> AttentionMetadata:
        """Describes a run of `new_tokens` after each context."""
        return self.metadata(torch.arange(new_tokens, device=self.context_lens.device), None)

    def packed_metadata(self, runs: Packing) -> AttentionMetadata:
        """Describes a run of new tokens after each context, each with a length of its own."""
        positions = runs.repeat(self.context_lens) + runs.offsets
        return AttentionMetadata(self.page_table, self.page_size, self.context_lens, runs.starts, positions, runs.width)


@dataclass
class DraftBatch(Batch):
    """Holds the requests that a drafter proposes for."""

    sampler: Sampler
    draft_size: int  # the most nodes of each tree that can be verified, the root included
    min_node_probability: float = 0.0  # A drafter may stop where its next nodes would be less likely than this.
    needs_draft_probs: bool = False  # whether the verifier can use `Tree.draft_probs`
    draft_inputs: Any = None  # what `Drafter.prepare_inputs` returned


@dataclass
class VerifyBatch(Batch):
    """Holds every request of a step. For one that is being prefilled, the root is the last token of its chunk."""

    sampler: Sampler
    max_lengths: Tensor  # [B]: the length at which each request ends
    stop_ids: Tensor  # [B, S], padded with -1
    verifier_inputs: Any = None  # what `Verifier.prepare_inputs` returned

    @property
    def remaining_tokens(self) -> Tensor:
        """Returns [B]: how many tokens may still be emitted. With overlap, a request that has ended takes one more."""
        return (self.max_lengths - self.context_lens - 1).clamp(min=1)
