"""Finds how much more host memory this process may take, which can be far less than the machine has free."""

import ctypes
import resource
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil
import torch

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# The address space that is kept for a step's tensors, and for the stack and the malloc arena of each thread.
STEP_RESERVE = 512 * 2**20
THREAD_RESERVE = 80 * 2**20


@dataclass(frozen=True)
class HostMemory:
    """Holds how much memory the process may still take, and which limit decides that."""

    free_bytes: int
    limited_by: str | None = None  # names the limit for a message; None stands for the machine's own RAM


@dataclass(frozen=True)
class _CgroupFiles:
    """Names the files in which one version of cgroups keeps a group's memory figures."""

    hierarchy: str
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # the keys in memory.stat for the usage that the kernel can reclaim


_V1 = _CgroupFiles(
    "memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_V2 = _CgroupFiles("", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


def host_memory() -> HostMemory:
    """Returns the tightest of the free RAM, the container's limit, `ulimit -v` and `ulimit -d`."""
    candidates = [HostMemory(psutil.virtual_memory().available), *_under_cgroups(), *_under_ulimits()]
    return min(candidates, key=lambda memory: memory.free_bytes)


def _under_ulimits() -> Iterator[HostMemory]:
    usage = psutil.Process().memory_info()
    data_bytes = getattr(usage, "data", 0)  # macOS does not report it
    limits = [(resource.RLIMIT_AS, usage.vms, "ulimit -v"), (resource.RLIMIT_DATA, data_bytes, "ulimit -d")]
    for kind, used, name in limits:
        limit, _ = resource.getrlimit(kind)
        if limit == resource.RLIM_INFINITY:
            continue
        # These limits count memory as soon as it is mapped, whether or not it is ever written.
        left = max(0, limit - used)
        reserve = min(left // 2, STEP_RESERVE + THREAD_RESERVE * torch.get_num_threads())
        yield HostMemory(left - reserve, f"`{name}`")


def _under_cgroups() -> Iterator[HostMemory]:
    try:
        memberships = OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _V1 if controllers else _V2
        group = PurePosixPath(path.lstrip("/"))
        # The limit of every group above applies too. A container may see only its own group, at the root.
        for level in (group, *group.parents):
            yield from _under_cgroup(CGROUP_ROOT / files.hierarchy / level, files)


def _under_cgroup(folder: Path, files: _CgroupFiles) -> Iterator[HostMemory]:
    for name in files.limits:
        try:
            limit = int((folder / name).read_text())
        except (OSError, ValueError):  # the group is out of sight, or its limit is "max"
            continue
        yield HostMemory(max(0, limit - _cgroup_usage(folder, files)), "its container's memory limit")


def _cgroup_usage(folder: Path, files: _CgroupFiles) -> int:
    """Returns the bytes that the group holds and the kernel cannot reclaim."""
    try:
        used = int((folder / files.usage).read_text())
    except (OSError, ValueError):  # some sandboxes show only the limit
        return psutil.Process().memory_info().rss
    with suppress(OSError, ValueError):
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        used -= sum(int(statistics.get(key, 0)) for key in files.page_cache)
    return max(0, used)


def release_freed_memory() -> None:
    """Returns freed memory to the system. The allocator would keep it, though later work seldom has the same sizes."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.
    if malloc_trim:
        malloc_trim(0)
