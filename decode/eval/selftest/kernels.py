"""Holds each kernel against its twin, and times both."""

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

# Of the difference's norm against the result's. Half precision rounds a twin's every step.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}


def check_kernels(cases: Iterable[Case], language: str, dtype: torch.dtype, timed: bool) -> Iterator[dict[str, Any]]:
    for case in cases:
        if kernel := kernel_of(case.operation, language):
            row: dict[str, Any] = {"name": case.operation.__name__, "case": case.about}
            try:
                row |= _check(case, kernel, timed)
                yield row | {"passed": row["error"] <= TOLERANCES[dtype]}
            except Exception as error:  # a compiler or a driver may fail in any way, and the report should say so
                yield row | {"passed": False, "failure": first_line(error)}


def _check(case: Case, kernel: Any, timed: bool) -> dict[str, Any]:
    twin = case.operation.__wrapped__
    found, expected = (case.results(f, tree_map_only(Tensor, torch.clone, case.args)) for f in (kernel, twin))
    errors = [_error(*pair) for pair in zip(tree_leaves(found), tree_leaves(expected), strict=True)]
    row: dict[str, Any] = {"error": torch.tensor(errors).nan_to_num(1).max().item()}
    if timed:
        calls = {
            "seconds": partial(case.results, kernel, case.args),
            "twin_seconds": partial(case.results, twin, case.args),
        }
        calls |= {"sdpa_seconds": partial(case.sdpa)} if case.sdpa else {}
        row |= {key: _time(call, case.args[0].device) for key, call in calls.items()}
        row["bytes_per_second"] = case.bytes_moved and case.bytes_moved / row["seconds"]
    return row


def _error(found: Tensor, expected: Tensor) -> float:
    if not expected.is_floating_point():
        return float(not torch.equal(found, expected))
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def _time(call: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        return min(seconds(call, device) for _ in range(10))
    from triton.testing import do_bench  # it empties the L2 cache before each call

    return do_bench(call, return_mode="median") / 1000
