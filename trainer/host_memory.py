"""Keeps a process from holding host memory that no tensor uses."""

import ctypes
import os

KERNELS_KEPT = 32


def limit_kernel_caches() -> None:
    """Call it before the first product.

    oneDNN and torch's wrapper of it each keep a kernel for the last 1,024 shapes, at megabytes apiece. No two
    batches have one shape, so they would take gigabytes for nothing.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(KERNELS_KEPT))


def release() -> None:
    """Gives the system what the last phase has freed, since the next one seldom finds gaps of its own sizes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc's
        trim(0)
