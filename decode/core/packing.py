"""Lays runs of different lengths end to end, so that a pass spends no rows on padding."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.core.staging import int_vector
from spec_kernels.dispatch import can_read

MAX_REMEMBERED = 256


@dataclass(frozen=True)
class Packing:
    """Maps between dense values [B, width] and packed rows [R], of which request b has `counts[b]`, at least one.

    The host does not know a GPU's counts, so `num_rows` may exceed their sum. The spare rows repeat the last real one.
    """

    counts: Tensor  # [B] int64
    width: int  # No count exceeds this.
    num_rows: int
    is_dense: bool = False  # whether every count is `width`, so that packing is only a change of view

    @classmethod
    def of(cls, counts: Tensor, width: int, max_rows: int) -> "Packing":
        """Takes `max_rows` rows, or exactly as many as are needed where the counts can be read at no cost."""
        return cls.on_host(tuple(counts.tolist()), width) if can_read(counts) else cls(counts, width, max_rows)

    @classmethod
    @lru_cache(maxsize=MAX_REMEMBERED)
    def on_host(cls, counts: tuple[int, ...], width: int) -> "Packing":
        """Steps repeat their packings, and on a CPU, whose caches the target empties, each small operation counts."""
        return cls(int_vector(counts), width, sum(counts), is_dense=min(counts) == width)

    @classmethod
    def dense(cls, batch_size: int, width: int, device: torch.device) -> "Packing":
        if device.type == "cpu":
            return cls.on_host((width,) * batch_size, width)
        return cls(torch.full((batch_size,), width, device=device), width, batch_size * width, is_dense=True)

    @cached_property
    def starts(self) -> Tensor:
        """Returns [B + 1]: each request's first row, and then the number of real rows."""
        if self.is_dense:
            return torch.arange(0, self.num_rows + 1, self.width, device=self.counts.device)
        return F.pad(self.counts.cumsum(0), (1, 0))

    @cached_property
    def last_rows(self) -> Tensor:
        return self.starts[1:] - 1

    @cached_property
    def owners(self) -> Tensor:
        """Returns [R]: each row's request."""
        return torch.searchsorted(self.starts[1:], self.real_rows, right=True)

    @cached_property
    def offsets(self) -> Tensor:
        """Returns [R]: each row's place in its request's run."""
        return self.real_rows - self.starts[self.owners]

    @cached_property
    def rows(self) -> Tensor:
        """Returns [B, width]: the row at each place of each run. A place past the run's end gets its last row."""
        places = torch.arange(self.width, device=self.counts.device)
        return torch.minimum(self.starts[:-1, None] + places, self.last_rows[:, None])

    def pack(self, dense: Tensor) -> Tensor:
        """Turns [B, width, ...] into [R, ...]."""
        return dense.flatten(0, 1) if self.is_dense else dense[self.owners, self.offsets]

    def unpack(self, packed: Tensor) -> Tensor:
        """Turns [R, ...] into [B, width, ...]."""
        return packed.unflatten(0, (-1, self.width)) if self.is_dense else packed[self.rows]

    def repeat(self, values: Tensor) -> Tensor:
        """Gives each row its request's value, which turns [B, ...] into [R, ...]."""
        return values if self.is_dense and self.width == 1 else values[self.owners]

    @cached_property
    def real_rows(self) -> Tensor:
        """Returns [R]: each row's own index, or for a spare row that of the last real one."""
        rows = torch.arange(self.num_rows, device=self.counts.device)
        return rows if self.is_dense else torch.minimum(rows, self.starts[-1] - 1)
