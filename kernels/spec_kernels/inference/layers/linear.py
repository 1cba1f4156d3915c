"""Chooses the fastest `LinearMethod` for a frozen weight on its device."""

import timeit
from functools import cache

import torch
from torch import Tensor

from spec_kernels import cpu_build
from spec_kernels.inference.layers.linear_method import DenseLinear, LinearMethod
from spec_kernels.inference.layers.packed_matrix import PackedMatrix


def pack_linear(weight: Tensor, bias: Tensor | None, weight_dtype: torch.dtype | None = None) -> LinearMethod:
    """Returns the fastest stand-in for `F.linear(x, weight, bias)`. `weight_dtype` lets a CPU round the weight."""
    if weight.device.type == "cpu" and weight.dtype != torch.float64:
        has_half_instructions = weight.dtype != torch.float32 and _onednn_supports(weight.dtype)
        if cpu_build.library() and (weight_dtype or not has_half_instructions):
            return PackedMatrix(weight, bias, weight_dtype)
        if _onednn_supports(weight.dtype):
            return OneDnnLinear(weight, bias, dense_for_one_row=_dense_wins_one_row(weight.dtype))
    return DenseLinear(weight, bias)


class OneDnnLinear(DenseLinear):
    """Multiplies with a copy of the weight that oneDNN has packed, for half precision and CPUs with no compiler."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dense_for_one_row: bool) -> None:
        super().__init__(weight, bias)
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)
        self.dense_for_one_row = dense_for_one_row

    def __call__(self, x: Tensor) -> Tensor:
        if self.dense_for_one_row and x.numel() == self.inputs:
            return super().__call__(x)
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


def _onednn_supports(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


@cache
def _dense_wins_one_row(dtype: torch.dtype) -> bool:
    """Times both ways, since the winner differs between CPUs. As in a model, the weights exceed the CPU's cache."""
    if torch.distributed.is_initialized():  # Ranks that share a model must round alike, and their timings may differ.
        return False
    weights = torch.ones(32, 1536, 1024, dtype=dtype)
    row = torch.ones(1, 1024, dtype=dtype)

    def seconds(dense: bool) -> float:
        methods = [OneDnnLinear(weight, None, dense) for weight in weights]
        return min(timeit.repeat(lambda: [method(row) for method in methods], number=1, repeat=5))

    return seconds(dense=True) < seconds(dense=False)
