"""Matrix products with a frozen weight, laid out beforehand for the few rows of a step."""

import timeit
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels import native

Product = Callable[[Tensor], Tensor]


def pack_linear(weight: Tensor, bias: Tensor | None) -> Product:
    """The fastest stand-in on this device for `F.linear(x, weight, bias)`, without gradients."""
    if weight.device.type == "cpu":
        if weight.dtype == torch.float32 and weight.shape[1] % 2 == 0 and native.library():
            return panel_product(weight, bias)
        if _onednn_supports(weight.dtype):
            return onednn_product(weight, bias, plain_single_row=_plain_wins_single_row(weight.dtype))
    return partial(F.linear, weight=weight, bias=bias)


def panel_product(weight: Tensor, bias: Tensor | None) -> Product:
    """The kernel of linear.c."""
    kernels, lanes = native.library(), native.LANES
    assert kernels is not None and weight.shape[1] % 2 == 0
    outputs, inputs = weight.shape
    # Most checkpoints are bf16 values. Storing them so halves the bytes read, and changes no bit.
    rounded = weight.bfloat16()
    narrow = torch.equal(rounded.float(), weight)
    halves = F.pad(rounded if narrow else weight, (0, 0, 0, -outputs % (2 * lanes))).unflatten(0, (-1, 2, lanes))
    panels = (halves.permute(0, 3, 2, 1) if narrow else halves.permute(0, 3, 1, 2)).contiguous()

    def product(x: Tensor) -> Tensor:
        assert x.dtype == torch.float32 and x.is_cpu and x.shape[-1] == inputs
        x = x.contiguous()
        out = x.new_empty((*x.shape[:-1], outputs))
        sizes = (x.numel() // inputs, inputs, outputs)
        kernels.linear(x.data_ptr(), panels.data_ptr(), out.data_ptr(), *sizes, narrow, torch.get_num_threads())
        return out if bias is None else out.add_(bias)

    return product


def onednn_product(weight: Tensor, bias: Tensor | None, plain_single_row: bool) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)

    def product(x: Tensor) -> Tensor:
        if plain_single_row and x.numel() == x.shape[-1]:
            return F.linear(x, weight, bias)
        return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")

    return product


def _onednn_supports(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


@cache
def _plain_wins_single_row(dtype: torch.dtype) -> bool:
    """The winner differs between CPUs. It is timed on more weights than a cache holds, as in a model."""
    weights, row = torch.ones(32, 1536, 1024, dtype=dtype), torch.ones(1, 1024, dtype=dtype)

    def seconds(plain: bool) -> float:
        products = [onednn_product(weight, None, plain) for weight in weights]
        return min(timeit.repeat(lambda: [product(row) for product in products], number=1, repeat=5))

    return seconds(plain=True) < seconds(plain=False)
