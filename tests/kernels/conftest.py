import sys
import zlib
from pathlib import Path

import pytest
import torch

from spec_kernels import cpu_build

AMX_EMULATION = Path(__file__).with_name("amx_emulation.h")
# For each instruction set: the floats in a vector, the compiler's flags, and what the CPU needs to run it.
INSTRUCTION_SETS = {
    "native": (cpu_build.LANES, cpu_build.NATIVE_FLAGS, set()),
    "avx2": (8, ["-march=haswell"], {"avx2", "fma"}),
    "avx-vnni": (8, ["-march=haswell", "-mavxvnni"], {"avx_vnni"}),
    "avx512": (16, ["-march=skylake-avx512"], {"avx512bw", "avx512vl", "avx512dq"}),
    "portable": (8, [], set()),
    # The checksum makes a change to the header a new build.
    "emulated amx": (
        16,
        [*cpu_build.NATIVE_FLAGS, "-include", str(AMX_EMULATION), f"-DSUM={zlib.crc32(AMX_EMULATION.read_bytes())}"],
        set(),
    ),
}


@pytest.fixture(
    scope="session",
    params=[name if name == "native" else pytest.param(name, marks=pytest.mark.slow) for name in INSTRUCTION_SETS],
)
def built(request):
    lanes, flags, needed = INSTRUCTION_SETS[request.param]
    if sys.platform != "linux" and (needed or not cpu_build.library()):
        pytest.skip("this needs Linux, or a C compiler with OpenMP")
    if needed and not needed <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"this CPU has no {request.param}")
    return lanes, cpu_build.build(lanes, flags)


@pytest.fixture
def c_kernels(built, monkeypatch):
    """Runs a test on each instruction set that this CPU has, and on an odd number of threads."""
    lanes, library = built
    monkeypatch.setattr(cpu_build, "LANES", lanes)
    monkeypatch.setattr(cpu_build, "library", lambda: library)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
