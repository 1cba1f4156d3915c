"""Launches stack.c."""

import struct
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spec_kernels import native
from spec_kernels.layout import Layout
from spec_kernels.linear import Panels
from spec_kernels.stack import Layer, Settings

# Of `struct layer`, all but the cache's addresses. Empty for a layer that the kernel does not cover.
_described: WeakKeyDictionary[Layer, bytes] = WeakKeyDictionary()


def run_layers(
    states: Tensor,
    layers: Sequence[Layer],
    pages: Sequence[tuple[Tensor, Tensor]],
    layout: Layout,
    settings: Settings,
    beside: Tensor | None = None,
) -> Tensor | None:
    """None for what the kernel does not cover."""
    described, (_, page_size, kv_heads, width) = [_describe(layer) for layer in layers], pages[0][0].shape
    if states.dtype != torch.float32 or width % 8 or not all(described) or not (kernels := native.library()):
        return None
    qkv, beside_width = layers[0].qkv, 0 if beside is None else beside.shape[2]
    assert isinstance(qkv, Panels) and qkv.inputs == beside_width + states.shape[2]
    assert pages[0][0].dtype == settings.frequencies.dtype == torch.float32 and layout.positions.dtype == torch.int64
    inputs = (layout.page_table, layout.context, layout.positions, layout.ancestors, settings.frequencies, beside)
    tensors = [None if tensor is None else tensor.contiguous() for tensor in inputs]
    whole_pass = struct.pack(
        "6P10l3f0l",
        *map(native.address, tensors),
        *(*states.shape[:2], layout.speculative, layout.page_table.shape[1], page_size),
        *(qkv.outputs // width - 2 * kv_heads, kv_heads, width, beside_width, torch.get_num_threads()),
        *(settings.rope_gain, settings.scale, settings.eps),
    )
    caches = (struct.pack("2P", keys.data_ptr(), values.data_ptr()) for keys, values in pages)
    each_layer = b"".join(weights + cache for weights, cache in zip(described, caches, strict=True))
    states = states.clone(memory_format=torch.contiguous_format)
    if not kernels.run_layers(whole_pass, each_layer, states.data_ptr(), len(layers)):
        raise MemoryError
    return states


def _describe(layer: Layer) -> bytes:
    if (known := _described.get(layer)) is None:
        panels = [p for p in (layer.qkv, layer.out, layer.gate_up, layer.down) if isinstance(p, Panels)]
        covered = len(panels) == 4 and panels[3].inputs % native.LANES == 0 and layer.window is None
        norms = map(native.address, (layer.input_norm, layer.head_norms, layer.mlp_norm))
        known = _described[layer] = struct.pack("7P", *(p.address for p in panels), *norms) if covered else b""
    return known
