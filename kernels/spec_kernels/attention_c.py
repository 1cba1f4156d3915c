"""Launches attention.c."""

import torch
from torch import Tensor

from spec_kernels import native
from spec_kernels.layout import Layout


def tree_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    layout: Layout,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor | None:
    """None for what the kernel does not cover."""
    batch, heads, new, key_width = queries.shape
    _, page_size, kv_heads, value_width = values.shape
    covered = queries.dtype == torch.float32 and window is None and softcap is None and value_width % 8 == 0
    if not covered or queries.stride(3) != 1 or not (kernels := native.library()):
        return None
    assert keys.dtype == values.dtype == torch.float32 and keys.is_contiguous() and values.is_contiguous()
    page_table, context = layout.page_table.contiguous(), layout.context.contiguous()
    ancestors = None if layout.ancestors is None else layout.ancestors.contiguous()
    out = queries.new_empty(batch, new, heads, value_width)
    tensors = (queries, keys, values, page_table, context, ancestors, out)
    kernels.attend(
        *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
        *queries.stride()[:3],
        *(batch, heads, new, layout.speculative, page_table.shape[1]),
        *(page_size, kv_heads, key_width, value_width),
        torch.get_num_threads(),
        scale,
    )
    return out
