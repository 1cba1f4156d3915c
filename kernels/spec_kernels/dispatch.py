"""Chooses between a twin and its kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar
from unittest.mock import patch

import torch

from spec_kernels import cpu_build

Args = ParamSpec("Args")
Result = TypeVar("Result")

# Tests add "cpu" to run the kernels in Triton's interpreter.
TRITON_DEVICES = {"cuda"} if find_spec("triton") else set()


@cache
def kernel_of(operation: Callable[..., Any], language: str) -> Callable[..., Any] | None:
    module = f"{operation.__module__}_{language}"
    return getattr(import_module(module), operation.__name__, None) if find_spec(module) else None


def can_read(tensor: torch.Tensor) -> bool:
    """Says whether code may branch on the tensor's values, which is free wherever the C kernels run.

    Anywhere else a read would wait for the device, and would keep the step out of a CUDA graph.
    """
    return tensor.is_cpu and cpu_build.library() is not None


def has_kernel(twin: Callable[Args, Result]) -> Callable[Args, Result]:
    """Sends a call to the function of the same name in `x_triton.py` or `x_c.py`, by its first argument."""

    kernel = partial(kernel_of, twin)

    @wraps(twin)
    def operation(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        first: Any = args[0]
        # The kernels sum in fp32, which would defeat the purpose of a float64 run.
        if first.device.type in TRITON_DEVICES and first.dtype != torch.float64 and (run := kernel("triton")):
            # Triton launches on the current device, wherever the tensors lie.
            if first.is_cuda and first.device.index != torch.cuda.current_device():
                with torch.cuda.device(first.device):
                    return run(*args, **kwargs)
            return run(*args, **kwargs)
        if first.is_cpu and (run := kernel("c")) and (result := run(*args, **kwargs)) is not None:
            return result
        return twin(*args, **kwargs)

    return operation


@contextmanager
def without_launches(device_type: str) -> Iterator[None]:
    """For fake tensors: operations allocate what they would on a GPU, and no kernel runs."""
    if not find_spec("triton"):
        yield
        return
    with (
        patch("triton.runtime.jit.KernelInterface.__getitem__", lambda *_: lambda *_, **__: None),
        patch(f"{__name__}.TRITON_DEVICES", {device_type}),
    ):
        yield
