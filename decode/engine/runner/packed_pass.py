"""Lays out the target's pass as packed rows: the chunks of the prompts, and then the nodes of each request's tree.

A request that is being prefilled has a tree too. It is only a root, which is the last row of its chunk.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.batch import Batch, BatchRows
from decode.core.packing import Packing
from decode.core.tree import Tree
from decode.drafters.base import Committed
from decode.engine.runner.step_plan import TokenRuns
from heads.spec import HiddenStates
from spec_kernels import AttentionMetadata
from spec_kernels.inference.recurrent.metadata import AcceptedPaths


@dataclass
class TargetInputs(BatchRows):
    """Holds all that the target's pass takes, beside the page table. The names are those of `AttentionMetadata`."""

    context_lens: Tensor  # [B]
    query_starts: Tensor  # [B + 1]
    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    ancestors: Tensor | None  # [T, M]
    max_query_len: int
    max_context: int | None  # as in `RequestTable`

    @classmethod
    def empty(cls, mask_width: int, device: torch.device) -> "TargetInputs":
        """Returns a pass without requests."""
        none = torch.zeros(0, dtype=torch.int64, device=device)
        ancestors = None if mask_width == 1 else none.new_zeros((0, mask_width), dtype=torch.bool)
        return cls(none, none, none, none.new_zeros(1), none, none, ancestors, 0, None)

    def metadata(self, page_table: Tensor, page_size: int) -> AttentionMetadata:
        rows = self.query_starts, self.positions, self.max_query_len, self.ancestors
        return AttentionMetadata(page_table, page_size, self.context_lens, *rows)

    def padded(self, num_rows: int, batch_size: int, padding_row: int) -> "TargetInputs":
        """Returns the same pass with more rows and more requests. The added requests have no rows."""
        more_requests = (0, batch_size - len(self.rows))
        more_rows = (0, num_rows - len(self.tokens))
        return TargetInputs(
            rows=F.pad(self.rows, more_requests, value=padding_row),
            encoder_lens=F.pad(self.encoder_lens, more_requests),
            context_lens=F.pad(self.context_lens, more_requests),
            query_starts=torch.cat([self.query_starts, self.query_starts[-1:].expand(more_requests[1])]),
            tokens=F.pad(self.tokens, more_rows),
            positions=F.pad(self.positions, more_rows),
            ancestors=None if self.ancestors is None else F.pad(self.ancestors, (0, 0, *more_rows)),
            max_query_len=num_rows,
            max_context=None,
        )


@dataclass(frozen=True)
class PackedPass:
    batch: Batch  # For a request that is being prefilled, the context ends where its chunk begins.
    chunks: TokenRuns | None
    tree: Tree
    nodes: Packing  # of the nodes that are verified, which are the rows of the logits

    @property
    def num_rows(self) -> int:
        return self.nodes.num_rows + (self.chunks.packing.num_rows - self._num_chunks if self.chunks else 0)

    @cached_property
    def root_positions(self) -> Tensor:
        """Returns [B]: the position of each root, which for a chunk is that of its last token."""
        if self.chunks is None:
            return self.batch.context_lens
        return self.batch.context_lens + self._with_chunks(torch.ones_like(self.nodes.counts)) - 1

    def target_inputs(self, max_context: int | None, mask_width: int) -> TargetInputs:
        """`mask_width` is the least width of the mask of ancestors. At 1, a pass without drafts has no mask."""
        batch, tree, nodes = self.batch, self.tree, self.nodes
        tokens = nodes.pack(tree.tokens)
        positions = nodes.pack(self.root_positions[:, None] + tree.depths)
        ancestors = nodes.pack(tree.ancestors) if max(mask_width, tree.size) > 1 else None
        if ancestors is not None and mask_width > tree.size:
            ancestors = F.pad(ancestors, (0, mask_width - tree.size))
        rows = nodes
        if self.chunks:
            runs = self.chunks.packing
            rows = self._after_chunks(nodes)
            tokens = self._join(self.chunks.tokens, tokens)
            positions = self._join(batch.context_lens[runs.owners] + runs.offsets, positions)
            if ancestors is not None:
                causal = torch.arange(ancestors.shape[1], device=tokens.device) <= runs.offsets[:, None]
                ancestors = self._join(causal, ancestors)
        requests = batch.rows, batch.encoder_lens, batch.context_lens
        return TargetInputs(*requests, rows.starts, tokens, positions, ancestors, rows.width, max_context)

    def at_nodes(self, values: Tensor) -> Tensor:
        """Picks the rows of the nodes [R, ...] out of those of the pass [T, ...]."""
        return values if self.chunks is None and self.nodes.is_dense else values.index_select(0, self._node_rows)

    def committed(self, hidden_states: HiddenStates, accepted: Packing, rows: Tensor, tokens: Tensor) -> Committed:
        """Joins the chunks and the accepted nodes, which have these `rows` of the logits and emit these `tokens`."""
        if self.tree.size > 1:  # Otherwise every row of the pass is committed.
            pass_rows = self._committed_rows(rows)
            hidden_states = {tap: states.index_select(0, pass_rows) for tap, states in hidden_states.items()}
        if self.chunks is None:
            return Committed(accepted, hidden_states, tokens)
        return Committed(self._after_chunks(accepted), hidden_states, self._join(self.after_chunk_rows(tokens), tokens))

    def after_chunk_rows(self, emitted: Tensor) -> Tensor:
        """Returns the token after each row of the chunks. `emitted` begins with the token of each chunk's root."""
        assert self.chunks
        known = self.chunks.next_tokens
        return torch.where(known < 0, emitted[self.chunks.packing.owners], known)

    def accepted_paths(self, accepted: Packing, rows: Tensor) -> AcceptedPaths:
        """Names the same rows as `committed` does, for the recurrent layers."""
        runs = self._after_chunks(accepted) if self.chunks else accepted
        batch = self.batch
        return AcceptedPaths.in_place(
            self._committed_rows(rows), runs.starts, batch.rows, batch.context_lens, runs.width
        )

    def _committed_rows(self, rows: Tensor) -> Tensor:
        return self._join(self.chunks.packing.real_rows, self._node_rows[rows]) if self.chunks else rows

    @property
    def _num_chunks(self) -> int:
        return len(self.chunks.packing.counts) if self.chunks else 0

    @cached_property
    def _node_rows(self) -> Tensor:
        """Returns [R]: each node's row in the pass."""
        if self.chunks is None:
            return self.nodes.real_rows
        runs = self.chunks.packing
        return self._join(runs.last_rows, self.nodes.real_rows + (runs.num_rows - self._num_chunks))

    def _join(self, of_chunks: Tensor, of_nodes: Tensor) -> Tensor:
        """Puts values for the chunks in place of those for their roots, which come first among the nodes."""
        return torch.cat([of_chunks, of_nodes[self._num_chunks :]])

    def _with_chunks(self, counts: Tensor) -> Tensor:
        assert self.chunks
        return self._join(self.chunks.packing.counts, counts)

    def _after_chunks(self, nodes: Packing) -> Packing:
        """Returns the packing in which each chunk takes the place of its root."""
        assert self.chunks
        runs = self.chunks.packing
        num_rows = runs.num_rows + nodes.num_rows - self._num_chunks
        width = max(runs.width, nodes.width)
        return replace(nodes, counts=self._with_chunks(nodes.counts), width=width, num_rows=num_rows, is_dense=False)
