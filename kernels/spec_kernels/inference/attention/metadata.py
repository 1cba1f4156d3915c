"""Describes where the tokens of one forward pass are stored in the paged KV cache, and what each attends to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels.dispatch import has_kernel


def find_slots(page_table: Tensor, page_size: int, indices: Tensor) -> Tensor:
    """Returns the KV cache slots [B, T] of each request's token `indices` [B, T]."""
    return page_table.gather(1, indices // page_size) * page_size + indices % page_size


@has_kernel
def slots_after(page_table: Tensor, page_size: int, context_lens: Tensor, start: int, end: int) -> Tensor:
    """Returns the slots [B * (end - start)] of the entries from offset `start` to `end` after each context."""
    offsets = torch.arange(start, end, device=context_lens.device)
    return find_slots(page_table, page_size, context_lens[:, None] + offsets).flatten()


@dataclass
class AttentionMetadata:
    """Describes one forward pass to attention. All layers share it, so each mask is built once.

    A request has `context_lens` committed entries in the KV cache, then M speculative ones. The N new tokens are the
    last N of those M. A pass of the target has M = N; a head that builds a tree level by level has M > N.
    """

    page_table: Tensor  # [B, P] int64, covering context + M entries
    page_size: int
    context_lens: Tensor  # [B] int64
    positions: Tensor  # [B, N] int64
    ancestors: Tensor | None = None  # [B, N, M] bool, each token included; None is causal with M = N
    _masks: dict[tuple, Tensor] = field(default_factory=dict, init=False, repr=False)

    @property
    def speculative(self) -> int:
        """Returns M, the number of speculative entries of each request."""
        return self.positions.shape[1] if self.ancestors is None else self.ancestors.shape[2]

    @cached_property
    def slots(self) -> Tensor:
        """Returns the slots [B * N] that receive the new tokens' keys and values."""
        end = self.speculative
        return slots_after(self.page_table, self.page_size, self.context_lens, end - self.positions.shape[1], end)

    def to(self, device: torch.device) -> "AttentionMetadata":
        """Returns a copy on `device`, which builds its own masks there."""
        ancestors = None if self.ancestors is None else self.ancestors.to(device)
        return AttentionMetadata(
            self.page_table.to(device),
            self.page_size,
            self.context_lens.to(device),
            self.positions.to(device),
            ancestors,
        )

    def bitmask(self, window: int | None) -> Tensor:
        """Returns [B, N, ceil(M / 32)] int32, in which bit m says that a token attends to speculative entry m."""

        def build() -> Tensor:
            visible = F.pad(self._ancestors_within(window), (0, -self.speculative % 32)).unflatten(2, (-1, 32))
            return (visible.long() << torch.arange(32, device=visible.device)).sum(3).int()

        return self._cached_mask(("bitmask", window), build)

    def bias(self, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
        """Returns [B, 1, group * N, P * page_size], which is 0 where a token attends to an entry, and else -inf."""

        def build() -> Tensor:
            entries = torch.arange(self.page_table.shape[1] * self.page_size, device=self.context_lens.device)
            offsets = entries - self.context_lens[:, None, None]
            committed = offsets < 0
            if window is not None:
                committed = committed & (self.positions[:, :, None] - entries < window)
            # Entries before and after the M speculative ones index a column of False that is added on each side.
            columns = (offsets.clamp(-1, self.speculative) + 1).expand(-1, self.positions.shape[1], -1)
            visible = committed | F.pad(self._ancestors_within(window), (1, 1)).gather(2, columns)
            return torch.where(visible, 0.0, -torch.inf).to(dtype).repeat(1, group, 1)[:, None]

        return self._cached_mask(("bias", window, group, dtype), build)

    def _ancestors_within(self, window: int | None) -> Tensor:
        """Returns [B, N, M] bool, which marks each token's ancestors inside the sliding window."""
        visible = self.ancestors
        if visible is None:
            batch, num_new = self.positions.shape
            visible = self.positions.new_ones((num_new, num_new), dtype=torch.bool).tril().expand(batch, -1, -1)
        if window is None:
            return visible
        # A token has one ancestor at each depth, in order, so the window holds the last few.
        return visible & (visible.sum(2, keepdim=True) - visible.cumsum(2) < window)

    def _cached_mask(self, key: tuple, build: Callable[[], Tensor]) -> Tensor:
        if key not in self._masks:
            self._masks[key] = build()
        return self._masks[key]
