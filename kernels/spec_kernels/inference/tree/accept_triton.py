"""One program a request: every node climbs to the root, and the deepest that never disagreed wins."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["nodes", "stops", "max_depth"])
def find_path(
    tokens: tl.tensor,
    parents: tl.tensor,
    depths: tl.tensor,
    choices: tl.tensor,
    stop_ids: tl.tensor,
    budgets: tl.tensor,
    paths: tl.tensor,
    lengths: tl.tensor,
    nodes: int,
    stops: int,
    max_depth: int,
    BLOCK_NODES: tl.constexpr,
    BLOCK_STOPS: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    tree, stop = request * nodes, tl.arange(0, BLOCK_STOPS)
    stop_id = tl.load(stop_ids + request * stops + stop, stop < stops, -1)
    # Lanes past the end repeat the last node, and lose ties to it.
    node = tl.minimum(tl.arange(0, BLOCK_NODES), nodes - 1).to(tl.int64)
    depth = tl.load(depths + tree + node)
    accepted = depth < tl.load(budgets + request)
    for _ in range(max_depth):
        parent = tl.load(parents + tree + node)
        wanted = tl.load(choices + tree + parent)
        goes_on = tl.sum((wanted[:, None] == stop_id[None, :]).to(tl.int32), 1) == 0
        accepted &= (node == 0) | ((tl.load(tokens + tree + node) == wanted) & goes_on)
        node = parent

    last_depth, last = tl.max(tl.where(accepted, depth, 0).to(tl.int32), 0, return_indices=True)
    tl.store(lengths + request, last_depth + 1)
    for step in range(max_depth + 1):
        level = max_depth - step
        tl.store(paths + request * (max_depth + 1) + level, tl.where(level <= last_depth, last, 0))
        last = tl.where(level <= last_depth, tl.load(parents + tree + last).to(tl.int32), last)


def longest_path(
    tokens: Tensor, parents: Tensor, depths: Tensor, choices: Tensor, stop_ids: Tensor, budgets: Tensor, max_depth: int
) -> tuple[Tensor, Tensor]:
    (batch, nodes), stops = tokens.shape, stop_ids.shape[1]
    paths, lengths = tokens.new_empty(batch, max_depth + 1), tokens.new_empty(batch)
    find_path[(batch,)](
        *(x.contiguous() for x in (tokens, parents, depths, choices, stop_ids, budgets)),
        paths,
        lengths,
        nodes,
        stops,
        max_depth,
        BLOCK_NODES=triton.next_power_of_2(nodes),
        BLOCK_STOPS=triton.next_power_of_2(stops),
    )
    return paths, lengths
