"""Where the tokens of one forward pass lie in the paged cache, and what each may see."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels.dispatch import has_kernel


def find_slots(page_table: Tensor, page_size: int, indices: Tensor) -> Tensor:
    """The cache slots [B, T] of each request's token `indices` [B, T]."""
    return page_table.gather(1, indices // page_size) * page_size + indices % page_size


@has_kernel
def slots_after(page_table: Tensor, page_size: int, context: Tensor, start: int, end: int) -> Tensor:
    """[B * (end - start)]: those of the entries from `start` to `end` after each context."""
    offsets = torch.arange(start, end, device=context.device)
    return find_slots(page_table, page_size, context[:, None] + offsets).flatten()


@dataclass
class AttentionMetadata:
    """A request's entries are `context` committed ones, then M speculative ones.

    The N new tokens are the last N of those M. A target pass has M = N; a head that grows a tree
    level by level has M > N. All layers share a layout, so each mask is built once.
    """

    page_table: Tensor  # [B, P] int64, covering context + M entries
    page_size: int
    context_lens: Tensor  # [B] int64
    positions: Tensor  # [B, N] int64
    ancestors: Tensor | None = None  # [B, N, M] bool, each token included; None is causal with M = N
    _masks: dict[tuple, Tensor] = field(default_factory=dict, init=False, repr=False)

    @property
    def speculative(self) -> int:
        """M."""
        return self.positions.shape[1] if self.ancestors is None else self.ancestors.shape[2]

    @cached_property
    def slots(self) -> Tensor:
        """[B * N]: where the new tokens' keys and values go."""
        end = self.speculative
        return slots_after(self.page_table, self.page_size, self.context_lens, end - self.positions.shape[1], end)

    def to(self, device: torch.device) -> "AttentionMetadata":
        """A copy, which builds its own masks there."""
        ancestors = None if self.ancestors is None else self.ancestors.to(device)
        page_table, context, positions = (x.to(device) for x in (self.page_table, self.context_lens, self.positions))
        return AttentionMetadata(page_table, self.page_size, context, positions, ancestors)

    def bitmask(self, window: int | None) -> Tensor:
        """[B, N, ceil(M / 32)] int32: bit m says that a token sees speculative entry m."""

        def build() -> Tensor:
            seen = F.pad(self._ancestors_within(window), (0, -self.speculative % 32)).unflatten(2, (-1, 32))
            return (seen.long() << torch.arange(32, device=seen.device)).sum(3).int()

        return self._remember(("bitmask", window), build)

    def bias(self, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
        """[B, 1, group * N, P * page_size]: 0 where a token sees an entry, else -inf."""

        def build() -> Tensor:
            entries = torch.arange(self.page_table.shape[1] * self.page_size, device=self.context_lens.device)
            offsets = entries - self.context_lens[:, None, None]
            committed = offsets < 0
            if window is not None:
                committed = committed & (self.positions[:, :, None] - entries < window)
            # A column of False on each side answers for the entries before and after the M.
            columns = (offsets.clamp(-1, self.speculative) + 1).expand(-1, self.positions.shape[1], -1)
            seen = committed | F.pad(self._ancestors_within(window), (1, 1)).gather(2, columns)
            return torch.where(seen, 0.0, -torch.inf).to(dtype).repeat(1, group, 1)[:, None]

        return self._remember(("bias", window, group, dtype), build)

    def _ancestors_within(self, window: int | None) -> Tensor:
        seen = self.ancestors
        if seen is None:
            batch, new = self.positions.shape
            seen = self.positions.new_ones((new, new), dtype=torch.bool).tril().expand(batch, -1, -1)
        if window is None:
            return seen
        # A token has one ancestor at each depth, in order, so the window holds the last few.
        return seen & (seen.sum(2, keepdim=True) - seen.cumsum(2) < window)

    def _remember(self, key: tuple, build: Callable[[], Tensor]) -> Tensor:
        if key not in self._masks:
            self._masks[key] = build()
        return self._masks[key]
