"""A run of Llama layers over a paged cache, with as few operations as they can be written in."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spec_kernels.attention_options import AttentionOptions
from spec_kernels.dispatch import has_kernel
from spec_kernels.inference.attention.metadata import AttentionMetadata
from spec_kernels.inference.attention.tree_attention import tree_attention
from spec_kernels.inference.layers.linear_method import LinearMethod
from spec_kernels.inference.layers.norm_rope_silu import fused_add_rms_norm, rope_and_cache, silu_and_mul


@dataclass(frozen=True, eq=False)
class Layer:
    input_norm: Tensor | None
    qkv: LinearMethod
    head_norms: Tensor | None  # [2, E]
    out: LinearMethod
    mlp_norm: Tensor
    gate_up: LinearMethod
    down: LinearMethod
    attention: AttentionOptions


@dataclass(frozen=True)
class Settings:
    """What the layers of a model share, beside their shapes."""

    frequencies: Tensor  # [E / 2] float32
    rope_gain: float
    eps: float


@has_kernel
def run_layers(
    states: Tensor,  # [B, N, D]
    layers: Sequence[Layer],
    pages: Sequence[tuple[Tensor, Tensor]],  # each layer's keys and values, [pages, page_size, Hkv, E]
    metadata: AttentionMetadata,
    settings: Settings,
    beside: Tensor | None = None,  # [B, N, any]: attention reads it before the normed states, as EAGLE-3's does
    taps: Collection[int] = (),
) -> dict[int, Tensor]:  # each [B, N, D]
    """The states after as many layers as each of `taps` says, and after all of them."""
    rows, eps, tapped = states.shape[:2], settings.eps, {}
    angles = metadata.positions.reshape(-1, 1) * settings.frequencies.repeat(2)
    cos, sin = ((turn * settings.rope_gain).to(states.dtype) for turn in (angles.cos(), angles.sin()))
    # A layer's last sum is left to the next one's norm.
    states, update = states.flatten(0, 1), None
    for count, (layer, (keys, values)) in enumerate(zip(layers, pages, strict=True)):
        if layer.input_norm is None:
            x = states = states if update is None else states + update
        else:
            states, x = fused_add_rms_norm(states, update, layer.input_norm, eps)
        if count in taps:
            tapped[count] = states.unflatten(0, rows)
        x = x if beside is None else torch.cat([beside.flatten(0, 1), x], dim=1)
        qkv, slots = layer.qkv(x).unflatten(1, (-1, keys.shape[3])), (keys.flatten(0, 1), values.flatten(0, 1))
        queries = rope_and_cache(qkv, cos, sin, *slots, metadata.slots, layer.head_norms, eps).unflatten(0, rows)
        mixed = tree_attention(queries.transpose(1, 2), keys, values, metadata, layer.attention)
        states, x = fused_add_rms_norm(states, layer.out(mixed.reshape(len(x), -1)), layer.mlp_norm, eps)
        update = layer.down(silu_and_mul(layer.gate_up(x)))
    assert update is not None
    return tapped | {len(layers): (states + update).unflatten(0, rows)}
