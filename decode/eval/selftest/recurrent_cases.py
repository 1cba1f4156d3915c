"""Makes arguments for the kernels of recurrent layers, at the shapes that a hybrid of a model's size has."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from decode.kv_cache.recurrent_store import RecurrentLayout, RecurrentShape, RecurrentStore
from spec_kernels.inference.recurrent.convolution import ConvWeights, causal_conv, commit_history
from spec_kernels.inference.recurrent.gated_norm import gated_rms_norm
from spec_kernels.inference.recurrent.metadata import NO_PARENT, NO_SLOT, AcceptedPaths, RecurrentMetadata
from spec_kernels.inference.recurrent.scan import ScanWeights, commit_states, recurrent_scan

CONV_WIDTH = 4
NUM_LAYERS = 2


def recurrent_calls(
    heads: int, width: int, nodes: int, randn: Callable[..., Tensor]
) -> Iterator[tuple[Any, str, tuple]]:
    """Yields an operation, a description and the arguments, for a binary tree after a committed state."""
    key_heads = heads if heads % 2 else heads // 2  # Each serves the same number of heads.
    parts = [key_heads * width, key_heads * width, heads * width]
    shape = RecurrentShape(sum(parts), CONV_WIDTH - 1, heads, key_heads, width, width)
    inputs = randn(nodes, shape.channels)
    store = RecurrentStore(RecurrentLayout(shape, [inputs.device] * NUM_LAYERS, inputs.dtype), num_slots=3)
    store.reserve(nodes)
    (history, states, conv_record, scan_record), layer = store.runs[0], store.layers[0]
    for tensor in (history, states, conv_record, *scan_record):
        tensor.uniform_(0, 1 / width)
    rows = torch.arange(nodes, device=inputs.device)
    metadata = RecurrentMetadata(torch.where(rows > 0, (rows - 1) // 2, NO_PARENT), torch.ones_like(rows), nodes)
    description = f"{nodes} nodes"

    conv_weights = ConvWeights(randn(CONV_WIDTH, shape.channels).float(), randn(shape.channels).float(), True)
    yield causal_conv, description, (inputs, conv_weights, metadata, layer.history, layer.conv_record)
    scan_weights = ScanWeights(-randn(heads).float().exp(), randn(heads).float(), randn(heads).float())
    for name, betas in [("delta rule", randn(nodes, heads)), ("Mamba2", None)]:
        arguments = *inputs.split(parts, dim=1), randn(nodes, heads), betas, scan_weights, metadata
        yield recurrent_scan, f"{description}, {name}", (*arguments, layer.states, layer.scan_record)
    norm_weight = randn(heads, width).float()
    yield gated_rms_norm, description, (randn(nodes, parts[2]), randn(nodes, parts[2]), norm_weight, 1e-6, False)

    starts, lengths, sources, destinations = rows.new_tensor([[0, 1], [1, 2], [NO_SLOT, 1], [0, 1]])
    paths = AcceptedPaths(rows, starts, lengths, sources, destinations, max_length=2)
    yield commit_history, "2 paths", (history, conv_record, paths)
    yield commit_states, "2 paths", (states, scan_record, paths)
