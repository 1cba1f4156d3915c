"""Attributes a run's time to its heads, the target and the data."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar

import torch

# These own the time that is not a head's. No head can have one of these names.
BATCHES = "(batches)"
CACHE = "(cache)"
TARGET = "(target)"
Item = TypeVar("Item")


class Stopwatch:
    """Adds up seconds for one owner at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.owner: str | None = None
        self.since = 0.0

    def switch(self, owner: str | None) -> None:
        """Attributes the time from now on to `owner`, or to nobody if that is None."""
        if owner == self.owner:
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        now = time.perf_counter()
        if self.owner is not None:
            self.seconds[self.owner] += now - self.since
        self.owner = owner
        self.since = now

    def timed(self, owner: str, items: Iterator[Item]) -> Iterator[Item]:
        """Yields the items, and attributes the time taken to produce each to `owner`."""
        self.switch(owner)
        for item in items:
            self.switch(None)
            yield item
            self.switch(owner)
        self.switch(None)
