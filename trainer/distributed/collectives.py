"""The processes of a run, and what passes between them. A lone process is a run of one rank."""

import json
import time
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")
POLL_SECONDS = 0.02


class Ranks:
    def __init__(
        self, rank: int = 0, count: int = 1, device: torch.device | None = None, store: dist.Store | None = None
    ) -> None:
        self.rank, self.count, self.device, self.store = rank, count, device, store
        self.leads = rank == 0  # the leader alone prints, logs, and writes heads and checkpoints
        self.rounds = 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.count]

    def gather(self, value: Any = None) -> list[Any]:
        """Every rank's JSON value, however long the others take.

        It is no collective, since those time out, and one rank may write replies for an hour longer than another.
        """
        if self.store is None:
            return [json.loads(json.dumps(value))]
        self.rounds += 1
        keys = [f"gather/{self.rounds}/{rank}" for rank in range(self.count)]
        self.store.set(keys[self.rank], json.dumps(value))
        while not self.store.check(keys):
            time.sleep(POLL_SECONDS)
        return [json.loads(self.store.get(key)) for key in keys]

    def stack(self, values: Tensor) -> Tensor:
        """[ranks, ...]: a collective, for ranks that are in step."""
        if self.count == 1:
            return values[None]
        stacked = values.new_empty(self.count * values.numel(), device=self.device)
        dist.all_gather(list(stacked.chunk(self.count)), values.flatten().to(stacked.device))
        return stacked.view(self.count, *values.shape)

    def join(self, piece: Tensor, shape: torch.Size) -> Tensor:
        """A whole tensor on this rank's device. ZeRO flattens it, pads it, and gives each rank an equal piece."""
        return self.stack(piece.to(self.device)).flatten()[: shape.numel()].view(shape)

    def cut(self, whole: Tensor, like: Tensor) -> Tensor:
        """The inverse of `join`."""
        size = like.numel()
        piece = whole.flatten()[self.rank * size : (self.rank + 1) * size].to(like.device)
        return (piece if len(piece) == size else torch.cat([piece, piece.new_zeros(size - len(piece))])).view_as(like)
