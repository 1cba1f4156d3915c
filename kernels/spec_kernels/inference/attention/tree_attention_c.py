"""Launches attention.c."""

import struct

import torch
from torch import Tensor

from spec_kernels import cpu_build
from spec_kernels.attention_options import AttentionOptions
from spec_kernels.inference.attention.cache_dtype import FP8
from spec_kernels.inference.attention.metadata import AttentionMetadata

MAX_HEAD_WIDTH = 256  # A task keeps its queries and its sums on the stack.


def tree_attention(
    queries: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, options: AttentionOptions
) -> Tensor | None:
    """Returns None for what the kernel does not cover."""
    kernels = cpu_build.library()
    if kernels is None or queries.dtype != torch.float32 or not covers(keys, values) or options.softcap:
        return None
    assert keys.is_contiguous() and values.is_contiguous()
    queries = queries if queries.stride(2) == 1 else queries.contiguous()
    rows, heads, _ = queries.shape
    sinks = None if options.sinks is None else options.sinks.float().contiguous()
    description = (
        describe_pass(metadata)
        + struct.pack(  # a `struct attention`
            "3P9lf0l",
            *(keys.data_ptr(), values.data_ptr(), cpu_build.address(sinks)),
            *(*queries.stride()[:2], heads),
            *(*keys.shape[1:], values.shape[3]),
            keys.itemsize,
            options.window or 0,
            options.scale,
        )
    )
    out = queries.new_empty(rows, heads, values.shape[3])
    if not kernels.tree_attention(description, queries.data_ptr(), out.data_ptr(), torch.get_num_threads()):
        raise MemoryError
    return out


def covers(keys: Tensor, values: Tensor) -> bool:
    """Tells whether the kernel can read this KV cache, for float32 queries."""
    widths_fit = all(x.shape[3] % cpu_build.LANES == 0 and x.shape[3] <= MAX_HEAD_WIDTH for x in (keys, values))
    return widths_fit and keys.dtype in (torch.float32, torch.bfloat16, FP8)


def describe_pass(metadata: AttentionMetadata) -> bytes:
    """Returns a `struct pass`."""
    _make_contiguous(metadata)
    tensors = metadata.page_table, metadata.context_lens, metadata.query_starts, metadata.positions, metadata.ancestors
    sizes = *metadata.page_table.shape, len(metadata.positions), metadata.max_tree_size, metadata.num_earlier_nodes
    return struct.pack("5P5l", *map(cpu_build.address, tensors), *sizes)


def _make_contiguous(metadata: AttentionMetadata) -> None:
    """Replaces the metadata's tensors in place, so that it keeps any copy alive while a kernel reads it."""
    metadata.query_starts = metadata.query_starts.contiguous()
    metadata.page_table = metadata.page_table.contiguous()
    metadata.context_lens = metadata.context_lens.contiguous()
    metadata.positions = metadata.positions.contiguous()
    if metadata.ancestors is not None:
        metadata.ancestors = metadata.ancestors.contiguous()
