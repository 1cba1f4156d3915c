"""Runs a stack of Llama layers over a paged KV cache, in as few operations as they can be written in."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from spec_kernels.attention_options import AttentionOptions
from spec_kernels.dispatch import has_kernel
from spec_kernels.inference.attention.metadata import AttentionMetadata
from spec_kernels.inference.attention.tree_attention import tree_attention
from spec_kernels.inference.layers.linear_method import LinearMethod
from spec_kernels.inference.layers.norm_rope_silu import fused_add_rms_norm, rope_and_cache, silu_and_mul

AllReduce = Callable[[Tensor], Tensor]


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
    # Where several ranks share a block, its last product gives a partial sum, and these return the whole.
    sum_out: AllReduce | None = None
    sum_down: AllReduce | None = None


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

    @cached_property
    def all_reduces(self) -> dict[int, AllReduce]:
        """Returns each all-reduce by the number of blocks before it. A layer has two blocks: attention and the MLP."""
        after_each_block = [function for layer in self.layers for function in (layer.sum_out, layer.sum_down)]
        return {count: function for count, function in enumerate(after_each_block, start=1) if function}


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

    def attend(index: int, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        layer = stack.layers[index]
        keys, values = stack.pages[index]
        key_slots = keys.flatten(0, 1)
        value_slots = values.flatten(0, 1)
        own = metadata.through(stack.window_table) if layer.attention.window else metadata
        queries = rope_and_cache(qkv, cos, sin, key_slots, value_slots, own.slots, layer.head_norms, settings.eps)
        return tree_attention(queries, keys, values, own, layer.attention)

    wanted = {*taps, len(stack.layers)}
    each = states_between_layers(states, stack.layers, settings, metadata.positions, attend, beside)
    return {count: found for count, found in enumerate(each) if count in wanted}


def states_between_layers(
    states: Tensor,  # [T, D]
    layers: Sequence[Layer],
    settings: Settings,
    positions: Tensor,  # [T]
    attend: Callable[[int, Tensor, Tensor, Tensor], Tensor],
    beside: Tensor | None = None,
) -> Iterator[Tensor]:
    """Yields the input of each layer before running it, and then the last one's output.

    `attend` takes a layer's index, its queries, keys and values [T, H + 2 Hkv, E], and RoPE's cosines and sines.
    """
    angles = positions[:, None] * settings.frequencies.repeat(2)
    cos = (angles.cos() * settings.rope_gain).to(states.dtype)
    sin = (angles.sin() * settings.rope_gain).to(states.dtype)

    update = None  # A layer's last residual sum is left to the next layer's norm.
    for index, layer in enumerate(layers):
        if layer.input_norm is None:
            states = states if update is None else states + update
            x = states
        else:
            states, x = fused_add_rms_norm(states, update, layer.input_norm, settings.eps)
        yield states
        if beside is not None:
            x = torch.cat([beside, x], dim=1)

        mixed = attend(index, layer.qkv(x).unflatten(1, (-1, angles.shape[1])), cos, sin)
        update = _summed(layer.out(mixed.flatten(1)), layer.sum_out)
        states, x = fused_add_rms_norm(states, update, layer.mlp_norm, settings.eps)
        update = _summed(layer.down(silu_and_mul(layer.gate_up(x))), layer.sum_down)
    assert update is not None
    yield states + update


def _summed(product: Tensor, all_reduce: AllReduce | None) -> Tensor:
    return all_reduce(product) if all_reduce else product
