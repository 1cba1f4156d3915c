"""What a device is called, how to time it, and how fast it reads its memory, which bounds how fast it can decode."""

import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import torch

BYTES = 2**30  # far more than a cache holds, even that of a server


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    names = []
    with suppress(OSError):
        names = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """Of one call, until the device has finished it."""
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait(device)
    start = time.perf_counter()
    work()
    wait(device)
    return time.perf_counter() - start


class Bandwidth:
    """A shared machine's changes from minute to minute, so it is sampled beside the work that it is compared with."""

    def __init__(self, device: torch.device) -> None:
        self.values = torch.ones(BYTES // 4, dtype=torch.float32, device=device)
        self.samples: list[float] = []
        self.values.sum()

    def sample(self) -> float:
        """Bytes a second, from a sum on torch's threads."""
        self.samples.append(self.values.nbytes / seconds(self.values.sum, self.values.device))
        return self.samples[-1]

    @property
    def mean(self) -> float:
        return fmean(self.samples)
