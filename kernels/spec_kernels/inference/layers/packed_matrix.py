"""Lays a weight out for the C kernels of linear.c and linear_amx.c."""

from array import array
from copy import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels import cpu_build
from spec_kernels.inference.layers.linear_method import LinearMethod

STORAGES = (torch.float32, torch.bfloat16, torch.int8)  # in the order of linear.h
AMX_STORAGE = len(STORAGES)
AMX_BLOCK = 32


class PackedMatrix(LinearMethod):
    """Multiplies in float32, however the weights are stored."""

    def __init__(self, weight: Tensor, bias: Tensor | None, weight_dtype: torch.dtype | None = None) -> None:
        kernels = cpu_build.library()
        assert kernels is not None and weight.shape[1] % 2 == 0
        self.kernel = kernels.linear
        self.outputs, self.inputs = weight.shape
        self.weight = weight
        self.bias = bias
        padding = -self.outputs % (2 * cpu_build.LANES)
        self.padded_bias = None if bias is None else F.pad(bias.float(), (0, padding))
        stored, self.scales = _stored(F.pad(weight, (0, 0, 0, padding)) if padding else weight, weight_dtype)
        halves = stored.unflatten(0, (-1, 2, cpu_build.LANES))
        if stored.dtype == torch.bfloat16 and self.inputs % AMX_BLOCK == 0 and cpu_build.has_amx():
            # A row of a tile holds two neighbouring inputs' weights for each output.
            self.storage = AMX_STORAGE
            ordered = halves.unflatten(3, (-1, AMX_BLOCK // 2, 2)).permute(0, 3, 1, 4, 2, 5)
        else:
            self.storage = STORAGES.index(stored.dtype)
            ordered = halves.permute((0, 3, 2, 1) if stored.dtype == torch.bfloat16 else (0, 3, 1, 2))
        self.panels = ordered.contiguous()
        self._describe()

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

    def dense_weight(self) -> Tensor:
        return self.weight

    @property
    def nbytes(self) -> int:
        return self.panels.nbytes

    def part(self, start: int, end: int) -> LinearMethod:
        panel = 2 * cpu_build.LANES
        bias = None if self.bias is None else self.bias[start:end]
        if start % panel:
            return PackedMatrix(self.weight[start:end], bias, self.panels.dtype)
        part = copy(self)
        part.outputs = end - start
        part.weight = self.weight[start:end]
        part.bias = bias
        part.panels = self.panels[start // panel : -(-end // panel)]
        part.scales = None if self.scales is None else self.scales[start:]
        part.padded_bias = None if self.padded_bias is None else self.padded_bias[start:]
        part._describe()
        return part

    def __deepcopy__(self, _: dict) -> "PackedMatrix":
        """A copy would hold the addresses of tensors that it does not keep alive."""
        return self

    def _describe(self) -> None:
        """Writes the `struct matrix` of linear.h."""
        addresses = map(cpu_build.address, (self.panels, self.scales, self.padded_bias))
        self._struct = array("l", [*addresses, self.inputs, self.outputs, self.storage])
        self.address = self._struct.buffer_info()[0]


def _stored(weight: Tensor, weight_dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
    """Returns the weight as it is stored, and with int8 also the scale of each output."""
    if weight_dtype == torch.int8:
        scales = weight.abs().amax(dim=1).float().clamp(min=1e-30) / 127
        return (weight / scales[:, None]).round_().to(weight_dtype), scales
    # Most checkpoints are bf16 values. Storing them so halves the bytes read, and changes no bit.
    rounded = weight.bfloat16()
    is_enough = weight_dtype == torch.bfloat16 or torch.equal(rounded.to(weight.dtype), weight)
    return rounded if is_enough else weight.float(), None
