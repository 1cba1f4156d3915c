"""Describes a forward pass, and the paths that were accepted from it, to layers that carry a state."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spec_kernels.inference.attention.metadata import AttentionMetadata

NO_PARENT = -1  # The row follows the committed text.
NO_SLOT = -1  # There is no committed text, so the state is zero.


@dataclass(frozen=True)
class RecurrentMetadata:
    """Links each of T packed rows to the row before it in its text. A mask cannot hide a sibling from a recurrence."""

    parents: Tensor  # [T] int64: an earlier row, or NO_PARENT
    slots: Tensor  # [T] int64: where the committed state of the row's request is stored, or NO_SLOT
    reach: int = 1  # No parent lies more rows than this before its child.

    @classmethod
    def of_texts(cls, positions: Tensor) -> "RecurrentMetadata":
        """Describes whole texts that are packed end to end. Each starts from a zero state at its position 0."""
        rows = torch.arange(len(positions), device=positions.device)
        return cls(torch.where(positions > 0, rows - 1, NO_PARENT), torch.full_like(rows, NO_SLOT))

    @classmethod
    def of_pass(cls, attention: AttentionMetadata, slots: Tensor) -> "RecurrentMetadata":
        """Describes a pass over requests whose states are in `slots` [B]. Each padding row is a text of its own."""
        assert attention.num_earlier_nodes == 0, "an earlier pass leaves no state to continue from"
        owners = attention.owners
        rows = torch.arange(len(owners), device=owners.device)
        starts = attention.query_starts[owners]
        parents = rows - 1
        reach = 1
        if attention.ancestors is not None:
            reach = attention.ancestors.shape[1]
            nodes = starts[:, None] + torch.arange(reach, device=owners.device)
            nearest = torch.where(attention.ancestors & (nodes < rows[:, None]), nodes, NO_PARENT).amax(1)
            is_chunk = attention.query_starts.diff()[owners] > reach
            parents = torch.where(is_chunk, parents, nearest)
        is_real = rows < attention.query_starts[-1]
        has_parent = is_real & (parents >= starts)
        has_state = is_real & (attention.context_lens[owners] > 0)
        return cls(torch.where(has_parent, parents, NO_PARENT), torch.where(has_state, slots[owners], NO_SLOT), reach)

    def to(self, device: torch.device) -> "RecurrentMetadata":
        return RecurrentMetadata(self.parents.to(device), self.slots.to(device), self.reach)


@dataclass(frozen=True)
class AcceptedPaths:
    """Names the rows of a pass that each of B requests appends to its text. A path of length 0 writes nothing."""

    rows: Tensor  # [any] int64: path b is rows[starts[b] : starts[b] + lengths[b]], from its root on
    starts: Tensor  # [B] int64
    lengths: Tensor  # [B] int64
    sources: Tensor  # [B] int64: the slot of the state before the path, or NO_SLOT
    destinations: Tensor  # [B] int64: the slot for the state after it, which no other path reads or writes
    max_length: int  # a host-side upper bound of the lengths

    @classmethod
    def in_place(
        cls, rows: Tensor, starts: Tensor, slots: Tensor, context_lens: Tensor, max_length: int
    ) -> "AcceptedPaths":
        """Appends rows[starts[b] : starts[b + 1]] to the state in slots[b], which counts as zero without a context."""
        return cls(rows, starts[:-1], starts.diff(), torch.where(context_lens > 0, slots, NO_SLOT), slots, max_length)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Returns the tensors in the order of the fields, as the kernels take them."""
        return tuple(x.contiguous() for x in (self.rows, self.starts, self.lengths, self.sources, self.destinations))

    def rows_at(self, steps: Tensor | int) -> Tensor:
        """Returns the row [B] that each path has at a step. Outside a path, it is any row that can be read."""
        is_inside = (self.lengths > steps) & (steps >= 0)
        return self.rows[(self.starts + steps) * is_inside] * is_inside

    def to(self, device: torch.device) -> "AcceptedPaths":
        rows, starts, lengths, sources, destinations = (tensor.to(device) for tensor in self.tensors)
        return AcceptedPaths(rows, starts, lengths, sources, destinations, self.max_length)
