"""Finds the devices of this machine and what they support, and measures their speed."""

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
from spec_kernels import cpu_build, huge_pages

BANDWIDTH_TEST_BYTES = 2**30  # This is far more than a processor's cache holds, even on a server.
TIMINGS_PER_SAMPLE = 5
OUT_OF_MEMORY = torch.OutOfMemoryError, MemoryError


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def gpu_has_bf16() -> bool:
    """Tells whether the GPU has bfloat16 in hardware. By default, torch also counts its slow emulation."""
    return torch.cuda.is_bf16_supported(including_emulation=False)


def can_round_weights(device: torch.device, dtype: torch.dtype) -> bool:
    """Tells whether weights can be stored in a narrower type than `dtype`, which takes our CPU kernels."""
    return device.type == "cpu" and dtype == torch.float32 and cpu_build.library() is not None


def first_gpus(count: int, option: str) -> list[torch.device]:
    """Returns the first `count` GPUs. For a count of 1 this may be the CPU. `option` names the setting in errors."""
    require(count > 0, f"{option} is {count}. Set it above 0.")
    found = torch.cuda.device_count()
    noun = "GPU" if found == 1 else "GPUs"
    require(
        count <= max(found, 1),
        f"{option} is {count}, and this machine shows {found} {noun}. "
        f"Set it to {max(found, 1)}, or check CUDA_VISIBLE_DEVICES.",
    )
    return [default_device()] if count == 1 else [torch.device("cuda", index) for index in range(count)]


def device_name(device: torch.device) -> str:
    """Returns the model of a GPU, or the model of the CPU with the number of threads in use."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    names = []
    with suppress(OSError):
        names = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """Times one call of `work`, until the device has finished it."""
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait(device)
    start = time.perf_counter()
    work()
    wait(device)
    return time.perf_counter() - start


class Bandwidth:
    """Measures memory bandwidth. It drifts on a shared machine, so sample it next to the work it is compared with."""

    def __init__(self, device: torch.device) -> None:
        size = BANDWIDTH_TEST_BYTES
        if device.type == "cpu":
            size = min(size, host_memory().free_bytes // 2)
        shape = (size // torch.float32.itemsize,)
        # A CPU's weights lie on huge pages, so the limit is measured on those too.
        memory = huge_pages.zeros(shape, torch.float32) if device.type == "cpu" else torch.empty(shape, device=device)
        self.values = memory.fill_(1)
        self.samples: list[float] = []

    def sample(self) -> float:
        """Returns bytes per second, from the fastest of a few sums. A slow one would make a step look too efficient."""
        fastest = min(seconds(self.values.sum, self.values.device) for _ in range(TIMINGS_PER_SAMPLE))
        self.samples.append(self.values.nbytes / fastest)
        return self.samples[-1]

    @property
    def mean(self) -> float:
        return fmean(self.samples)
