"""Keeps a process from holding host memory that no tensor uses."""

import os

MAX_CACHED_KERNELS = 32


def limit_kernel_caches() -> None:
    """Limits oneDNN's kernel caches. Call it before the first matrix multiplication.

    oneDNN and torch's wrapper of it each cache kernels for the last 1,024 shapes, at megabytes apiece. No two batches
    have the same shape, so the caches would waste gigabytes.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(MAX_CACHED_KERNELS))
