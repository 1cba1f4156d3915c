"""Holds the operations between the matrix products of a Llama layer.

Each has a fused kernel, because on a GPU it would otherwise take several launches that do little work.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels.dispatch import has_kernel
from spec_kernels.inference.attention.cache_dtype import to_cache


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Applies RMS norm, and rounds where transformers does: before and after multiplying by the weight."""
    return weight * F.rms_norm(x.float(), weight.shape, None, eps).to(x.dtype)


@has_kernel
def fused_add_rms_norm(
    states: Tensor,  # [R, D]
    update: Tensor | None,  # [R, D]
    weight: Tensor,  # [D]
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Returns the residual sum `states + update`, and the RMS norm of that sum."""
    if update is not None:
        states = states + update
    return states, _rms_norm(states, weight, eps)


@has_kernel
def rope_and_cache(
    qkv: Tensor,  # [R, H + 2 * Hkv, E], contiguous
    cos: Tensor,  # [R, E], whose two halves are equal
    sin: Tensor,  # [R, E], likewise
    key_slots: Tensor,  # [slots, Hkv, E], changed in place
    value_slots: Tensor,  # [slots, Hkv, E], changed in place
    slots: Tensor,  # [R] int64
    head_norms: Tensor | None,  # [2, E]: Qwen3's weights for queries and for keys
    eps: float,
) -> Tensor:  # the queries [R, H, E]
    """Applies RoPE to queries and keys, and stores keys and values in the KV cache. Channel i pairs with i + E / 2."""
    kv_heads = key_slots.shape[1]
    queries, keys, values = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if head_norms is not None:
        queries = _rms_norm(queries, head_norms[0], eps)
        keys = _rms_norm(keys, head_norms[1], eps)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=2)
        return x * cos[:, None] + torch.cat([-second, first], dim=2) * sin[:, None]

    key_slots.index_copy_(0, slots, to_cache(rotate(keys), key_slots.dtype))
    value_slots.index_copy_(0, slots, to_cache(values, value_slots.dtype))
    return rotate(queries)


@has_kernel
def silu_and_mul(gate_up: Tensor) -> Tensor:  # [R, 2 * I], contiguous, to [R, I]
    """Returns silu(gate) * up, where gate and up are the two halves of each row."""
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up
