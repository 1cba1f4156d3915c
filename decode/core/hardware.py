"""Which devices there are, what they can do, and how fast."""

import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import torch

from decode.core.host_memory import host_memory
from spec_common.errors import require
from spec_kernels import cpu_build

BYTES = 2**30  # far more than a cache holds, even that of a server


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def gpu_has_bf16() -> bool:
    """In hardware. By default torch also counts its slow emulation."""
    return torch.cuda.is_bf16_supported(including_emulation=False)


def can_round_weights(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and cpu_build.library() is not None


def first_gpus(count: int, option: str) -> list[torch.device]:
    """The devices for a target that `option` spreads over `count` GPUs. One may also be the CPU."""
    require(count > 0, f"{option} is {count}. Set it above 0.")
    found = torch.cuda.device_count()
    require(
        count <= max(found, 1),
        f"{option} is {count}, and this machine shows {found} GPU{'s' * (found != 1)}. "
        f"Set it to {max(found, 1)}, or check CUDA_VISIBLE_DEVICES.",
    )
    return [default_device()] if count == 1 else [torch.device("cuda", index) for index in range(count)]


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
        size = min(BYTES, host_memory().free_bytes // 2) if device.type == "cpu" else BYTES
        self.values = torch.ones(size // 4, dtype=torch.float32, device=device)
        self.samples: list[float] = []

    def sample(self) -> float:
        """Bytes a second, from the quickest of a few sums on torch's threads. A slow one would flatter a step."""
        self.samples.append(self.values.nbytes / min(seconds(self.values.sum, self.values.device) for _ in range(5)))
        return self.samples[-1]

    @property
    def mean(self) -> float:
        return fmean(self.samples)
