"""Launches llama_layers.c."""

import struct
from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spec_kernels import cpu_build
from spec_kernels.attention_options import AttentionOptions
from spec_kernels.inference.attention import tree_attention_c
from spec_kernels.inference.attention.metadata import AttentionMetadata
from spec_kernels.inference.layers.llama_layers import Layer, Settings
from spec_kernels.inference.layers.packed_matrix import PackedMatrix

# Of `struct layer`, all but the addresses of the cache and the tap. Empty for a layer that the kernel does not cover.
_described: WeakKeyDictionary[Layer, bytes] = WeakKeyDictionary()


def run_layers(
    states: Tensor,
    layers: Sequence[Layer],
    pages: Sequence[tuple[Tensor, Tensor]],
    metadata: AttentionMetadata,
    settings: Settings,
    beside: Tensor | None = None,
    taps: Collection[int] = (),
) -> dict[int, Tensor] | None:
    """None for what the kernel does not cover."""
    described, (kv_heads, width) = [_describe(layer) for layer in layers], pages[0][0].shape[2:]
    if not tree_attention_c.covers(*pages[0]) or not all(described) or not (kernels := cpu_build.library()):
        return None
    qkv, beside_width = layers[0].qkv, 0 if beside is None else beside.shape[2]
    assert isinstance(qkv, PackedMatrix) and qkv.inputs == beside_width + states.shape[2]
    assert states.dtype == settings.frequencies.dtype == torch.float32 and metadata.positions.dtype == torch.int64
    strides, heads = (states.shape[1] * qkv.outputs, width, qkv.outputs), qkv.outputs // width - 2 * kv_heads
    tensors = metadata.positions.contiguous(), settings.frequencies, None if beside is None else beside.contiguous()
    whole_pass = tree_attention_c.describe(*pages[0], metadata, strides, heads, layers[0].attention.scale)
    whole_pass += struct.pack("3Pl2f", *map(cpu_build.address, tensors), beside_width, settings.rope_gain, settings.eps)
    tapped = {count: states.new_empty(states.shape) for count in taps if count < len(layers)}
    each_layer = b"".join(
        weights + struct.pack("3P", keys.data_ptr(), values.data_ptr(), cpu_build.address(tapped.get(count)))
        for count, (weights, (keys, values)) in enumerate(zip(described, pages, strict=True))
    )
    states = states.clone(memory_format=torch.contiguous_format)
    if not kernels.run_layers(whole_pass, each_layer, states.data_ptr(), len(layers)):
        raise MemoryError
    return tapped | {len(layers): states}


def _describe(layer: Layer) -> bytes:
    if (known := _described.get(layer)) is None:
        panels = [p for p in (layer.qkv, layer.out, layer.gate_up, layer.down) if isinstance(p, PackedMatrix)]
        covered = (
            len(panels) == 4
            and panels[3].inputs % cpu_build.LANES == 0
            and layer.attention == AttentionOptions(layer.attention.scale)
        )
        norms = map(cpu_build.address, (layer.input_norm, layer.head_norms, layer.mlp_norm))
        known = _described[layer] = struct.pack("7P", *(p.address for p in panels), *norms) if covered else b""
    return known
