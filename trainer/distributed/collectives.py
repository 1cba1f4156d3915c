"""Passes values between the ranks of a run. A single process is a run of one rank."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

Item = TypeVar("Item")
POLL_SECONDS = 0.02
PIECE_ELEMENTS = 2**26  # A whole tensor goes to the host through pieces of this size on the device.


class Ranks:
    """Holds this process's rank and the world size (`count`), and communicates with the other ranks.

    A *group* is a run of consecutive ranks that share one target. Without a `mesh`, each rank is a group by itself.
    """

    def __init__(
        self,
        rank: int = 0,
        count: int = 1,
        device: torch.device | None = None,
        store: dist.Store | None = None,
        mesh: DeviceMesh | None = None,
    ) -> None:
        self.rank = rank
        self.count = count
        self.device = device
        self.store = store
        self.leads = rank == 0  # only rank 0 prints, logs, and writes heads and checkpoints
        self.mesh = mesh  # of this rank's group
        self.group_size = mesh.size() if mesh else 1
        self.num_groups = count // self.group_size
        self.group, self.rank_in_group = divmod(rank, self.group_size)
        self.leads_group = self.rank_in_group == 0  # only that rank drives the group's engines
        self.num_gathers = 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """Returns this rank's share of the items."""
        return items[self.rank :: self.count]

    def group_share(self, items: Sequence[Item]) -> list[Item]:
        """Returns the group's share of the items on its first rank, and none on its others."""
        return [item for number, item in enumerate(items) if self.takes_for_group(number)]

    def takes_for_group(self, number: int) -> bool:
        return self.leads_group and number % self.num_groups == self.group

    def gather_in_group(self, value: Item) -> list[Item]:
        """Returns the value of each rank in this rank's group. It is a collective."""
        if self.mesh is None:
            return [value]
        values = [value] * self.group_size
        dist.all_gather_object(values, value, self.mesh.get_group())
        return values

    def gather(self, value: Any = None) -> list[Any]:
        """Returns every rank's JSON value, however long the others take.

        It uses the store, because a collective would time out: one rank may generate replies for an hour longer than
        another.
        """
        if self.store is None:
            return [json.loads(json.dumps(value))]
        self.num_gathers += 1
        keys = [f"gather/{self.num_gathers}/{rank}" for rank in range(self.count)]
        self.store.set(keys[self.rank], json.dumps(value))
        while not self.store.check(keys):
            time.sleep(POLL_SECONDS)
        return [json.loads(self.store.get(key)) for key in keys]

    def stack(self, values: Tensor) -> Tensor:
        """All-gathers `values` into [ranks, ...]. As a collective, it times out if a rank is far behind."""
        if self.count == 1:
            return values[None]
        stacked = values.new_empty(self.count * values.numel(), device=self.device)
        dist.all_gather(list(stacked.chunk(self.count)), values.flatten().to(stacked.device))
        return stacked.view(self.count, *values.shape)

    def unshard(self, local: Tensor, shape: torch.Size) -> Tensor:
        """Returns the full tensor on this rank's device. ZeRO flattens it, pads it and splits it equally."""
        return self.stack(local.to(self.device)).flatten()[: shape.numel()].view(shape)

    def shard(self, full: Tensor, like: Tensor) -> Tensor:
        """Returns this rank's shard, with the shape and device of `like`. It is the inverse of `unshard`."""
        size = like.numel()
        local = full.flatten()[self.rank * size : (self.rank + 1) * size].to(like.device)
        if len(local) < size:
            local = torch.cat([local, local.new_zeros(size - len(local))])
        return local.view_as(like)

    def unshard_into(self, whole: Tensor | None, local: Tensor, size: int) -> None:
        """Gathers a tensor of `size` elements into `whole`, a piece at a time. A rank that needs none gives None."""
        for start in range(0, size, PIECE_ELEMENTS):
            stop = min(start + PIECE_ELEMENTS, size)
            piece = self.gather_range(local.detach().flatten(), start, stop, local.dtype)
            if whole is not None:
                whole.view(-1)[start:stop] = piece

    def gather_range(self, local: Tensor, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """Returns these elements of a flat tensor on this rank's device, given this rank's shard of it."""
        values = local.new_empty(stop - start, dtype=dtype, device=self.device)
        for owner, in_shard, in_range in _owners(len(local), start, stop):
            if owner == self.rank:
                values[in_range] = local[in_shard]
            self._broadcast(values[in_range], owner)
        return values

    def reduce_range(self, local: Tensor, start: int, values: Tensor) -> None:
        """Adds all ranks' `values` to a sharded flat tensor, from its element `start` on. It overwrites `values`."""
        for owner, in_shard, in_range in _owners(len(local), start, start + len(values)):
            self._reduce(values[in_range], owner)
            if owner == self.rank:
                local[in_shard].add_(values[in_range].to(local.device))

    def _broadcast(self, values: Tensor, owner: int) -> None:
        if self.count > 1:
            dist.broadcast(values, owner)

    def _reduce(self, values: Tensor, owner: int) -> None:
        if self.count > 1:
            dist.reduce(values, owner)

    def unshard_one_each(self, shards: Sequence[Tensor]) -> Tensor:
        """Takes this rank's flat shards of at most `count` tensors. Rank i gets all of tensor i, with its padding."""
        sizes = self._for_each_rank([len(shard) for shard in shards])
        joined = shards[0].new_empty(self.count * sizes[self.rank], device=self.device)
        dist.all_to_all_single(joined, torch.cat(list(shards)).to(self.device), [sizes[self.rank]] * self.count, sizes)
        return joined

    def shard_one_each(self, own: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Takes tensor i on rank i, and returns this rank's shard of each. It is the inverse of `unshard_one_each`."""
        all_sizes = self._for_each_rank(sizes)
        shards = own.new_empty(sum(sizes))
        dist.all_to_all_single(shards, own, all_sizes, [all_sizes[self.rank]] * self.count)
        return list(shards.split(list(sizes)))

    def _for_each_rank(self, sizes: Sequence[int]) -> list[int]:
        return [*sizes, *[0] * (self.count - len(sizes))]


def _owners(shard_size: int, start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
    """Yields each rank that holds some of a range of elements, and where those lie in its shard and in the range."""
    for owner in range(start // shard_size, (stop - 1) // shard_size + 1):
        offset = owner * shard_size
        first = max(start, offset)
        last = min(stop, offset + shard_size)
        yield owner, slice(first - offset, last - offset), slice(first - start, last - start)
