"""Checks that every Triton kernel compiles for real GPUs, which needs no GPU."""

import json
import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

import spec_kernels

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}
ATTENTION = {"attend_split", "attend_spans", "grad_by_rows", "grad_by_keys"}


@pytest.mark.slow
def test_every_kernel_compiles_for_a100_and_h100_without_spills(tmp_path):
    pytest.importorskip("triton")
    package = Path(spec_kernels.__file__).parent
    paths = os.pathsep.join(map(str, [package.parent, Path(__file__).parents[2]]))
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    script = Path(__file__).with_name("compile_for_gpus.py")
    result = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    builds = list(map(json.loads, result.stdout.splitlines()))

    sources = "".join(path.read_text() for path in package.rglob("*_triton.py"))
    launched = set(re.findall(r"launch_triton\(\s*(\w+),", sources))
    assert {(build["kernel"], build["arch"]) for build in builds} == set(product(launched, SHARED_BYTES))
    for build in builds:
        assert build["shared"] <= SHARED_BYTES[build["arch"]], build
        assert build["spilled"] == 0, build
        assert build["tensor_cores"] or build["kernel"] not in ATTENTION, build
