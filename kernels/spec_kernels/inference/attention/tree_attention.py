"""Computes attention for packed prefill chunks and trees of new tokens over a paged KV cache."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels.attention_options import AttentionOptions, softmax_with_sinks
from spec_kernels.dispatch import can_read, has_kernel
from spec_kernels.inference.attention.cache_dtype import from_cache
from spec_kernels.inference.attention.metadata import AttentionMetadata

# Pages are gathered for a few requests at a time, so that the copy is read back from the CPU's cache.
GATHER_BYTES = 2**21


@has_kernel
def tree_attention(
    queries: Tensor,  # [T, H, E]
    keys: Tensor,  # [pages, page_size, Hkv, E], with the new tokens' keys already stored by `to_cache`
    values: Tensor,  # [pages, page_size, Hkv, Ev]
    metadata: AttentionMetadata,
    options: AttentionOptions,
) -> Tensor:  # [T, H, Ev]
    """Lets each token attend to the context, its ancestors and itself, up to `options.window` positions in all.

    NaN or infinity in a KV cache entry reaches the tokens that attend to that entry, and no others. Rows of padding
    get zeros.
    """
    if not can_read(queries):
        return _attend_densely(queries, keys, values, metadata, options)
    out = queries.new_zeros(*queries.shape[:2], values.shape[3])
    for rows, group in metadata.groups:
        if len(rows) == len(queries):
            return _attend_densely(queries, keys, values, group, options)
        out[rows] = _attend_densely(queries[rows], keys, values, group, options)
    return out


def _attend_densely(
    queries: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, options: AttentionOptions
) -> Tensor:
    """Pads every request to `max_query_len` rows."""
    queries = metadata.unpack(queries).transpose(1, 2)
    batch, heads, num_new, width = queries.shape
    _, page_size, kv_heads, _ = keys.shape
    # Heads that share keys become rows of one product, which reads those keys once.
    rows = queries.reshape(batch, kv_heads, -1, width)
    bias = metadata.bias(options.window, heads // kv_heads, queries.dtype)
    sinks = None if options.sinks is None else options.sinks[:, None].expand(-1, num_new).reshape(kv_heads, -1)

    def attend(rows: Tensor, page_table: Tensor, bias: Tensor) -> Tensor:
        pages = page_table.flatten()
        shape = (len(rows), bias.shape[3], kv_heads, -1)
        gathered_keys = from_cache(keys.index_select(0, pages), queries.dtype).view(shape).transpose(1, 2)
        gathered_values = from_cache(values.index_select(0, pages), queries.dtype).view(shape).transpose(1, 2)
        return masked_attention(rows, gathered_keys, gathered_values, bias, options.scale, options.softcap, sinks)

    request_bytes = metadata.page_table.shape[1] * page_size * kv_heads * width * keys.element_size()
    chunk_size = max(1, GATHER_BYTES // request_bytes)
    if batch <= chunk_size:
        out = attend(rows, metadata.page_table, bias)
    else:
        chunks = zip(rows.split(chunk_size), metadata.page_table.split(chunk_size), bias.split(chunk_size), strict=True)
        out = torch.cat([attend(*chunk) for chunk in chunks])
    return metadata.pack(out.reshape(batch, heads, num_new, -1).transpose(1, 2))


def masked_attention(
    queries: Tensor,  # [B, H, N, E]
    keys: Tensor,  # [B, H, S, E]
    values: Tensor,  # [B, H, S, Ev]
    mask: Tensor,  # broadcasts to [B, H, N, S]; False, or a bias of -inf, hides an entry
    scale: float,
    softcap: float | None = None,  # needs a mask that is a bias
    sinks: Tensor | None = None,  # [H, N]; needs a mask that is a bias
) -> Tensor:  # [B, H, N, Ev]
    """Computes attention in which a hidden entry has no effect, even if it holds NaN or infinity.

    A mask alone does not ensure that, because NaN - inf and 0 * NaN are both NaN.
    """

    def attend(keys: Tensor, values: Tensor) -> Tensor:
        if softcap is None and sinks is None:
            return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        scores = queries @ keys.mT * scale
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        return softmax_with_sinks(scores + mask, sinks) @ values

    if can_read(queries):
        out = attend(keys, values)
        if math.isfinite(out.sum(dtype=torch.float32)):
            return out
    # Entries that are not finite are zeroed, and the queries that attend to one get NaN afterwards.
    finite = keys.isfinite().all(dim=3) & values.isfinite().all(dim=3)
    visible = mask if mask.dtype == torch.bool else mask > -torch.inf
    affected = (visible & ~finite[:, :, None]).any(dim=3, keepdim=True)
    out = attend(keys.nan_to_num(0.0, 0.0, 0.0), values.nan_to_num(0.0, 0.0, 0.0))
    return out.masked_fill_(affected, torch.nan)
