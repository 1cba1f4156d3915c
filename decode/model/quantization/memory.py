"""Estimates from a config alone how much memory a quantised target's layers take on a GPU."""

import math
from typing import Any

from torch import nn

from decode.model.quantization import mxfp4
from decode.model.quantization.kernel_choice import kernels_for
from decode.model.quantization.linear_kernels import Capability
from heads.quantization.schemes import MXFP4, Scheme, SchemeMap

HOPPER = (9, 0)


def bytes_on_gpu(model: Any, schemes: SchemeMap, capability: Capability, is_shard: bool) -> int:
    """Returns the bytes that a model's parameters take once it is loaded from a checkpoint with these schemes.

    `model` has plain weights in the half-precision type that it runs in, and may be a shard or lack storage.
    """
    output_layer = model.get_output_embeddings()
    total = 0
    for name, weight in model.named_parameters():
        path, _, last = name.rpartition(".")
        module = model.get_submodule(path)
        is_projection = type(module) is nn.Linear and last == "weight" and module is not output_layer
        is_stack = weight.ndim == 3 and hasattr(module, "has_gate")
        # A checkpoint has a module for each projection of each expert.
        stored_name = f"{path}.0.down_proj" if is_stack else path
        scheme = schemes.scheme_of(stored_name) if is_projection or is_stack else None
        if scheme == MXFP4 and mxfp4.reason_without_kernel(capability, weight.dtype, is_shard) is None:
            total += math.ceil(weight.numel() * mxfp4.BYTES_PER_WEIGHT)
        elif scheme and not schemes.ignores(stored_name) and kernels_for(scheme, weight.shape, capability):
            total += math.ceil(weight.numel() * _bytes_per_weight(scheme, weight.shape[-1]))
        else:
            total += weight.numel() * weight.itemsize
    return total


def _bytes_per_weight(scheme: Scheme, inputs: int) -> float:
    """A block has a scale in FP8 for NVFP4, and else four bytes: a float32, or a bfloat16 scale and offset."""
    rows, columns = scheme.block
    return scheme.bits / 8 + (1 if scheme.is_fp4 else 4) / (rows * (columns or inputs))
