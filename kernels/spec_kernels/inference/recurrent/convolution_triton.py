"""Convolves in one program for each row and block of channels, and commits in one for each path, layer and block."""

import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.dispatch import launch_triton
from spec_kernels.inference.jit_triton import step_kernel
from spec_kernels.inference.recurrent.convolution import ConvWeights
from spec_kernels.inference.recurrent.metadata import AcceptedPaths, RecurrentMetadata

BLOCK_CHANNELS = 1024


@step_kernel(aligned=["taps", "bias", "history", "recorded", "out"])
def convolve_rows(
    inputs: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    parents: tl.tensor,
    slots: tl.tensor,
    history: tl.tensor,
    recorded: tl.tensor,
    out: tl.tensor,
    input_stride: tl.int64,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_SILU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    tl.store(recorded + row * CHANNELS + channels, tl.load(inputs + row * input_stride + channels, inside), inside)

    slot = tl.load(slots + row)
    history_end = history + (slot + 1) * (WIDTH - 1) * CHANNELS + channels
    sums = tl.load(bias + channels, inside)
    source = row  # A negative source counts back from the end of the history.
    for back in tl.static_range(WIDTH):
        new = tl.load(inputs + source * input_stride + channels, inside & (source >= 0), 0)
        committed = tl.load(history_end + source * CHANNELS, inside & (source < 0) & (slot >= 0), 0)
        tap = tl.load(taps + (WIDTH - 1 - back) * CHANNELS + channels, inside)
        sums += tap * (new.to(tl.float32) + committed.to(tl.float32))
        source = tl.where(source >= 0, tl.load(parents + source, source >= 0), source - 1)
    if HAS_SILU:
        sums *= tl.sigmoid(sums)
    tl.store(out + row * CHANNELS + channels, sums, inside)


@step_kernel(aligned=["history", "recorded"])
def append_inputs(
    history: tl.tensor,
    recorded: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    sources: tl.tensor,
    destinations: tl.tensor,
    num_slots: int,
    max_rows: int,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    path = tl.program_id(0)
    layer = tl.program_id(1).to(tl.int64)
    channels = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    length = tl.load(lengths + path)
    inside = (channels < CHANNELS) & (length > 0)
    source = tl.load(sources + path)
    source_end = history + (layer * num_slots + source + 1) * SIZE * CHANNELS + channels
    destination = history + (layer * num_slots + tl.load(destinations + path)) * SIZE * CHANNELS + channels
    path_rows = rows + tl.load(starts + path)
    # An entry that stays moves towards the start, so going up overwrites nothing that is still needed.
    for entry in tl.static_range(SIZE):
        step = length - SIZE + entry
        row = tl.load(path_rows + step, step >= 0, 0)
        new = tl.load(recorded + (layer * max_rows + row) * CHANNELS + channels, inside & (step >= 0), 0)
        kept = tl.load(source_end + step * CHANNELS, inside & (step < 0) & (source >= 0), 0)
        tl.store(destination + entry * CHANNELS, tl.where(step >= 0, new, kept), inside)


def causal_conv(
    inputs: Tensor, weights: ConvWeights, metadata: RecurrentMetadata, history: Tensor, recorded: Tensor
) -> Tensor:
    rows, channels = inputs.shape
    assert inputs.stride(1) == 1 and rows <= len(recorded)
    out = inputs.new_empty(rows, channels)
    launch_triton(
        convolve_rows,
        (rows, triton.cdiv(channels, BLOCK_CHANNELS)),
        *(inputs, weights.taps, weights.bias, metadata.parents, metadata.slots, history, recorded, out),
        inputs.stride(0),
        CHANNELS=channels,
        WIDTH=len(weights.taps),
        HAS_SILU=weights.has_silu,
        BLOCK=BLOCK_CHANNELS,
    )
    return out


def commit_history(history: Tensor, recorded: Tensor, paths: AcceptedPaths) -> Tensor:
    layers, num_slots, size, channels = history.shape
    launch_triton(
        append_inputs,
        (len(paths.lengths), layers, triton.cdiv(channels, BLOCK_CHANNELS)),
        *(history, recorded, *paths.tensors),
        *(num_slots, recorded.shape[1]),
        CHANNELS=channels,
        SIZE=size,
        BLOCK=BLOCK_CHANNELS,
    )
    return history
