"""Packs the accepted paths of a batch, and moves their keys and values to directly follow the context."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels.dispatch import has_kernel
from spec_kernels.inference.attention.metadata import find_slots


@has_kernel
def pack_paths(
    paths: Tensor,  # [B, K + 1] int64: nodes from the root
    lengths: Tensor,  # [B] int64, the root included
) -> tuple[Tensor, Tensor]:  # starts [B + 1]; offsets [B * K], padded with -1
    """Joins the paths, so that request b accepted offsets[starts[b] : starts[b + 1]]. Node n has offset n - 1."""
    drafts = paths[:, 1:]
    starts = F.pad((lengths - 1).cumsum(0), (1, 0))
    levels = torch.arange(drafts.shape[1], device=paths.device)
    # Nodes that were not accepted go to an extra last element, which keeps every shape fixed.
    indices = torch.where(levels < lengths[:, None] - 1, starts[:-1, None] + levels, drafts.numel())
    offsets = paths.new_full((drafts.numel() + 1,), -1).scatter_(0, indices.flatten(), drafts.flatten() - 1)
    return starts, offsets[:-1]


@has_kernel
def move_kv(
    cache: Tensor,  # [L, pages, page_size, Hkv, E]: keys or values, changed in place
    page_table: Tensor,  # [B, P] int64
    context_lens: Tensor,  # [B] int64: also the position of each root
    starts: Tensor,  # [B + 1], from pack_paths
    offsets: Tensor,  # [B * K], from pack_paths
) -> Tensor:
    """Moves the entry of a request's i-th accepted node to i places after its root, in every layer of `cache`."""
    levels = torch.arange(len(offsets) // len(context_lens), device=cache.device)
    indices = starts[:-1, None] + levels
    sources = torch.where(indices < starts[1:, None], offsets[indices], levels)
    after_root = context_lens[:, None] + 1
    page_size = cache.shape[2]
    slots = cache.flatten(1, 2)
    moved = slots[:, find_slots(page_table, page_size, after_root + sources)]
    slots[:, find_slots(page_table, page_size, after_root + levels)] = moved
    return cache
