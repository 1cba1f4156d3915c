"""Builds the C kernels for this CPU. Without a compiler, their callers fall back on torch."""

import ctypes
import logging
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")


@cache
def library() -> ctypes.CDLL | None:
    """Takes under a second, so it is done in each process, and no stale build can meet another CPU."""
    sources = sorted(Path(__file__).parent.glob("*.c"))
    with tempfile.TemporaryDirectory() as folder:
        built = os.path.join(folder, "kernels.so")
        command = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS, f"-DLANES={LANES}", "-o", built]
        try:
            subprocess.run([*command, *sources, "-lm"], check=True, capture_output=True)
            kernels = ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError):
            logging.getLogger(__name__).warning(
                "No C compiler with OpenMP was found, so the CPU decodes more slowly. Install gcc, or set CC."
            )
            return None
    kernels.linear.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_long] * 5
    kernels.attend.argtypes = [ctypes.c_void_p] * 7 + [ctypes.c_long] * 13 + [ctypes.c_float]
    kernels.choose.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_long] * 3
    kernels.linear.restype = kernels.attend.restype = kernels.choose.restype = None
    return kernels
