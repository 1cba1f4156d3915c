"""Runs a stack of Llama layers over a paged KV cache, in as few operations as they can be written in."""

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
    head_norms: Tensor | None  # [2, E]: the weights of the norms of queries and of keys
    out: LinearMethod
    mlp_norm: Tensor
    gate_up: LinearMethod
    down: LinearMethod
    attention: AttentionOptions


@dataclass(frozen=True)
class Settings:
    """Holds what the layers of a model share, beside their shapes."""

    frequencies: Tensor  # [E / 2] float32
    rope_gain: float
    eps: float


@dataclass(frozen=True, eq=False)
class LayerStack:
    """Binds layers to their part of one KV cache. Build it once, since the C kernel's description of it is kept."""

    layers: Sequence[Layer]
    pages: Sequence[tuple[Tensor, Tensor]]  # each layer's keys and values, [pages, page_size, Hkv, E]
    settings: Settings
    window_table: Tensor | None = None  # where the layers with a sliding window keep each page, if not in its place


@has_kernel
def run_layers(
    states: Tensor,  # [T, D]
    stack: LayerStack,
    metadata: AttentionMetadata,
    beside: Tensor | None = None,  # [T, any]: attention reads it before the normed states
    taps: Collection[int] = (),
) -> dict[int, Tensor]:  # each [T, D]
    """Returns the hidden states after as many layers as each of `taps` says, and after all of them."""
    settings = stack.settings
    angles = metadata.positions[:, None] * settings.frequencies.repeat(2)
    cos = (angles.cos() * settings.rope_gain).to(states.dtype)
    sin = (angles.sin() * settings.rope_gain).to(states.dtype)

    tapped = {}
    update = None  # A layer's last residual sum is left to the next layer's norm.
    for count, (layer, (keys, values)) in enumerate(zip(stack.layers, stack.pages, strict=True)):
        if layer.input_norm is None:
            states = states if update is None else states + update
            x = states
        else:
            states, x = fused_add_rms_norm(states, update, layer.input_norm, settings.eps)
        if count in taps:
            tapped[count] = states
        if beside is not None:
            x = torch.cat([beside, x], dim=1)

        qkv = layer.qkv(x).unflatten(1, (-1, keys.shape[3]))
        key_slots = keys.flatten(0, 1)
        value_slots = values.flatten(0, 1)
        own = metadata.through(stack.window_table) if layer.attention.window else metadata
        queries = rope_and_cache(qkv, cos, sin, key_slots, value_slots, own.slots, layer.head_norms, settings.eps)
        mixed = tree_attention(queries, keys, values, own, layer.attention)

        states, x = fused_add_rms_norm(states, layer.out(mixed.flatten(1)), layer.mlp_norm, settings.eps)
        update = layer.down(silu_and_mul(layer.gate_up(x)))
    assert update is not None
    tapped[len(stack.layers)] = states + update
    return tapped
