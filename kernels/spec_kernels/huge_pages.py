"""Allocates CPU tensors on huge pages, which a step streams weights and the KV cache from with far fewer TLB misses."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from threading import Lock

import torch
from torch import Tensor

HUGE_PAGE_BYTES = 2**21
# Most matrices of a small model are smaller than a huge page, so tensors share arenas of this size.
ARENA_BYTES = 2**25
CACHE_LINE_BYTES = 64

_lock = Lock()
# This is the rest of the current arena. As a tensor, it would turn fake when a dry run took a slice of it.
_unused = memoryview(b"")


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a tensor that takes memory only where it is written. An arena is freed when no tensor is left in it."""
    global _unused
    size = math.prod(shape) * dtype.itemsize
    if size < HUGE_PAGE_BYTES // 16:  # A tiny tensor would keep an arena alive for nothing.
        return torch.zeros(*shape, dtype=dtype)
    if size > ARENA_BYTES // 4:
        return _as_tensor(_map(size), shape, dtype)
    with _lock:
        if len(_unused) < size:
            _unused = _map(ARENA_BYTES)
        memory = _unused[:size]
        _unused = _unused[size + -size % CACHE_LINE_BYTES :]
    return _as_tensor(memory, shape, dtype)


@torch.inference_mode(False)  # The tensor may outlive the mode in which it was first needed.
def _as_tensor(memory: memoryview, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(memory, dtype=dtype).view(*shape)


def _map(size: int) -> memoryview:
    """Maps zeroed memory, of which only the pages that are written become resident."""
    memory = mmap.mmap(-1, size + -size % HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # The system has no transparent huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[:size]
