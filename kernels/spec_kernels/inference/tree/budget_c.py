"""Launches the budget's kernels in csrc/tree_ops.c. Each function returns None for inputs that it does not support."""

import torch
from torch import Tensor

from spec_kernels import cpu_build
from spec_kernels.inference.tree.tree_ops import Nodes
from spec_kernels.inference.tree.tree_ops_c import is_supported


def share_budget(
    cum_logprobs: Tensor, log_calibrations: Tensor, costs: Tensor | None, max_nodes: int
) -> tuple[Tensor, Tensor, Tensor] | None:
    if costs is None or not is_supported(cum_logprobs):
        return None
    assert log_calibrations.dtype == costs.dtype == cum_logprobs.dtype and len(costs) > max_nodes
    batch, nodes = cum_logprobs.shape
    counts = cum_logprobs.new_empty(batch, dtype=torch.int64)
    results = counts, cum_logprobs.new_empty(batch), counts.new_empty((batch, nodes))
    workspace = counts.new_empty(batch * nodes)
    tensors = cum_logprobs, log_calibrations, costs, *results, workspace
    return results if cpu_build.launch("share_budget", tensors, batch, nodes, max_nodes) else None


def likeliest_first(
    tokens: Tensor, parents: Tensor, depths: Tensor, cum_logprobs: Tensor, counts: Tensor, size: int
) -> Nodes | None:
    assert size <= tokens.shape[1]
    if not is_supported(cum_logprobs):
        return None
    shape = len(tokens), size
    kept = tokens.new_empty(shape), parents.new_empty(shape), depths.new_empty(shape), cum_logprobs.new_empty(shape)
    tensors = tokens, parents, depths, cum_logprobs, counts, *kept
    return kept if cpu_build.launch("likeliest_first", tensors, *tokens.shape, size) else None
