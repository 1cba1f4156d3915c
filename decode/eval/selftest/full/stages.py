"""Lists the stages of the full self-test, with the command of each and its share of the time."""

import json
import sys
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch

from decode.eval.selftest.full.job import Check, Job, make_check
from decode.eval.selftest.full.runner import Stage
from decode.eval.selftest.full.training import fit_command, training_checks
from spec_common.errors import is_installed

CHECKOUT = Path(__file__).parents[4]  # It has the tests, unless the package was installed from a wheel.
BYTES_TO_TRAIN_8B = 38 * 2**30
KERNEL_TEST_PROCESSES = 4  # Compiling Triton's kernels takes most of those tests' time.


def plan_stages(job: Job, device: torch.device, names: Collection[str]) -> list[list[Stage]]:
    """Returns the named stages and those that they need, in groups. The stages of a group run side by side."""
    basic_command = [sys.executable, "-m", "decode", "selftest", f"--shapes={job.shapes}"]
    basic_command.append(f"--json={job.results('basic')}")
    parallel = [f"--numprocesses={KERNEL_TEST_PROCESSES}"] if is_installed("xdist") else []
    groups = [
        [
            _test_stage("kernel-tests", ["tests/kernels", *parallel], device),
            _test_stage("engine-tests", ["tests/decode/engine", "tests/invariants"], device),
            Stage("checkpoint", _own_command("checkpoint", job), share=110),
        ],
        [Stage("basic", basic_command, share=100, read_checks=partial(_basic_checks, job))],
        [
            Stage(
                "serving",
                _own_command("serving", job),
                share=170,
                read_checks=partial(_serving_checks, job),
                needs="checkpoint",
            )
        ],
        [
            Stage(
                "training",
                fit_command(job),
                share=195,
                read_checks=partial(training_checks, job),
                needs="checkpoint",
                reason_to_skip=_reason_not_to_train(job, device),
            )
        ],
    ]
    needed = {stage.needs for group in groups for stage in group if stage.name in names}
    chosen = [[stage for stage in group if stage.name in names or stage.name in needed] for group in groups]
    return [group for group in chosen if group]


def _own_command(name: str, job: Job) -> list[str]:
    return [sys.executable, "-m", __package__, name, str(job.folder), job.shapes, job.dtype]


def _test_stage(name: str, arguments: list[str], device: torch.device) -> Stage:
    reason = None
    if device.type != "cuda":
        reason = "it needs a GPU"
    elif not (CHECKOUT / "tests" / "kernels").is_dir():
        reason = "it needs a checkout of the source"
    elif not (is_installed("pytest") and is_installed("hypothesis")):
        reason = "it needs pytest and hypothesis"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu and not slow", *arguments]
    return Stage(name, command, share=110, reason_to_skip=reason, folder=CHECKOUT)


def _reason_not_to_train(job: Job, device: torch.device) -> str | None:
    if job.shapes != "8b":
        return None
    fits = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory >= BYTES_TO_TRAIN_8B
    return None if fits else "the 8B recipe needs a GPU of 40 GB, while --shapes 135m does not"


def _serving_checks(job: Job) -> list[Check]:
    path = job.results("serving")
    return json.loads(path.read_bytes()) if path.exists() else []


def _basic_checks(job: Job) -> list[Check]:
    """Turns the report of plain `selftest` into checks."""
    path = job.results("basic")
    if not path.exists():
        return []
    report = json.loads(path.read_bytes())
    checks = [make_check("memory bandwidth", {"gb_per_second": report["bytes_per_second"] / 1e9})]
    for row in report["kernels"]:
        times = {"us": row.get("seconds"), "reference_us": row.get("twin_seconds"), "sdpa_us": row.get("sdpa_seconds")}
        figures = {key: seconds * 1e6 for key, seconds in times.items() if seconds}
        rate = row.get("bytes_per_second")
        figures["of_the_bandwidth"] = rate / report["bytes_per_second"] if rate else None
        checks.append(_basic_check(f"{row['name']}, {row['case']}", row, figures))
    for row in report.get("decoding", ()):
        figures = {
            "step_ms": 1000 * row["step_seconds"],
            "of_the_bandwidth": report["limit_seconds"] / row["step_seconds"],
            "acceptance_length": row["acceptance_length"],
        }
        checks.append(_basic_check(f"{row['name']}, with graphs" if row["graphs"] else row["name"], row, figures))
    return checks


def _basic_check(name: str, row: Check, figures: dict[str, float | None]) -> Check:
    failure = None if row["passed"] else row.get("failure", "its error is too large")
    return make_check(name, figures | {"error": row.get("error")}, failure)
