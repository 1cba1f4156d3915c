"""Chooses between a twin and its Triton kernel."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch

Args = ParamSpec("Args")
Result = TypeVar("Result")

# Tests add "cpu" to run the kernels in Triton's interpreter.
TRITON_DEVICES = {"cuda"} if find_spec("triton") else set()


def has_kernel(twin: Callable[Args, Result]) -> Callable[Args, Result]:
    """Sends a call to the kernel when its first argument lies on a Triton device."""

    @cache
    def kernel() -> Callable[Args, Result]:
        return getattr(import_module(f"{twin.__module__}_triton"), twin.__name__)

    @wraps(twin)
    def operation(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        first: Any = args[0]
        # The kernels sum in fp32, which would defeat the purpose of a float64 run.
        use_kernel = first.device.type in TRITON_DEVICES and first.dtype != torch.float64
        return (kernel() if use_kernel else twin)(*args, **kwargs)

    return operation
