"""What lies between the matrix products of a Llama layer. On a GPU, each would be several launches of little work."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels.dispatch import has_kernel


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """It rounds where transformers does: before the weight, and after."""
    return weight * F.rms_norm(x.float(), weight.shape, None, eps).to(x.dtype)


@has_kernel
def fused_add_rms_norm(
    states: Tensor,  # [R, D]
    update: Tensor | None,  # [R, D]
    weight: Tensor,  # [D]
    eps: float,
) -> tuple[Tensor, Tensor]:  # the sum, and its RMS norm
    states = states if update is None else states + update
    return states, _rms_norm(states, weight, eps)


@has_kernel
def rope_and_cache(
    qkv: Tensor,  # [R, H + 2 * Hkv, E], contiguous
    cos: Tensor,  # [R, E] and
    sin: Tensor,  # [R, E], whose two halves are equal
    key_slots: Tensor,  # [slots, Hkv, E] and
    value_slots: Tensor,  # [slots, Hkv, E], changed in place
    slots: Tensor,  # [R] int64
    head_norms: Tensor | None,  # [2, E]: Qwen3's weights for queries and for keys
    eps: float,
) -> Tensor:  # the queries [R, H, E]
    """RoPE on queries and keys, whose channel i is paired with i + E / 2."""
    kv_heads = key_slots.shape[1]
    queries, keys, values = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if head_norms is not None:
        queries, keys = _rms_norm(queries, head_norms[0], eps), _rms_norm(keys, head_norms[1], eps)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=2)
        return x * cos[:, None] + torch.cat([-second, first], dim=2) * sin[:, None]

    key_slots.index_copy_(0, slots, rotate(keys))
    value_slots.index_copy_(0, slots, values)
    return rotate(queries)


@has_kernel
def silu_and_mul(gate_up: Tensor) -> Tensor:  # [R, 2 * I], contiguous, to [R, I]
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up
