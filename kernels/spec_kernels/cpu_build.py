"""Builds the C kernels for this CPU. Without a compiler, their callers fall back on torch."""

import ctypes
import fcntl
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
FLAGS = ("-O2", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")
NATIVE_FLAGS = ("-march=native",)
SOURCES = Path(__file__).with_name("csrc")
# This says how many addresses, then integers, then floats each function takes.
ARGUMENTS = {
    "linear": (3, 2, 0),
    "has_bfloat16_dot": (0, 0, 0),
    "is_faster_alone": (0, 0, 0),
    "set_threads": (0, 1, 0),
    "tree_attention": (3, 1, 0),
    "choose": (5, 3, 0),
    "filter_logits": (5, 3, 0),
    "top_drafts": (8, 5, 1),
    "norm_rows": (3, 2, 1),
    "run_blocks": (6, 3, 0),
    "extend_draft_network": (5, 1, 0),
    "draft_tree": (3, 1, 0),
    "locate_rows": (5, 5, 0),
    "mark_ancestors": (2, 2, 0),
    "rank_nodes": (2, 2, 0),
    "best_nodes": (8, 3, 0),
    "likeliest_first": (9, 3, 0),
    "share_budget": (7, 3, 0),
    "merge_trees": (3, 3, 0),
    "longest_path": (8, 4, 0),
    "pack_paths": (4, 2, 0),
    "move_kv": (5, 6, 0),
    "causal_conv": (1, 1, 0),
    "commit_history": (1, 1, 0),
    "recurrent_scan": (2, 1, 0),
    "commit_states": (2, 2, 0),
    "gated_rms_norm": (4, 5, 1),
}


@cache
def library() -> ctypes.CDLL | None:
    """Returns the kernels for this CPU, or None with a warning if they cannot be built."""
    try:
        return build(LANES, NATIVE_FLAGS)
    except (OSError, subprocess.CalledProcessError) as error:
        output = getattr(error, "stderr", b"").decode(errors="replace").splitlines()
        cause = next((line for line in output if "error" in line), error)
        logging.getLogger(__name__).warning(
            f"The C kernels did not build ({cause}), so the CPU decodes more slowly. Install gcc, or set CC."
        )
        return None


def build(lanes: int, target_flags: Sequence[str]) -> ctypes.CDLL:
    """Compiles the kernels for vectors of so many floats and for the instruction sets that the flags name."""
    kernels = _load([*shlex.split(os.environ.get("CC") or "cc"), *FLAGS, *target_flags, f"-DLANES={lanes}"])
    for name, (addresses, integers, floats) in ARGUMENTS.items():
        kinds = [ctypes.c_void_p] * addresses + [ctypes.c_long] * integers + [ctypes.c_float] * floats
        getattr(kernels, name).argtypes = kinds
    return kernels


def has_bfloat16_dot() -> bool:
    """Tells whether rounding the inputs to bfloat16 makes a product faster. With AMX it does not."""
    kernels = library()
    return bool(kernels and kernels.has_bfloat16_dot())


@contextmanager
def one_thread_if_contended() -> Iterator[None]:
    """Runs the block on one thread, in torch too, if other processes have lately kept the kernels' threads waiting.

    It sets OpenMP's count for this thread alone. `torch.set_num_threads` would also clear oneDNN's cache each time.
    """
    kernels = library()
    if kernels is None or not kernels.is_faster_alone():
        yield
        return
    threads = torch.get_num_threads()
    kernels.set_threads(1)
    try:
        yield
    finally:
        kernels.set_threads(threads)


def launch(name: str, tensors: Sequence[torch.Tensor], *sizes: int) -> bool:
    """Calls a kernel, or returns false if there are none. The tensors that it writes must already be contiguous."""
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
    cache_folder = caches / "headstart"
    stem = f"kernels-{_digest(b''.join(texts))}"
    # A library's name ends with the digest of its contents, because loading a damaged one can kill the process.
    for kept in cache_folder.glob(f"{stem}*.so"):
        with suppress(OSError):
            if kept.name == f"{stem}-{_digest(kept.read_bytes())}.so":
                return ctypes.CDLL(str(kept))
            kept.unlink()
    # The cache may be full or read-only, or on a disk that does not allow programs.
    with suppress(OSError, subprocess.CalledProcessError), _build_folder(cache_folder) as folder:
        built = _build(compiler, folder)
        kept = built.replace(cache_folder / f"{stem}-{_digest(built.read_bytes())}.so")
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as folder:
        return ctypes.CDLL(str(_build(compiler, folder)))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@contextmanager
def _build_folder(cache_folder: Path) -> Iterator[str]:
    """Yields a temporary folder in the cache. If no other build is running, it first removes those of killed builds."""
    cache_folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(cache_folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Another build holds the lock, or the file system has no locks.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for abandoned in cache_folder.glob("tmp*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_SH)
        with tempfile.TemporaryDirectory(prefix="tmp", dir=cache_folder) as folder:
            yield folder
    finally:
        os.close(lock)


def _build(compiler: list[str], folder: str) -> Path:
    built = Path(folder) / "kernels.so"
    subprocess.run([*compiler, "-o", built, *sorted(SOURCES.glob("*.c")), "-lm"], check=True, capture_output=True)
    return built
