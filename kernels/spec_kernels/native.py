"""Builds the C kernels for this CPU. Without a compiler, their callers fall back on torch."""

import ctypes
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")
SOURCES = Path(__file__).parent
# For each function: how many addresses, then integers, then floats it takes.
ARGUMENTS = {
    "linear": (3, 3, 0),
    "enable_amx": (0, 0, 0),
    "attend": (3, 0, 0),
    "choose": (5, 3, 0),
    "guess": (8, 5, 1),
    "norm_rows": (3, 4, 1),
    "run_layers": (3, 1, 0),
    "slots_after": (3, 5, 0),
    "mark_ancestors": (2, 2, 0),
    "rank_nodes": (2, 2, 0),
    "best_nodes": (8, 3, 0),
    "merge_trees": (3, 3, 0),
    "longest_path": (8, 4, 0),
    "pack_paths": (4, 2, 0),
    "move_kv": (5, 6, 0),
}


@cache
def library() -> ctypes.CDLL | None:
    try:
        kernels = _load([*shlex.split(os.environ.get("CC") or "cc"), *FLAGS, f"-DLANES={LANES}"])
    except (OSError, subprocess.CalledProcessError) as error:
        said = getattr(error, "stderr", b"").decode(errors="replace").splitlines()
        cause = next((line for line in said if "error" in line), error)
        logging.getLogger(__name__).warning(
            f"The C kernels did not build ({cause}), so the CPU decodes more slowly. Install gcc, or set CC."
        )
        return None
    for name, (addresses, integers, floats) in ARGUMENTS.items():
        kinds = [ctypes.c_void_p] * addresses + [ctypes.c_long] * integers + [ctypes.c_float] * floats
        getattr(kernels, name).argtypes = kinds
    return kernels


def has_amx() -> bool:
    return bool((kernels := library()) and kernels.enable_amx())


def launch(name: str, tensors: Sequence[torch.Tensor], *sizes: int) -> bool:
    """False if there are no kernels. The tensors that it writes must already be contiguous."""
    if not (kernels := library()):
        return False
    tensors = [tensor.contiguous() for tensor in tensors]
    getattr(kernels, name)(*[tensor.data_ptr() for tensor in tensors], *sizes)
    return True


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _load(compiler: list[str]) -> ctypes.CDLL:
    # The compiler's macros name its version and this CPU's instructions, so no build can meet another CPU.
    macros = subprocess.run([*compiler, "-E", "-dM", "-x", "c", os.devnull], check=True, capture_output=True).stdout
    texts = [macros, shlex.join(compiler).encode(), *(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))]
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    kept = caches / "headstart" / f"kernels-{hashlib.sha256(b''.join(texts)).hexdigest()[:16]}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    with suppress(OSError):  # a home that cannot be written, or may hold no programs
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
            return ctypes.CDLL(str(_build(compiler, folder).replace(kept)))
    with tempfile.TemporaryDirectory() as folder:
        return ctypes.CDLL(str(_build(compiler, folder)))


def _build(compiler: list[str], folder: str) -> Path:
    built = Path(folder) / "kernels.so"
    subprocess.run([*compiler, "-o", built, *sorted(SOURCES.glob("*.c")), "-lm"], check=True, capture_output=True)
    return built
