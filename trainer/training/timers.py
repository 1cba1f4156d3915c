"""Shares a run's time out among its heads, the target and the data."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar

import torch

BATCHES, CACHE, TARGET = "(batches)", "(cache)", "(target)"  # no head can have these names
Item = TypeVar("Item")


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.owner: str | None = None
        self.since = 0.0

    def switch(self, owner: str | None) -> None:
        """From now on the time is `owner`'s, or nobody's."""
        if owner == self.owner:
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        now = time.perf_counter()
        if self.owner is not None:
            self.seconds[self.owner] += now - self.since
        self.owner, self.since = owner, now

    def timed(self, owner: str, items: Iterator[Item]) -> Iterator[Item]:
        """The time to make each item is `owner`'s."""
        self.switch(owner)
        for item in items:
            self.switch(None)
            yield item
            self.switch(owner)
        self.switch(None)
