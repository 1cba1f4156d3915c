"""Describes where the tokens of one forward pass are stored in the paged KV cache, and what each attends to."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels.dispatch import can_read, has_kernel

Value = TypeVar("Value")

# Below this many entries, padding a request costs less than giving it a group of its own.
SHORT_CONTEXT = 256


def find_slots(page_table: Tensor, page_size: int, indices: Tensor) -> Tensor:
    """Returns the KV cache slots [B, T] of each request's token `indices` [B, T]."""
    return page_table.gather(1, indices // page_size) * page_size + indices % page_size


@has_kernel
def locate_rows(
    page_table: Tensor, page_size: int, context_lens: Tensor, query_starts: Tensor, num_earlier_nodes: int, rows: int
) -> tuple[Tensor, Tensor]:
    """Returns each row's request [T] and its slot in the KV cache [T]. Padding gets the last request and slot 0."""
    index = torch.arange(rows, device=context_lens.device)
    is_real = index < query_starts[-1]
    owners = torch.searchsorted(query_starts[1:-1], index, right=True)
    entries = (context_lens[owners] + num_earlier_nodes + index - query_starts[owners]) * is_real
    slots = page_table[owners, entries // page_size] * page_size + entries % page_size
    return owners, slots * is_real


@dataclass
class AttentionMetadata:
    """Describes one forward pass over T packed rows to attention. All layers share it, so each mask is built once.

    A request has `context_lens` committed entries in the KV cache. Its speculative entries follow: first those that
    earlier passes wrote, and then one for each of its rows. It may have no rows. The rows after the last request's are
    padding, whose keys and values go to slot 0.
    """

    page_table: Tensor  # [B, P] int64, covering the committed and the speculative entries
    page_size: int
    context_lens: Tensor  # [B] int64
    query_starts: Tensor  # [B + 1] int64: request b has the rows query_starts[b]:query_starts[b + 1]
    positions: Tensor  # [T] int64
    max_query_len: int  # an upper bound of any request's rows, known on the host
    # [T, M] bool: which of its request's speculative entries a row sees, itself included. None is causal.
    # A request with more than M speculative entries is a prefill chunk, and is causal whatever its rows hold here.
    ancestors: Tensor | None = None
    num_earlier_nodes: int = 0  # It is above 0 for a head that builds a tree level by level.
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def uniform(
        cls,
        page_table: Tensor,
        page_size: int,
        context_lens: Tensor,
        positions: Tensor,  # [B, N]
        ancestors: Tensor | None = None,  # [B, N, M]: the N new tokens are the last of the M speculative entries
    ) -> "AttentionMetadata":
        """Describes a pass in which every request has N rows."""
        batch, num_new = positions.shape
        query_starts = torch.arange(batch + 1, device=positions.device) * num_new
        num_earlier_nodes = 0
        if ancestors is not None:
            num_earlier_nodes = ancestors.shape[2] - num_new
            ancestors = ancestors.flatten(0, 1)
        positions = positions.flatten()
        return cls(page_table, page_size, context_lens, query_starts, positions, num_new, ancestors, num_earlier_nodes)

    @property
    def max_tree_size(self) -> int:
        """Returns M. A request with more speculative entries than this is causal."""
        return 0 if self.ancestors is None else self.ancestors.shape[1]

    @property
    def owners(self) -> Tensor:
        """Returns each row's request [T], which is B - 1 for padding."""
        return self._locations[0]

    @property
    def slots(self) -> Tensor:
        """Returns the slots [T] that receive the rows' keys and values."""
        return self._locations[1]

    def to(self, device: torch.device) -> "AttentionMetadata":
        """Returns a copy on `device`, which builds its own masks there."""
        return replace(
            self,
            page_table=self.page_table.to(device),
            context_lens=self.context_lens.to(device),
            query_starts=self.query_starts.to(device),
            positions=self.positions.to(device),
            ancestors=None if self.ancestors is None else self.ancestors.to(device),
        )

    def through(self, table: Tensor | None) -> "AttentionMetadata":
        """Returns this pass for layers that keep page p at `table[p]`, or for None at p itself."""
        if table is None:
            return self

        def build() -> "AttentionMetadata":
            return replace(self, page_table=table.to(self.page_table.device)[self.page_table])

        return self.cached(("through", id(table)), build)

    def unpack(self, values: Tensor) -> Tensor:
        """Turns [T, ...] into [B, max_query_len, ...]. The places after a request's last row hold copies of rows."""
        if self.is_uniform:
            return values.unflatten(0, (-1, self.max_query_len))
        return values[self._dense_rows]

    def pack(self, dense: Tensor) -> Tensor:
        """Turns [B, max_query_len, ...] into [T, ...], with zeros in the rows of padding."""
        if self.is_uniform:
            return dense.flatten(0, 1)
        offsets, is_padding = self._places
        return dense[self.owners, offsets].masked_fill_(is_padding.view(-1, *[1] * (dense.ndim - 2)), 0)

    @cached_property
    def is_uniform(self) -> bool:
        """Tells whether every request is known to have `max_query_len` rows, with no padding after them."""
        rows = len(self.positions)
        has_room = rows == len(self.context_lens) * self.max_query_len
        return has_room and can_read(self.query_starts) and int(self.query_starts[-1]) == rows

    @cached_property
    def groups(self) -> list[tuple[Tensor, "AttentionMetadata"]]:
        """Splits the pass into passes of requests with similar rows and contexts, and gives each one's rows.

        A group's page table is no wider than its requests need. This reads tensors on the host.
        """
        starts = self.query_starts.tolist()
        by_magnitude: dict[tuple[int, int], dict[int, range]] = defaultdict(dict)
        for request, context_len in enumerate(self.context_lens.tolist()):
            if rows := range(starts[request], starts[request + 1]):
                magnitude = len(rows).bit_length(), ((context_len + len(rows)) // SHORT_CONTEXT).bit_length()
                by_magnitude[magnitude][request] = rows
        return [self._select(rows_by_request) for rows_by_request in by_magnitude.values()]

    def bitmask(self, window: int | None) -> Tensor:
        """Returns [T, ceil(M / 32)] int32, in which bit m says that a row of a tree attends to speculative entry m."""

        def build() -> Tensor:
            assert self.ancestors is not None
            visible = self.ancestors
            if window is not None and window < self.max_tree_size:
                in_tree = self._nodes < self._num_speculative[self.owners, None]
                visible = _within_window(visible & in_tree, window)
            visible = F.pad(visible, (0, -self.max_tree_size % 32)).unflatten(1, (-1, 32))
            return (visible.long() << torch.arange(32, device=visible.device)).sum(2).int()

        return self.cached(("bitmask", window), build)

    def bias(self, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
        """Returns [B, 1, group * max_query_len, P * page_size], which is 0 where a row attends to an entry, else -inf.

        The rows are laid out as `unpack` does. A place after a request's last row attends to the first entry alone.
        """

        def build() -> Tensor:
            return torch.where(self._visible(window), 0.0, -torch.inf).to(dtype).repeat(1, group, 1)[:, None]

        return self.cached(("bias", window, group, dtype), build)

    def cached(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """Returns what `build` returned for the first layer of this pass that asked with `key`."""
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def _visible(self, window: int | None) -> Tensor:
        """Returns [B, max_query_len, P * page_size] bool, which marks the entries that each row attends to."""
        device = self.positions.device
        entries = torch.arange(self.page_table.shape[1] * self.page_size, device=device)
        offsets = entries - self.context_lens[:, None, None]
        own_offsets = self.num_earlier_nodes + torch.arange(self.max_query_len, device=device)[:, None]
        num_speculative = self._num_speculative[:, None, None]
        visible = offsets <= own_offsets
        if window is not None:
            visible = visible & (self.unpack(self.positions)[:, :, None] - entries < window)
        if self.ancestors is not None:
            ancestors = _within_window(self.unpack(self.ancestors) & (self._nodes < num_speculative), window)
            # The entries after the M speculative ones index a column of False that is added.
            columns = offsets.clamp(0, self.max_tree_size).expand(-1, self.max_query_len, -1)
            in_tree = (offsets >= 0) & (num_speculative <= self.max_tree_size)
            visible = torch.where(in_tree, F.pad(ancestors, (0, 1)).gather(2, columns), visible)
        return torch.where(own_offsets < num_speculative, visible, entries == 0)

    def _select(self, rows_by_request: dict[int, range]) -> tuple[Tensor, "AttentionMetadata"]:
        requests = list(rows_by_request)
        lengths = self.query_starts.new_tensor([0, *map(len, rows_by_request.values())])
        rows = self.query_starts.new_tensor([row for its_rows in rows_by_request.values() for row in its_rows])
        context_lens = self.context_lens[requests]
        num_entries = int((context_lens + lengths[1:]).max()) + self.num_earlier_nodes
        return rows, replace(
            self,
            page_table=self.page_table[requests, : -(-num_entries // self.page_size)],
            context_lens=context_lens,
            query_starts=lengths.cumsum(0),
            positions=self.positions[rows],
            max_query_len=int(lengths.max()),
            ancestors=None if self.ancestors is None else self.ancestors[rows],
        )

    @cached_property
    def _locations(self) -> tuple[Tensor, Tensor]:
        requests = self.page_table, self.page_size, self.context_lens, self.query_starts
        return locate_rows(*requests, self.num_earlier_nodes, len(self.positions))

    @cached_property
    def _num_speculative(self) -> Tensor:
        return self.num_earlier_nodes + self.query_starts.diff()

    @cached_property
    def _nodes(self) -> Tensor:
        return torch.arange(self.max_tree_size, device=self.positions.device)

    @cached_property
    def _dense_rows(self) -> Tensor:
        offsets = torch.arange(self.max_query_len, device=self.positions.device)
        return (self.query_starts[:-1, None] + offsets).clamp(max=len(self.positions) - 1)

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """Returns each row's offset among its request's rows [T], and whether it is padding [T]."""
        rows = torch.arange(len(self.positions), device=self.positions.device)
        is_padding = rows >= self.query_starts[-1]
        return (rows - self.query_starts[self.owners]).masked_fill(is_padding, 0), is_padding


def _within_window(ancestors: Tensor, window: int | None) -> Tensor:
    """A token has one ancestor at each depth, in order, so its sliding window holds the last few of them."""
    if window is None:
        return ancestors
    return ancestors & (ancestors.sum(-1, keepdim=True) - ancestors.cumsum(-1) < window)
