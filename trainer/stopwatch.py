"""Shares a run's time out among its heads."""

import time
from collections import defaultdict

import torch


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
