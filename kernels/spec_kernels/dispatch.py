"""Dispatches each operation to its Triton kernel, its C kernel or its reference implementation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch

Args = ParamSpec("Args")
Result = TypeVar("Result")

# Tensors on these device types go to Triton. With "cpu" among them, the kernels run in Triton's interpreter.
TRITON_DEVICES = {"cuda"} if find_spec("triton") else set()
# Code may branch on the values of tensors on these device types. Tests that imitate a GPU on a CPU empty it.
READABLE_DEVICES = {"cpu"}
# This is process-wide, not a context variable, because autograd may run a backward pass on another thread.
_skip_launches = False


@cache
def kernel_of(operation: Callable[..., Any], language: str) -> Callable[..., Any] | None:
    """Returns the operation's launcher in `language` ("triton" or "c"), or None if it has none."""
    module_name = f"{operation.__module__}_{language}"
    if not find_spec(module_name):
        return None
    return getattr(import_module(module_name), operation.__name__, None)


def can_read(tensor: torch.Tensor) -> bool:
    """Says whether code may branch on the tensor's values, which is free on a CPU.

    Anywhere else a read would wait for the device, and would keep the step out of a CUDA graph.
    """
    return tensor.device.type in READABLE_DEVICES


def has_kernel(reference: Callable[Args, Result]) -> Callable[Args, Result]:
    """Makes a function in `x.py` call its namesake in `x_triton.py` or `x_c.py`, by its first argument's device.

    The decorated function runs where no kernel applies, and stays available as `__wrapped__`.
    """

    @wraps(reference)
    def operation(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        tensor: Any = args[0]
        # The kernels sum in fp32, which would defeat the purpose of a float64 run.
        if tensor.device.type in TRITON_DEVICES and tensor.dtype != torch.float64:
            kernel = kernel_of(reference, "triton")
            if kernel:
                # Triton launches on the current device, whichever device the tensors are on.
                if tensor.is_cuda and tensor.device.index != torch.cuda.current_device():
                    with torch.cuda.device(tensor.device):
                        return kernel(*args, **kwargs)
                return kernel(*args, **kwargs)
        if tensor.is_cpu:
            kernel = kernel_of(reference, "c")
            result = kernel(*args, **kwargs) if kernel else None
            if result is not None:
                return result
        return reference(*args, **kwargs)

    return operation


def launch_triton(kernel: Any, grid: tuple[int, ...], /, *args: Any, **kwargs: Any) -> None:
    """Runs `kernel[grid](*args, **kwargs)`, except inside `without_launches`. Every Triton launch must use it."""
    if not _skip_launches:
        kernel[grid](*args, **kwargs)


@contextmanager
def backend(language: str, device_type: str) -> Iterator[None]:
    """Makes operations on `device_type` use the kernels in `language` ("triton" or "c"), in every thread.

    Triton is used on no other device type until the block ends.
    """
    global TRITON_DEVICES
    assert language in ("triton", "c")
    previous = TRITON_DEVICES
    TRITON_DEVICES = {device_type} if language == "triton" else set()
    try:
        yield
    finally:
        TRITON_DEVICES = previous


@contextmanager
def without_launches(device_type: str) -> Iterator[None]:
    """Makes operations on fake tensors of `device_type` allocate what they would on a GPU, and launch no kernel."""
    global _skip_launches
    if not find_spec("triton"):
        yield
        return
    previous = _skip_launches
    _skip_launches = True
    try:
        with backend("triton", device_type):
            yield
    finally:
        _skip_launches = previous
