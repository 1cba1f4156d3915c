"""`python -m decode selftest`: what it runs, and its report."""

import os
from argparse import Namespace
from collections.abc import Callable
from importlib.metadata import version
from typing import Any
from unittest.mock import patch

import torch
from rich.table import Table

from decode.core import hardware
from decode.core.hardware import Bandwidth, device_name
from decode.eval.selftest.cases import Cases
from decode.eval.selftest.decoding import check_decoding, load_random_target
from decode.eval.selftest.kernels import check_kernels
from decode.eval.selftest.model_sizes import MODELS
from decode.kv_cache.cache import free_bytes
from heads.weights import dtype_name
from spec_common.atomic_io import check_writable, write_json
from spec_common.console import log, out
from spec_common.errors import is_installed, require
from spec_kernels import cpu_build, dispatch

BYTES_FOR_8B = 22 * 2**30
Row = dict[str, Any]


def run(args: Namespace) -> None:
    check_writable(args.json)
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    device = torch.device("cpu") if interpreted else hardware.default_device()
    on_cuda = device.type == "cuda"
    language = "triton" if on_cuda or interpreted else "c"
    require(
        is_installed("triton") if language == "triton" else cpu_build.library(),
        "There are no kernels to test here. Install Triton for a GPU, or gcc for a CPU.",
    )
    require(
        not (interpreted and _release("triton") == (3, 6) and _release("numpy") >= (2, 4)),
        "Triton 3.6's interpreter cannot run loops with this NumPy. Run `pip install 'numpy<2.4'`, or update Triton.",
    )
    shapes = args.shapes or (
        "tiny" if interpreted else "8b" if on_cuda and free_bytes(device) > BYTES_FOR_8B else "135m"
    )
    dtype = torch.float32
    if on_cuda:
        dtype = torch.bfloat16 if hardware.gpu_has_bf16() else torch.float16
    packages = ["torch", "transformers", *["triton"] * (language == "triton")]
    report: Row = {
        "device": device_name(device),
        "kernel_language": f"{language}, interpreted" if interpreted else language,
        "shapes": shapes,
        "dtype": dtype_name(dtype),
        "versions": {package: version(package) for package in packages},
    }
    out.print("{device}: kernels in {kernel_language}, {shapes} shapes, {dtype}".format(**report))

    torch.manual_seed(0)
    with patch.object(dispatch, "TRITON_DEVICES", {device.type} if language == "triton" else set()), torch.no_grad():
        report["kernels"] = list(check_kernels(Cases(MODELS[shapes], device, dtype), language, dtype, not interpreted))
        report["bytes_per_second"] = Bandwidth(device).sample()
        out.print(_kernel_table(report))
        write_json(args.json, report)  # in case decoding takes the process down
        target = load_random_target(MODELS[shapes], dtype, device)
        report["decoding"] = list(check_decoding(target, 6 if interpreted else 64))
    report["limit_seconds"] = target.weight_bytes / report["bytes_per_second"]
    out.print(_decoding_table(report))

    failed = [row["name"] for row in [*report["kernels"], *report["decoding"]] if not row["passed"]]
    write_json(args.json, report | {"passed": not failed})
    require(not failed, f"These failed: {', '.join(dict.fromkeys(failed))}. Please report it, with {args.json}.")
    log.print(f"All passed. The report is in {args.json}.")


def _release(package: str) -> tuple[int, ...]:
    return tuple(map(int, version(package).split(".")[:2]))


def _kernel_table(report: Row) -> Table:
    table = Table("Kernel", "Case", "Error", "µs", "Twin, µs", "SDPA, µs", "Of the bandwidth", "Result")
    for row in report["kernels"]:
        times = (_cell(row, key, lambda x: f"{x * 1e6:.0f}") for key in ("seconds", "twin_seconds", "sdpa_seconds"))
        share = _cell(row, "bytes_per_second", lambda x: f"{x / report['bytes_per_second']:.0%}")
        table.add_row(row["name"], row["case"], _cell(row, "error", "{:.0e}".format), *times, share, _result(row))
    return table


def _decoding_table(report: Row) -> Table:
    table = Table(
        "Decoding", "CudaGraphRunner", "Error", "Acceptance length", "Step, ms", "Of the bandwidth limit", "Result"
    )
    for row in report["decoding"]:
        figures = f"{row['error']:.0e}", f"{row['acceptance_length']:.2f}", f"{row['step_seconds'] * 1e3:.2f}"
        share = f"{report['limit_seconds'] / row['step_seconds']:.0%}"
        table.add_row(row["name"], "yes" if row["graphs"] else "no", *figures, share, _result(row))
    return table


def _cell(row: Row, key: str, show: Callable[[float], str]) -> str:
    return "-" if row.get(key) is None else show(row[key])


def _result(row: Row) -> str:
    return "passed" if row["passed"] else f"FAILED {row.get('failure', '')}"
