"""Convolves each channel over a row and the tokens before it, which in a tree are its ancestors."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels.dispatch import has_kernel
from spec_kernels.inference.recurrent.metadata import NO_SLOT, AcceptedPaths, RecurrentMetadata


@dataclass(frozen=True)
class ConvWeights:
    taps: Tensor  # [W, C] in float32 or float64. The last one multiplies the row's own input.
    bias: Tensor  # [C], likewise
    has_silu: bool


@has_kernel
def causal_conv(
    inputs: Tensor,  # [T, C], whose rows may be strided
    weights: ConvWeights,
    metadata: RecurrentMetadata,
    history: Tensor,  # [slots, W - 1, C]: the last inputs of each committed text, oldest first
    recorded: Tensor,  # [at least T, C]: receives the inputs, for `commit_history`
) -> Tensor:  # [T, C]
    recorded[: len(inputs)] = inputs
    has_history = (metadata.slots != NO_SLOT)[:, None]
    sums = weights.bias
    # A negative source counts back from the end of the history.
    sources = torch.arange(len(inputs), device=inputs.device)
    for tap in weights.taps.flip(0):
        rows = sources.clamp(min=0)
        committed = torch.where(has_history, history[metadata.slots, sources.clamp(max=-1)], 0)
        sums = sums + tap * torch.where(sources[:, None] >= 0, inputs[rows], committed)
        sources = torch.where(sources >= 0, metadata.parents[rows], sources - 1)
    return (F.silu(sums) if weights.has_silu else sums).to(inputs.dtype)


@has_kernel
def commit_history(
    history: Tensor,  # [L, slots, W - 1, C], changed in place and returned
    recorded: Tensor,  # [L, at least T, C]
    paths: AcceptedPaths,
) -> Tensor:
    """Appends the inputs of each accepted path to its history, in all layers."""
    size = history.shape[2]
    before = torch.where((paths.sources != NO_SLOT)[:, None, None], history[:, paths.sources], 0)
    requests = torch.arange(len(paths.lengths), device=history.device)
    entries = []
    for entry in range(size):
        steps = paths.lengths - size + entry
        kept = before[:, requests, steps.clamp(max=-1)]
        entries.append(torch.where(steps[:, None] >= 0, recorded[:, paths.rows_at(steps)], kept))
    has_rows = (paths.lengths > 0)[:, None, None]
    after = torch.where(has_rows, torch.stack(entries, dim=2), history[:, paths.destinations])
    return history.index_copy_(1, paths.destinations, after)
