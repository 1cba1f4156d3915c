"""Finds the longest path of a draft tree that the target accepts."""

import torch
from torch import Tensor

from spec_kernels.dispatch import has_kernel


@has_kernel
def longest_path(
    tokens: Tensor,  # [B, N] int64; -1 marks padding
    parents: Tensor,  # [B, N] int64; the root, node 0, is its own parent
    depths: Tensor,  # [B, N] int64
    choices: Tensor,  # [B, N] int64: the target's token after each node
    stop_ids: Tensor,  # [B, S] int64, padded with -1
    remaining_tokens: Tensor,  # [B] int64: how many tokens a request may still emit, at least 1
    max_depth: int,
) -> tuple[Tensor, Tensor]:  # paths [B, K + 1] of nodes from the root, padded with 0; their lengths [B]
    """Returns each request's longest path whose tokens are the target's choices.

    A request emits the choices along its path, so the path ends where a choice is a stop id. Of equally long paths, the
    one that ends at the lowest node wins.
    """
    expected = choices.gather(1, parents)
    stopped = (expected[:, :, None] == stop_ids[:, None]).any(2)
    accepted = (depths == 0) | ((tokens == expected) & ~stopped & (depths < remaining_tokens[:, None]))
    # A node stays accepted only if all its ancestors are.
    for _ in range(max_depth - 1):
        accepted = accepted & accepted.gather(1, parents)
    depth, node = (depths * accepted).max(1, keepdim=True)

    # Walk from the last node up to the root, and then reverse that order.
    ancestors = [node]
    for _ in range(max_depth):
        ancestors.append(parents.gather(1, ancestors[-1]))
    steps_up = depth - torch.arange(max_depth + 1, device=depth.device)
    paths = torch.cat(ancestors, 1).gather(1, steps_up.clamp(min=0)) * (steps_up >= 0)
    return paths, depth[:, 0] + 1
