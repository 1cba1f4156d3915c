"""Runs one program per request: each node walks to the root, and the deepest with no rejected ancestor wins."""

import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.dispatch import launch_triton


@triton.jit(do_not_specialize=["nodes", "stops", "max_depth"])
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
    BLOCK_NODES: tl.constexpr,
    BLOCK_STOPS: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    tree_start = request * nodes
    stop = tl.arange(0, BLOCK_STOPS)
    stop_id = tl.load(stop_ids + request * stops + stop, stop < stops, -1)
    # Lanes past the end repeat the last node, and lose ties to it.
    node = tl.minimum(tl.arange(0, BLOCK_NODES), nodes - 1).to(tl.int64)
    depth = tl.load(depths + tree_start + node)
    accepted = depth < tl.load(remaining_tokens + request)
    for _ in range(max_depth):
        parent = tl.load(parents + tree_start + node)
        expected = tl.load(choices + tree_start + parent)
        not_stopped = tl.sum((expected[:, None] == stop_id[None, :]).to(tl.int32), 1) == 0
        accepted &= (node == 0) | ((tl.load(tokens + tree_start + node) == expected) & not_stopped)
        node = parent

    last_depth, last = tl.max(tl.where(accepted, depth, 0).to(tl.int32), 0, return_indices=True)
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
    launch_triton(
        find_path,
        (batch,),
        *(tensor.contiguous() for tensor in (tokens, parents, depths, choices, stop_ids, remaining_tokens)),
        paths,
        lengths,
        nodes,
        stops,
        max_depth,
        BLOCK_NODES=triton.next_power_of_2(nodes),
        BLOCK_STOPS=triton.next_power_of_2(stops),
    )
    return paths, lengths
