"""Launches scan.c."""

import struct

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from spec_kernels import cpu_build
from spec_kernels.inference.recurrent.metadata import AcceptedPaths, RecurrentMetadata
from spec_kernels.inference.recurrent.scan import ScanRecord, ScanWeights

MAX_KEY_WIDTH = 256  # A task keeps its tiles of the state on the stack.


def recurrent_scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    time_steps: Tensor,
    betas: Tensor | None,
    weights: ScanWeights,
    metadata: RecurrentMetadata,
    states: Tensor,
    record: ScanRecord,
) -> Tensor | None:
    """Returns None for what the kernel does not cover."""
    kernels = cpu_build.library()
    if kernels is None or not _covers(states, record):
        return None
    rows = len(values)
    assert rows <= len(record.gates)
    inputs = [None if x is None else x.float() for x in (queries, keys, values, time_steps, betas)]
    strides = [0 if x is None else x.stride(0) for x in inputs]
    out = states.new_empty(values.shape)
    if isinstance(out, FakeTensor):  # A dry run needs only the shapes.
        return out.to(values.dtype)
    tensors = *inputs, weights.rates, weights.time_step_bias, weights.skip, metadata.parents, metadata.slots, out
    numbers = *strides, rows, *weights.time_step_limits
    description = struct.pack("11P6l2f", *map(cpu_build.address, tensors), *numbers)  # a `struct scan`
    if not kernels.recurrent_scan(_describe_store(states, record), description, torch.get_num_threads()):
        raise MemoryError
    return out.to(values.dtype)


def commit_states(states: Tensor, record: ScanRecord, paths: AcceptedPaths) -> Tensor | None:
    kernels = cpu_build.library()
    if kernels is None or not _covers(states, record):
        return None
    tensors = paths.tensors
    description = struct.pack("5Pl", *map(Tensor.data_ptr, tensors), len(paths.lengths))  # a `struct paths`
    kernels.commit_states(_describe_store(states, record), description, len(states), torch.get_num_threads())
    return states


def _covers(states: Tensor, record: ScanRecord) -> bool:
    key_width, value_width = states.shape[-2:]
    return record.keys.dtype == torch.float32 and key_width <= MAX_KEY_WIDTH and value_width % cpu_build.LANES == 0


def _describe_store(states: Tensor, record: ScanRecord) -> bytes:
    """Returns a `struct store`."""
    slots, heads, key_width, value_width = states.shape[-4:]
    max_rows, keys_width = record.keys.shape[-2:]
    sizes = slots, max_rows, heads, keys_width // key_width, key_width, value_width
    return struct.pack("4P6l", states.data_ptr(), *map(Tensor.data_ptr, record), *sizes)
