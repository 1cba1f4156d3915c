"""Runs the `selftest` command, and prints and saves its report."""

import os
from argparse import Namespace
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from rich.table import Table

from decode.cli import selftest_full
from decode.core import hardware
from decode.core.hardware import Bandwidth, device_name
from decode.eval.selftest.cases import Cases
from decode.eval.selftest.decoding import check_decoding, load_random_target
from decode.eval.selftest.kernels import check_kernels
from decode.eval.selftest.model_sizes import MODELS
from decode.kv_cache.cache import free_bytes
from heads.weights import dtype_name
from spec_common.atomic_io import check_writable, write_json
from spec_common.console import log, out, print_report
from spec_common.errors import is_installed, require, require_positive
from spec_kernels import cpu_build, dispatch

BYTES_FOR_8B = 22 * 2**30  # the free GPU memory that the 8B shapes need
NUM_TOKENS = 64  # how many tokens each decoding check generates
NUM_INTERPRETED_TOKENS = 6
Row = dict[str, Any]


def run(args: Namespace) -> None:
    check_writable(args.json)
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    _check_full_flags(args, interpreted)
    device = torch.device("cpu") if interpreted else hardware.default_device()
    language = "triton" if device.type == "cuda" or interpreted else "c"
    _require_kernels(language, interpreted)
    shapes = args.shapes or _default_shapes(device, interpreted)
    dtype = _default_dtype(device)
    packages = ["torch", "transformers"]
    if language == "triton":
        packages.append("triton")
    report: Row = {
        "device": device_name(device),
        "kernel_language": f"{language}, interpreted" if interpreted else language,
        "shapes": shapes,
        "dtype": dtype_name(dtype),
        "versions": {package: version(package) for package in packages},
    }
    out.print("{device}: kernels in {kernel_language}, {shapes} shapes, {dtype}".format(**report))
    if args.full:
        selftest_full.run(args, device, report)
        return

    torch.manual_seed(0)
    with dispatch.backend(language, device.type), torch.no_grad():
        cases = Cases(MODELS[shapes], device, dtype)
        report["kernels"] = list(check_kernels(cases, language, dtype, timed=not interpreted))
        report["bytes_per_second"] = Bandwidth(device).sample()
        print_report(_kernel_table(report))
        write_json(args.json, report)  # It is saved now, in case decoding crashes the process.
        target = load_random_target(MODELS[shapes], dtype, device)
        report["decoding"] = list(check_decoding(target, NUM_INTERPRETED_TOKENS if interpreted else NUM_TOKENS))
    report["limit_seconds"] = target.weight_bytes / report["bytes_per_second"]
    print_report(_decoding_table(report))

    failed = [row["name"] for row in [*report["kernels"], *report["decoding"]] if not row["passed"]]
    write_json(args.json, report | {"passed": not failed})
    require(
        not failed, f"These failed: {', '.join(dict.fromkeys(failed))}. Please report this, and attach {args.json}."
    )
    log.print(f"All passed. The report is in {args.json}.")


def _check_full_flags(args: Namespace, interpreted: bool) -> None:
    require_positive(args, "minutes", prefix="--")
    require(args.full or not (args.minutes or args.stage), "--minutes and --stage need --full. Add it, or drop them.")
    require(
        not (args.full and interpreted),
        "--full cannot serve and train in Triton's interpreter, which is too slow. Unset TRITON_INTERPRET.",
    )


def _require_kernels(language: str, interpreted: bool) -> None:
    require(
        is_installed("triton") if language == "triton" else cpu_build.library(),
        "There are no kernels to test here. Install Triton for a GPU, or gcc for a CPU.",
    )
    require(
        not (interpreted and _major_minor("triton") == (3, 6) and _major_minor("numpy") >= (2, 4)),
        "Triton 3.6's interpreter cannot run loops with this NumPy. Run `pip install 'numpy<2.4'`, or update Triton.",
    )


def _default_shapes(device: torch.device, interpreted: bool) -> str:
    if interpreted:
        return "tiny"
    if device.type == "cuda" and free_bytes(device) > BYTES_FOR_8B:
        return "8b"
    return "135m"


def _default_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if hardware.gpu_has_bf16() else torch.float16


def _major_minor(package: str) -> tuple[int, ...]:
    return tuple(map(int, version(package).split(".")[:2]))


def _kernel_table(report: Row) -> Table:
    table = Table("Kernel", "Case", "Error", "µs", "Reference, µs", "SDPA, µs", "Of the bandwidth", "Result")
    for row in report["kernels"]:
        times = [_cell(row, key, _microseconds) for key in ("seconds", "twin_seconds", "sdpa_seconds")]
        share = _cell(row, "bytes_per_second", lambda rate: f"{rate / report['bytes_per_second']:.0%}")
        table.add_row(row["name"], row["case"], _cell(row, "error", "{:.0e}".format), *times, share, _result(row))
    return table


def _decoding_table(report: Row) -> Table:
    table = Table("Decoding", "Graphs", "Error", "Acceptance length", "Step, ms", "Of the bandwidth limit", "Result")
    for row in report["decoding"]:
        figures = f"{row['error']:.0e}", f"{row['acceptance_length']:.2f}", f"{row['step_seconds'] * 1e3:.2f}"
        share = f"{report['limit_seconds'] / row['step_seconds']:.0%}"
        table.add_row(row["name"], "yes" if row["graphs"] else "no", *figures, share, _result(row))
    return table


def _cell(row: Row, key: str, format_value: Callable[[float], str]) -> str:
    return "-" if row.get(key) is None else format_value(row[key])


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.0f}"


def _result(row: Row) -> str:
    return "passed" if row["passed"] else f"FAILED {row.get('failure', '')}"
