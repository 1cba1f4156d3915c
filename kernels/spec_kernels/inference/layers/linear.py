"""Matrix products with a frozen weight, laid out beforehand for the few rows of a step."""

import timeit
from array import array
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels import cpu_build

Product = Callable[[Tensor], Tensor]
STORAGES = (torch.float32, torch.bfloat16, torch.int8)  # in the order of linear.h
AMX_STORAGE, AMX_BLOCK = len(STORAGES), 32


def pack_linear(weight: Tensor, bias: Tensor | None, storage: torch.dtype | None = None) -> Product:
    """The fastest stand-in on this device for `F.linear(x, weight, bias)`, without gradients.

    `storage` allows the C kernel to round the weights to that type.
    """
    if weight.device.type == "cpu" and weight.dtype != torch.float64:
        has_instructions = weight.dtype != torch.float32 and _onednn_supports(weight.dtype)
        if weight.shape[1] % 2 == 0 and cpu_build.library() and (storage or not has_instructions):
            return Panels(weight, bias, storage)
        if _onednn_supports(weight.dtype):
            return onednn_product(weight, bias, plain_single_row=_plain_wins_single_row(weight.dtype))
    return partial(F.linear, weight=weight, bias=bias)


class Panels:
    """The kernel of linear.c or linear_amx.c, which works in fp32 however the weights are stored."""

    def __init__(self, weight: Tensor, bias: Tensor | None, storage: torch.dtype | None = None) -> None:
        kernels, lanes = cpu_build.library(), cpu_build.LANES
        assert kernels is not None and weight.shape[1] % 2 == 0
        self.kernel, (self.outputs, self.inputs) = kernels.linear, weight.shape
        padding = -self.outputs % (2 * lanes)
        self.bias = None if bias is None else F.pad(bias.float(), (0, padding))
        stored, self.scales = _stored(F.pad(weight, (0, 0, 0, padding)) if padding else weight, storage)
        halves = stored.unflatten(0, (-1, 2, lanes))
        if stored.dtype == torch.bfloat16 and self.inputs % AMX_BLOCK == 0 and cpu_build.has_amx():
            # A row of a tile holds two neighbouring inputs' weights for each output.
            kind, ordered = AMX_STORAGE, halves.unflatten(3, (-1, AMX_BLOCK // 2, 2)).permute(0, 3, 1, 4, 2, 5)
        else:
            kind = STORAGES.index(stored.dtype)
            ordered = halves.permute((0, 3, 2, 1) if stored.dtype == torch.bfloat16 else (0, 3, 1, 2))
        self.panels = ordered.contiguous()
        addresses = map(cpu_build.address, (self.panels, self.scales, self.bias))
        self.matrix = array("l", [*addresses, self.inputs, self.outputs, kind])
        self.address = self.matrix.buffer_info()[0]

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float32:
            return self(x.float()).to(x.dtype)
        assert x.is_cpu and x.shape[-1] == self.inputs
        x = x.contiguous()
        out = x.new_empty((*x.shape[:-1], self.outputs))
        rows = x.numel() // self.inputs
        if not self.kernel(self.address, x.data_ptr(), out.data_ptr(), rows, 0, torch.get_num_threads()):
            raise MemoryError
        return out

    def __deepcopy__(self, _: dict) -> "Panels":
        """A copy would hold the addresses of tensors that it does not keep alive."""
        return self


def _stored(weight: Tensor, storage: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
    """With int8, also the scale of each output."""
    if storage == torch.int8:
        scales = weight.abs().amax(dim=1).float().clamp(min=1e-30) / 127
        return (weight / scales[:, None]).round_().to(storage), scales
    # Most checkpoints are bf16 values. Storing them so halves the bytes read, and changes no bit.
    rounded = weight.bfloat16()
    is_enough = storage == torch.bfloat16 or torch.equal(rounded.to(weight.dtype), weight)
    return rounded if is_enough else weight.float(), None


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
