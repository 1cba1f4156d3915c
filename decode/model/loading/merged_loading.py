"""Loads a Llama-style model for a GPU with its projections merged on the host, so that no GPU memory is stranded.

transformers loads all weights into one block of the GPU's allocator. Merging them there would copy more than half of
them, and leave holes in that block which the KV cache cannot use. Here each weight is allocated once, in its last form.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from decode.model.checkpoint import ModelCheckpoint
from decode.model.layers.fused_llama import projections_of, reason_not_to_fuse
from decode.model.layers.linear import can_merge, merge_linears
from decode.model.weight_loading import mapped_dtype, move_tensors
from heads.weights import stored_dtypes
from spec_kernels.inference.layers.linear_method import DenseLinear


def can_load_merged(source: ModelCheckpoint) -> bool:
    """The files must be safetensors, which the host maps without holding a copy."""
    is_fusable = reason_not_to_fuse(source.config, source.dtype, len(source.devices)) is None
    return (
        source.device.type != "cpu"
        and not source.quantization
        and is_fusable
        and bool(stored_dtypes(source.name, source.pinned_commit))
    )


def load_merged(source: ModelCheckpoint, **options: Any) -> Any:
    """Returns the transformers model on its device. The weights are mapped from their files and sent one at a time.

    An adapter has to be merged in the model's own dtype, so then the host may hold a copy of all the weights.
    """
    dtype = source.dtype if source.adapter else mapped_dtype(source.name, source.pinned_commit) or source.dtype
    convert = partial(_merge_and_move, device=source.device, dtype=source.dtype)
    return source.load_model(dtype=dtype, device_map=torch.device("cpu"), convert=convert, **options)


@torch.no_grad()
def _merge_and_move(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype, copy=True)

    def pack(weight: Tensor, bias: Tensor | None, _: torch.dtype | None) -> DenseLinear:
        return DenseLinear(move(weight), None if bias is None else move(bias))

    for layer in model.get_decoder().layers:
        for parent, names in projections_of(layer):
            if can_merge(parent, names):
                merge_linears(parent, names, None, pack)
    move_tensors(model, lambda name: device, dtype)
    model.config.dtype = dtype
