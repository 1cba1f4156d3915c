"""Declares the Triton kernels of decoding, so that each has a few compiled variants which a warm-up can reach.

Left to itself, Triton compiles a kernel again whenever a pointer gains or loses 16-byte alignment, and whenever an
integer becomes 1 or a multiple of 16. In a server, each of those would stall every request for a second or more.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import triton
import triton.language as tl


def step_kernel(aligned: Collection[str] = ()) -> Callable[[Callable[..., None]], Any]:
    """Works as `triton.jit`, but specialises only on dtypes, `None`, constants and the pointers named in `aligned`.

    Name a pointer there if its loads gain from vectors, and it points to weights, the KV cache or whole rows of
    activations. A constant may follow the model, but never a step's sizes: loop over blocks of a fixed size instead.
    """

    def declare(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters
        names = [name for name, parameter in parameters.items() if parameter.annotation is not tl.constexpr]
        assert set(aligned) <= set(names), f"{function.__name__} has no parameter {set(aligned) - set(names)}"
        return triton.jit(function, do_not_specialize=[name for name in names if name not in aligned])

    return declare
