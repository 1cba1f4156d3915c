"""Builds the C kernels for the tests that call them directly."""

import sys

import pytest
import torch

from spec_kernels import cpu_build


@pytest.fixture(scope="session", params=[8, 16], ids="{} lanes".format)
def c_library(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_build, "LANES", request.param)
        return request.param, cpu_build.library.__wrapped__()


@pytest.fixture
def c_kernels(c_library, monkeypatch):
    """Runs the C kernels at both vector widths, whichever this CPU has, and on an odd number of threads."""
    lanes, library = c_library
    if library is None and sys.platform != "linux":
        pytest.skip("no C compiler with OpenMP")
    assert library, "the C kernels do not build"
    monkeypatch.setattr(cpu_build, "LANES", lanes)
    monkeypatch.setattr(cpu_build, "library", lambda: library)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
