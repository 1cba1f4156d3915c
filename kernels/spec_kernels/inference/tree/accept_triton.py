"""Runs one program per request: each node walks to the root, and the deepest with no rejected ancestor wins."""

import triton.language as tl
from torch import Tensor

from spec_kernels.dispatch import launch_triton
from spec_kernels.inference.jit_triton import step_kernel

BLOCK_NODES = tl.constexpr(128)
BLOCK_STOPS = tl.constexpr(16)


@step_kernel()
def find_path(
    tokens: tl.tensor,
    parents: tl.tensor,
    depths: tl.tensor,
    choices: tl.tensor,
    stop_ids: tl.tensor,
    remaining_tokens: tl.tensor,
    paths: tl.tensor,
    lengths: tl.tensor,
    nodes: int,
    stops: int,
    max_depth: int,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    tree_start = request * nodes
    last_depth = tl.zeros([], tl.int32)
    last = tl.zeros([], tl.int32)
    for first_node in range(0, nodes, BLOCK_NODES):
        # Lanes past the end repeat the last node, and lose ties to it.
        node = tl.minimum(first_node + tl.arange(0, BLOCK_NODES), nodes - 1).to(tl.int64)
        depth = tl.load(depths + tree_start + node)
        accepted = depth < tl.load(remaining_tokens + request)
        for _ in range(max_depth):
            parent = tl.load(parents + tree_start + node)
            expected = tl.load(choices + tree_start + parent)
            follows = tl.load(tokens + tree_start + node) == expected
            for first_stop in range(0, stops, BLOCK_STOPS):
                stop = first_stop + tl.arange(0, BLOCK_STOPS)
                stop_id = tl.load(stop_ids + request * stops + stop, stop < stops, -1)
                follows &= tl.sum((expected[:, None] == stop_id[None, :]).to(tl.int32), 1) == 0
            accepted &= (node == 0) | follows
            node = parent
        deepest, lane = tl.max(tl.where(accepted, depth, 0).to(tl.int32), 0, return_indices=True)
        last = tl.where(deepest > last_depth, first_node + lane, last)
        last_depth = tl.maximum(deepest, last_depth)

    tl.store(lengths + request, last_depth + 1)
    for step in range(max_depth + 1):
        level = max_depth - step
        tl.store(paths + request * (max_depth + 1) + level, tl.where(level <= last_depth, last, 0))
        last = tl.where(level <= last_depth, tl.load(parents + tree_start + last).to(tl.int32), last)


def longest_path(
    tokens: Tensor,
    parents: Tensor,
    depths: Tensor,
    choices: Tensor,
    stop_ids: Tensor,
    remaining_tokens: Tensor,
    max_depth: int,
) -> tuple[Tensor, Tensor]:
    batch, nodes = tokens.shape
    stops = stop_ids.shape[1]
    paths = tokens.new_empty(batch, max_depth + 1)
    lengths = tokens.new_empty(batch)
    inputs = [tensor.contiguous() for tensor in (tokens, parents, depths, choices, stop_ids, remaining_tokens)]
    launch_triton(find_path, (batch,), *inputs, paths, lengths, nodes, stops, max_depth)
    return paths, lengths
