"""Records which variants of the Triton kernels a GPU would compile, without a GPU and without compiling."""

from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import pytest

from spec_kernels import dispatch


class Variant(NamedTuple):
    """Holds what Triton's own cache of compiled kernels is keyed by."""

    kernel: str
    arguments: tuple  # each one's name, its type, and its constant value or its divisibility
    options: str


@contextmanager
def triton_variants():
    """Yields a set that gains the `Variant` of every launch for CPU or meta tensors, in any thread.

    Each operation runs its Triton launcher, whose kernels are recorded instead of run. Its results then come from the
    reference implementation, so an engine decodes correctly, at the speed of plain torch, and also on a `Tape`.
    Load the model under `reference_only`, or C would draft, and not in float64, which never goes to Triton.

        with triton_variants() as variants:
            engine = start()
            at_start = set(variants)
            serve(engine)
        assert variants == at_start
    """
    pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    variants = set()

    def record(kernel, *args, grid, warmup, **keywords):
        values, kinds, options = _binder(kernel)(*args, **keywords)
        arguments = tuple((name, *kind) for name, kind in zip(values, kinds, strict=True))
        # Triton's launcher would cut off the high bits silently.
        too_large = [name for name, kind, _ in arguments if kind == "i32" and values[name] >= 2**31]
        assert not too_large, f"{kernel.__name__} takes {too_large} as int32"
        variants.add(Variant(kernel.__name__, arguments, str(options)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpretedFunction, "run", record)
        patch.setattr(JITFunction, "run", record)
        patch.setattr(dispatch, "TRITON_DEVICES", {"cpu", "meta"})
        patch.setattr(dispatch, "kernel_of", partial(_recording_kernel_of, dispatch.kernel_of))
        yield variants


def _recording_kernel_of(kernel_of, reference, language):
    launcher = kernel_of(reference, language) if language == "triton" else None

    def launch_and_compute(*args, **kwargs):
        unwritten = launcher(*args, **kwargs)
        return unwritten if args[0].is_meta else reference(*args, **kwargs)

    return launcher and launch_and_compute


@cache
def _binder(kernel):
    """Returns the function with which Triton specialises this kernel's arguments for an H100."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    compiled = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(compiled.signature, compiled.params, make_backend(GPUTarget("cuda", 90, 32)))
