"""Runs `selftest --full`, and prints and saves its report."""

import shutil
import signal
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from decode.constants import SELFTEST_MINUTES, SELFTEST_STAGES
from decode.eval.selftest.full.job import Check, Job
from decode.eval.selftest.full.runner import FAILED, PASSED, TIMED_OUT, Result, run_stages
from decode.eval.selftest.full.stages import plan_stages
from spec_common.atomic_io import write_json
from spec_common.console import log, out
from spec_common.errors import require

STAGES_SHARE = 0.95  # of --minutes. The rest is for starting, and for deleting the files.
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",  # A crash in native code then leaves a traceback.
}


def run(args: Namespace, device: torch.device, report: dict[str, Any]) -> None:
    """`report` describes the machine, and gains the stages' results."""
    seconds = 60 * (args.minutes or SELFTEST_MINUTES) * STAGES_SHARE
    environment = ENVIRONMENT if device.type == "cuda" else ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    results: list[Result] = []
    report |= {"passed": False, "stages": results}
    with _cleaning_up_on_sigterm(), TemporaryDirectory(prefix="headstart-selftest-") as folder:
        job = Job(Path(folder), report["shapes"], report["dtype"])
        groups = plan_stages(job, device, args.stage or SELFTEST_STAGES)
        if any(stage.name == "checkpoint" for group in groups for stage in group):
            _require_disk(job)
        for result in run_stages(groups, seconds, job.folder, environment):
            results.append(result)
            write_json(args.json, report)  # An interrupted run keeps the stages that have ended.
            log.print(f"{result['name']}: {_outcome(result)}")

    failed = [result["name"] for result in results if result["status"] in (FAILED, TIMED_OUT)]
    any_passed = any(result["status"] == PASSED for result in results)
    write_json(args.json, report | {"passed": any_passed and not failed})
    _print_results(results)
    require(not failed, f"These did not pass: {', '.join(failed)}. Please report this, and attach {args.json}.")
    require(any_passed, "Every stage was skipped, so nothing was tested. Choose another --stage.")
    log.print(f"Every stage that ran has passed. The report is in {args.json}.")


@contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    """Treats SIGTERM and a closed terminal as Ctrl-C. The stages would otherwise go on, and the model stay on disk."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _require_disk(job: Job) -> None:
    free_gib = shutil.disk_usage(job.folder).free / 2**30
    require(
        free_gib >= job.sizes.disk_gib,
        f"The random model and its training run need {job.sizes.disk_gib:g} GiB in {job.folder.parent}, which has "
        f"{free_gib:.1f} free. Set TMPDIR to a larger disk, or choose smaller --shapes.",
    )


def _print_results(results: Sequence[Result]) -> None:
    """Prints a line for each check, since the checks share too few figures to make a table."""
    for result in results:
        out.print(f"\n{result['name']} ({result['seconds']:.0f} s): {_outcome(result)}", style="bold")
        width = max((len(check["name"]) for check in result["checks"]), default=0)
        for check in result["checks"]:
            failure = "" if check["passed"] else f"FAILED: {check['failure']}  "
            out.print(f"  {check['name']:<{width}}  {failure}{_figures(check)}")


def _outcome(result: Result) -> str:
    status = result["status"]
    if status in (FAILED, TIMED_OUT):
        status = status.upper()
    return f"{status}: {result['reason']}" if "reason" in result else status


def _figures(check: Check) -> str:
    return " ".join(f"{key}={_number(value)}" for key, value in check["figures"].items())


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
