"""Launches llama_layers.c."""

import ctypes
import struct
from collections.abc import Collection
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spec_kernels import cpu_build
from spec_kernels.attention_options import AttentionOptions
from spec_kernels.inference.attention import tree_attention_c
from spec_kernels.inference.attention.metadata import AttentionMetadata
from spec_kernels.inference.layers.llama_layers import Layer, LayerStack
from spec_kernels.inference.layers.packed_matrix import PackedMatrix

_descriptions: WeakKeyDictionary[LayerStack, ctypes.Array | None] = WeakKeyDictionary()


def run_layers(
    states: Tensor,
    stack: LayerStack,
    metadata: AttentionMetadata,
    beside: Tensor | None = None,
    taps: Collection[int] = (),
) -> dict[int, Tensor] | None:
    """Returns None for what the kernel does not cover. It is one call into C, and one more for each all-reduce."""
    kernels = cpu_build.library()
    description = describe_stack(stack) if kernels and states.dtype == torch.float32 else None
    if kernels is None or description is None:
        return None
    beside = None if beside is None else beside.contiguous()
    assert stack.layers[0].qkv.inputs == states.shape[1] + (0 if beside is None else beside.shape[1])
    assert states.shape[:-1] == metadata.positions.shape

    count = len(stack.layers)
    tapped = {tap: states.new_empty(states.shape) for tap in taps if tap < count}
    tap_addresses = (ctypes.c_void_p * count)()
    for tap, tensor in tapped.items():
        tap_addresses[tap] = tensor.data_ptr()
    states = states.clone(memory_format=torch.contiguous_format)
    arguments = tree_attention_c.describe_pass(metadata), states.data_ptr(), cpu_build.address(beside), tap_addresses

    def run_blocks(start: int, end: int, update: Tensor | None) -> None:
        if not kernels.run_blocks(
            description, *arguments, cpu_build.address(update), start, end, torch.get_num_threads()
        ):
            raise MemoryError

    done = 0
    for end, all_reduce in stack.all_reduces.items():
        update = torch.empty_like(states)
        run_blocks(done, end, update)
        states += all_reduce(update)
        done = end
    if done < 2 * count:
        run_blocks(done, 2 * count, None)
    tapped[count] = states
    return tapped


def describe_stack(stack: LayerStack) -> ctypes.Array | None:
    """Returns a `struct layer_stack` that lives as long as `stack`, or None if the kernel does not cover it."""
    if stack not in _descriptions:
        _descriptions[stack] = _describe_stack(stack) if _covers(stack) else None
    return _descriptions[stack]


def _covers(stack: LayerStack) -> bool:
    plain_attention = AttentionOptions(stack.layers[0].attention.scale)
    return tree_attention_c.covers(*stack.pages[0]) and all(
        all(isinstance(method, PackedMatrix) for method in (layer.qkv, layer.out, layer.gate_up, layer.down))
        and layer.down.inputs % cpu_build.LANES == 0
        and layer.mlp_norm.dtype == torch.float32
        and layer.attention == plain_attention
        for layer in stack.layers
    )


def _describe_stack(stack: LayerStack) -> ctypes.Array:
    """The array of `struct layer` follows the stack in the same buffer."""
    header = struct.Struct("2P6l3f0l")
    layers = b"".join(_describe_layer(layer, *pages) for layer, pages in zip(stack.layers, stack.pages, strict=True))
    buffer = ctypes.create_string_buffer(bytes(header.size) + layers)
    first = stack.layers[0]
    keys = stack.pages[0][0]
    _, page_size, kv_heads, head_width = keys.shape
    header.pack_into(
        buffer,
        0,
        *(ctypes.addressof(buffer) + header.size, stack.settings.frequencies.data_ptr()),
        *(len(stack.layers), first.out.inputs // head_width, page_size, kv_heads, head_width),
        keys.itemsize,
        *(first.attention.scale, stack.settings.rope_gain, stack.settings.eps),
    )
    return buffer


def _describe_layer(layer: Layer, keys: Tensor, values: Tensor) -> bytes:
    assert keys.is_contiguous() and values.is_contiguous()
    matrices = [method.address for method in (layer.qkv, layer.out, layer.gate_up, layer.down)]  # type: ignore[attr-defined]
    tensors = layer.input_norm, layer.head_norms, layer.mlp_norm, keys, values
    return struct.pack("9P", *matrices, *map(cpu_build.address, tensors))
