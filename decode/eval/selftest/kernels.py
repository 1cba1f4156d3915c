"""Compares each kernel with its reference implementation, and times both."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from decode.core.hardware import seconds
from decode.eval.selftest.cases import Case
from spec_common.errors import first_line
from spec_kernels.dispatch import kernel_of

# These bound norm(found - expected) / norm(expected). In half precision, a reference implementation rounds every step.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}
CPU_TIMING_REPEATS = 10


def check_kernels(cases: Iterable[Case], language: str, dtype: torch.dtype, timed: bool) -> Iterator[dict[str, Any]]:
    """Yields a row of the report for each case whose operation has a kernel in `language`."""
    for case in cases:
        kernel = kernel_of(case.operation, language)
        if kernel is None:
            continue
        row: dict[str, Any] = {"name": case.operation.__name__, "case": case.description}
        try:
            measurements = {"error": _max_error(case, kernel)}
            if timed:
                measurements |= _timings(case, kernel)
            row |= measurements
            row["passed"] = row["error"] <= TOLERANCES[dtype]
        except Exception as error:  # A compiler or a driver may fail in any way, and the report should say so.
            row |= {"passed": False, "failure": first_line(error)}
        yield row


def _max_error(case: Case, kernel: Any) -> float:
    """Returns the largest error among the kernel's results. NaN counts as an error of 1."""

    def results_of(function: Any) -> list[Tensor]:
        args = tree_map_only(Tensor, torch.clone, case.args)  # Some operations change their arguments.
        return tree_leaves(case.results(function, args))

    found = results_of(kernel)
    expected = results_of(case.operation.__wrapped__)
    errors = [_error(*pair) for pair in zip(found, expected, strict=True)]
    return torch.tensor(errors).nan_to_num(1).max().item()


def _timings(case: Case, kernel: Any) -> dict[str, Any]:
    device = case.args[0].device
    timings: dict[str, Any] = {
        "seconds": _time(partial(case.results, kernel, case.args), device),
        # This key of the JSON report holds the reference implementation's time.
        "twin_seconds": _time(partial(case.results, case.operation.__wrapped__, case.args), device),
    }
    if case.sdpa:
        timings["sdpa_seconds"] = _time(case.sdpa, device)
    timings["bytes_per_second"] = None if case.bytes_moved is None else case.bytes_moved / timings["seconds"]
    return timings


def _error(found: Tensor, expected: Tensor) -> float:
    if not expected.is_floating_point():
        return float(not torch.equal(found, expected))
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def _time(call: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        return min(seconds(call, device) for _ in range(CPU_TIMING_REPEATS))
    from triton.testing import do_bench  # it empties the L2 cache before each call

    return do_bench(call, return_mode="median") / 1000
