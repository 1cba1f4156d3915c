"""Runs the gated delta rule or Mamba2's scan over chunks and trees, without keeping a state for each node.

Both are one recurrence. Each value head has a state S [K, V], and a row with key k, value v and query q does this:

    S = decay * S + outer(k, write * v - erase * (k @ S))
    output = read * (q @ S) + skip * v

`decay`, `write`, `erase` and `read` are the row's four gates. The L2 norms of the delta rule's keys and queries are
folded into them. Mamba2 erases nothing, and calls the keys B, the values x and the queries C.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels.dispatch import has_kernel
from spec_kernels.inference.recurrent.metadata import NO_PARENT, NO_SLOT, AcceptedPaths, RecurrentMetadata

NUM_GATES = 4
L2_NORM_EPS = 1e-6


@dataclass(frozen=True)
class ScanWeights:
    """Holds the weights [H] of a layer's value heads, in float32 or float64."""

    rates: Tensor  # A row's decay is exp(rate * time step), and the rates are negative.
    time_step_bias: Tensor
    skip: Tensor
    time_step_limits: tuple[float, float] = (0.0, torch.inf)


class ScanRecord(NamedTuple):
    """Receives what a commit needs of each row. It is about a hundredth of the size of the row's state."""

    keys: Tensor  # [..., at least T, Hk * K]
    values: Tensor  # [..., at least T, H * V]
    gates: Tensor  # [..., at least T, H, NUM_GATES], in the dtype of the states


@has_kernel
def recurrent_scan(
    queries: Tensor,  # [T, Hk * K]. Consecutive value heads share a key head. The rows of all inputs may be strided.
    keys: Tensor,  # [T, Hk * K]
    values: Tensor,  # [T, H * V]
    time_steps: Tensor,  # [T, H], before the bias and the softplus
    betas: Tensor | None,  # [T, H], before the sigmoid. With them it is the gated delta rule, and without them Mamba2.
    weights: ScanWeights,
    metadata: RecurrentMetadata,
    states: Tensor,  # [slots, H, K, V] in float32 or float64, only read
    record: ScanRecord,
) -> Tensor:  # [T, H * V]
    """Returns each row's output, as if its ancestors alone had followed the committed state."""
    count = len(queries)
    head_queries, head_keys, head_values = _by_head(queries, states), _by_head(keys, states), _split(values, states)
    gates = _gates(head_queries, head_keys, time_steps, betas, weights)
    record.keys[:count] = keys
    record.values[:count] = values
    record.gates[:count] = gates

    recent = states.new_zeros((metadata.reach, *states.shape[1:]))  # Row i leaves its state at i % reach.
    outputs = []
    for row, (parent, slot) in enumerate(zip(metadata.parents[:, None], metadata.slots[:, None], strict=True)):
        committed = torch.where(slot == NO_SLOT, 0, states[slot])
        before = torch.where(parent == NO_PARENT, committed, recent[parent % metadata.reach])[0]
        after = _advance(before, head_keys[row], head_values[row], gates[row])
        recent[row % metadata.reach] = after
        outputs.append((head_queries[row, :, :, None] * after).sum(1))
    mixed = gates[:, :, 3:] * torch.stack(outputs) + weights.skip[:, None] * head_values
    return mixed.flatten(1).to(values.dtype)


@has_kernel
def commit_states(
    states: Tensor,  # [L, slots, H, K, V], changed in place and returned
    record: ScanRecord,  # of all L layers
    paths: AcceptedPaths,
) -> Tensor:
    """Advances each state along its accepted path, in all layers."""
    current = torch.where(_by_request(paths.sources == NO_SLOT), 0, states[:, paths.sources])
    for step in range(paths.max_length):
        keys, values, gates = (tensor[:, paths.rows_at(step)] for tensor in record)
        advanced = _advance(current, _by_head(keys, states), _split(values, states), gates)
        current = torch.where(_by_request(paths.lengths > step), advanced, current)
    after = torch.where(_by_request(paths.lengths > 0), current, states[:, paths.destinations])
    return states.index_copy_(1, paths.destinations, after)


def _gates(queries: Tensor, keys: Tensor, time_steps: Tensor, betas: Tensor | None, weights: ScanWeights) -> Tensor:
    time_steps = F.softplus(time_steps + weights.time_step_bias).clamp(*weights.time_step_limits)
    decay = (weights.rates * time_steps).exp()
    if betas is None:
        return torch.stack([decay, time_steps, torch.zeros_like(decay), torch.ones_like(decay)], dim=2)
    key_scale = (keys.square().sum(2) + L2_NORM_EPS).rsqrt()
    query_scale = (queries.square().sum(2) + L2_NORM_EPS).rsqrt()
    write = betas.to(decay.dtype).sigmoid() * key_scale
    return torch.stack([decay, write, write * key_scale * decay, query_scale * keys.shape[2] ** -0.5], dim=2)


def _advance(states: Tensor, keys: Tensor, values: Tensor, gates: Tensor) -> Tensor:
    """Applies one row to states [..., H, K, V]."""
    decay, write, erase, _ = gates.split(1, dim=-1)
    update = write * values - erase * (keys[..., None] * states).sum(-2)
    return decay[..., None] * states + keys[..., None] * update[..., None, :]


def _by_head(keys: Tensor, states: Tensor) -> Tensor:
    """Gives each value head its own copy [..., H, K] of some keys or queries."""
    heads, key_width, _ = states.shape[-3:]
    keys = keys.unflatten(-1, (-1, 1, key_width)).to(states.dtype)
    return keys.expand(*keys.shape[:-2], heads // keys.shape[-3], key_width).flatten(-3, -2)


def _split(values: Tensor, states: Tensor) -> Tensor:
    return values.unflatten(-1, (states.shape[-3], -1)).to(states.dtype)


def _by_request(flags: Tensor) -> Tensor:
    return flags[:, None, None, None]
