"""Launches attention.c."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from spec_kernels import cpu_build
from spec_kernels.attention_options import AttentionOptions
from spec_kernels.inference.attention.metadata import AttentionMetadata


def tree_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    metadata: AttentionMetadata,
    options: AttentionOptions,
) -> Tensor | None:
    """None for what the kernel does not cover."""
    if not covers(keys, values) or options.window or options.softcap or not (kernels := cpu_build.library()):
        return None
    queries = queries if queries.stride(3) == 1 else queries.contiguous()
    batch, heads, new, _ = queries.shape
    out = queries.new_empty(batch, new, heads, values.shape[3])
    described = describe(keys, values, metadata, queries.stride()[:3], heads, options.scale)
    if not kernels.attend(described, queries.data_ptr(), out.data_ptr()):
        raise MemoryError
    return out


def covers(keys: Tensor, values: Tensor) -> bool:
    return keys.dtype == torch.float32 and keys.shape[3] % cpu_build.LANES == values.shape[3] % cpu_build.LANES == 0


def describe(
    keys: Tensor, values: Tensor, metadata: AttentionMetadata, strides: Sequence[int], heads: int, scale: float
) -> bytes:
    """`struct attention`. The layout keeps the tensors alive, so it takes any copy that has to be made."""
    assert keys.is_contiguous() and values.is_contiguous()
    metadata.page_table, metadata.context_lens = metadata.page_table.contiguous(), metadata.context_lens.contiguous()
    metadata.ancestors = None if metadata.ancestors is None else metadata.ancestors.contiguous()
    batch, new = metadata.positions.shape
    return struct.pack(
        "5P13lf0l",
        *map(cpu_build.address, (keys, values, metadata.page_table, metadata.context_lens, metadata.ancestors)),
        *(*strides, batch, heads, new, metadata.speculative, metadata.page_table.shape[1]),
        *(*keys.shape[1:], values.shape[3], torch.get_num_threads(), scale),
    )
