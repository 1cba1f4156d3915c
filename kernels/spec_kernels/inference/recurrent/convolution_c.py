"""Launches convolution.c."""

import struct

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from spec_kernels import cpu_build
from spec_kernels.inference.recurrent.convolution import ConvWeights
from spec_kernels.inference.recurrent.metadata import AcceptedPaths, RecurrentMetadata


def causal_conv(
    inputs: Tensor, weights: ConvWeights, metadata: RecurrentMetadata, history: Tensor, recorded: Tensor
) -> Tensor | None:
    """Returns None for what the kernel does not cover."""
    kernels = cpu_build.library()
    rows, channels = inputs.shape
    if kernels is None or history.dtype != torch.float32 or channels % cpu_build.LANES:
        return None
    assert inputs.stride(1) == 1 and rows <= len(recorded)
    floats = inputs.float()
    out = floats.new_empty(rows, channels)
    if isinstance(out, FakeTensor):  # A dry run needs only the shapes.
        return out.to(inputs.dtype)
    tensors = floats, weights.taps, weights.bias, metadata.parents, metadata.slots, history, recorded, out
    sizes = rows, floats.stride(0), channels, len(weights.taps), weights.has_silu
    description = struct.pack("8P5l", *map(Tensor.data_ptr, tensors), *sizes)  # a `struct convolution`
    kernels.causal_conv(description, torch.get_num_threads())
    return out.to(inputs.dtype)


def commit_history(history: Tensor, recorded: Tensor, paths: AcceptedPaths) -> Tensor | None:
    kernels = cpu_build.library()
    if kernels is None or history.dtype != torch.float32:
        return None
    tensors = history, recorded, *paths.tensors
    sizes = len(paths.lengths), *history.shape, recorded.shape[1]
    description = struct.pack("7P6l", *map(Tensor.data_ptr, tensors), *sizes)  # a `struct history_commit`
    kernels.commit_history(description, torch.get_num_threads())
    return history
