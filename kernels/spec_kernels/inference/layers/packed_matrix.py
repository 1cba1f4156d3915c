"""Lays a weight out for the C kernels that csrc/linear.h declares, and holds their reference implementation."""

from array import array
from copy import copy
from enum import IntEnum
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels import cpu_build, huge_pages
from spec_kernels.inference.layers.linear_method import LinearMethod

GROUP = 64  # inputs that share an int8 scale, and that make up one block in every format
ELEMENTS_AT_ONCE = 2**18  # Weights are packed in pieces that fit the CPU's cache, so no float32 copy is ever whole.


class WeightFormat(IntEnum):
    """A panel is 2 halves of LANES outputs. The comments show its block for one group of inputs."""

    FLOAT32 = 0  # [64 inputs, 2, LANES]
    BFLOAT16 = 1  # [32 pairs, 2, LANES, 2 inputs]. The inputs stay in float32, so the product is exact.
    BFLOAT16_DOT = 2  # The block is the same, and the inputs are rounded to bfloat16 too.
    INT8 = 3  # [16 quads, 2, LANES, 4 inputs] holding w + 128, and then bfloat16 scales [LANES, 2]


STORED_DTYPES = (torch.float32, torch.bfloat16, torch.bfloat16, torch.uint8)  # by format


class PackedMatrix(LinearMethod):
    """Keeps only the packed form of a weight. Its sums are in float32 in every format."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        weight_dtype: torch.dtype | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Without a `weight_dtype`, the format is the smallest one that changes no value.

        `dtype` is that of the inputs, where it is not the weight's own.
        """
        kernels = cpu_build.library()
        assert kernels is not None
        self.kernel = kernels.linear
        self.lanes = cpu_build.LANES
        self.outputs, self.inputs = weight.shape
        self.dtype = dtype or weight.dtype
        self.format = _choose_format(weight, weight_dtype)
        self.bias = None if bias is None else bias.to(self.dtype, copy=True)
        panel = 2 * self.lanes
        self.padded_bias = None if bias is None else F.pad(bias.float(), (0, -self.outputs % panel))

        block_bytes = panel * (GROUP * STORED_DTYPES[self.format].itemsize + 2 * (self.format == WeightFormat.INT8))
        self.panels = huge_pages.zeros((-(-self.outputs // panel), -(-self.inputs // GROUP), block_bytes), torch.uint8)
        panels_at_once = max(1, ELEMENTS_AT_ONCE // (panel * self.inputs))
        for rows, blocks in zip(weight.split(panels_at_once * panel), self.panels.split(panels_at_once), strict=True):
            self._pack(rows, blocks)
        self._describe()

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float32:
            return self(x.float()).to(x.dtype)
        assert x.is_cpu and x.shape[-1] == self.inputs
        x = x.contiguous()
        out = x.new_empty((*x.shape[:-1], self.outputs))
        if not self.kernel(
            self.address, x.data_ptr(), out.data_ptr(), x.numel() // self.inputs, torch.get_num_threads()
        ):
            raise MemoryError
        return out

    def reference(self, x: Tensor) -> Tensor:
        """Computes the same product in plain torch."""
        if self.format == WeightFormat.BFLOAT16_DOT:
            x = x.bfloat16().float()
        elif self.format == WeightFormat.INT8:
            rotated = _groups(x) @ _hadamard()
            scales = rotated.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127
            rounded = (rotated / scales).round() * scales
            x = (rounded @ _hadamard() / GROUP).flatten(-2)
            return F.linear(x, self._unpack()[: self.outputs], self.bias)
        return F.linear(x, self.dense_weight().float(), self.bias)

    def dense_weight(self) -> Tensor:
        return self._unpack()[: self.outputs, : self.inputs].to(self.dtype).contiguous()

    @property
    def nbytes(self) -> int:
        return self.panels.nbytes

    def part(self, start: int, end: int) -> LinearMethod:
        panel = 2 * self.lanes
        bias = None if self.bias is None else self.bias[start:end]
        if start % panel:  # It does not begin with a panel, so it cannot be a view.
            return _OutputRange(self, start, end)
        part = copy(self)
        part.outputs = end - start
        part.bias = bias
        part.padded_bias = None if self.padded_bias is None else self.padded_bias[start:]
        part.panels = self.panels[start // panel : -(-end // panel)]
        part._describe()
        return part

    def __deepcopy__(self, _: dict) -> "PackedMatrix":
        """Shares the matrix, because a copy would hold the addresses of tensors that it does not keep alive."""
        return self

    def _pack(self, rows: Tensor, blocks: Tensor) -> None:
        """Fills some panels' blocks [panels, groups, bytes] from their rows of the weight."""
        stored_dtype = STORED_DTYPES[self.format]
        groups = _groups(F.pad(rows, (0, 0, 0, -len(rows) % (2 * self.lanes))))
        if self.format == WeightFormat.INT8:
            groups, scales = quantise(groups)
            self._scales_of(blocks).copy_(scales.view(-1, 2, self.lanes, scales.shape[1]).permute(0, 3, 2, 1))
        # One 32-bit word holds the neighbouring inputs of an output, so words are what is put in order.
        words = groups.to(stored_dtype).contiguous().view(torch.int32)
        self._words_of(blocks).copy_(words.view(-1, 2, self.lanes, *words.shape[1:]).permute(0, 3, 4, 1, 2))

    def _unpack(self) -> Tensor:
        """Returns the weight in float32, padded to whole panels and groups."""
        words = self._words_of(self.panels).permute(0, 3, 4, 1, 2).flatten(0, 2).contiguous()
        groups = words.view(STORED_DTYPES[self.format]).float()
        if self.format == WeightFormat.INT8:
            scales = self._scales_of(self.panels).permute(0, 3, 2, 1).flatten(0, 2)
            groups = groups.sub_(128).mul_(scales[:, :, None]) @ _hadamard()
        return groups.flatten(1)

    def _words_of(self, blocks: Tensor) -> Tensor:
        """Returns a view [panels, groups, steps, 2, LANES] of the weights in some blocks, as int32."""
        weight_bytes = 2 * self.lanes * GROUP * STORED_DTYPES[self.format].itemsize
        return blocks[:, :, :weight_bytes].view(torch.int32).unflatten(2, (-1, 2, self.lanes))

    def _scales_of(self, blocks: Tensor) -> Tensor:
        """Returns a view [panels, groups, LANES, 2] of the scales in some int8 blocks."""
        return blocks[:, :, 2 * self.lanes * GROUP :].view(torch.bfloat16).unflatten(2, (self.lanes, 2))

    def _describe(self) -> None:
        """Writes the `struct matrix` of linear.h."""
        addresses = self.panels.data_ptr(), cpu_build.address(self.padded_bias)
        self._struct = array("l", [*addresses, self.inputs, self.outputs, self.format])
        self.address = self._struct.buffer_info()[0]


class _OutputRange(LinearMethod):
    """Computes the panels that hold a range of outputs, and cuts the range out."""

    def __init__(self, whole: PackedMatrix, start: int, end: int) -> None:
        self.skipped = start % (2 * whole.lanes)
        self.covering = whole.part(start - self.skipped, end)
        self.inputs = whole.inputs
        self.outputs = end - start
        self.bias = None if whole.bias is None else whole.bias[start:end]

    def __call__(self, x: Tensor) -> Tensor:
        return self.covering(x)[..., self.skipped :].contiguous()

    def dense_weight(self) -> Tensor:
        return self.covering.dense_weight()[self.skipped :]

    @property
    def nbytes(self) -> int:
        return self.covering.nbytes


def quantise(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Returns weights [outputs, groups, GROUP] as values from 1 to 255, and their bfloat16 scales [outputs, groups].

    Each group is first multiplied by H / GROUP, for the Hadamard matrix H, and the kernel multiplies its inputs by H.
    Since H @ H / GROUP is the identity, the product is unchanged, but an outlier is spread over its whole group.
    """
    rotated = groups.float() @ (_hadamard() / GROUP)
    largest = rotated.abs().amax(dim=2).clamp(min=1e-30)
    scales = (largest * ((1 + 2**-8) / 127)).bfloat16()  # The factor keeps rounding from making a scale too small.
    return rotated.div_(scales.float()[:, :, None]).round_().add_(128), scales


def _choose_format(weight: Tensor, weight_dtype: torch.dtype | None) -> WeightFormat:
    if weight_dtype == torch.int8:
        return WeightFormat.INT8
    if weight_dtype == torch.bfloat16:
        return WeightFormat.BFLOAT16_DOT if cpu_build.has_bfloat16_dot() else WeightFormat.BFLOAT16
    # Most checkpoints hold bfloat16 values. Storing them so halves the bytes that are read, and changes no bit.
    if weight.dtype == torch.bfloat16 or torch.equal(weight.bfloat16().to(weight.dtype), weight):
        return WeightFormat.BFLOAT16
    return WeightFormat.FLOAT32


def _groups(x: Tensor) -> Tensor:
    """Cuts the last dimension into groups, and pads the last group with zeros."""
    return F.pad(x, (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))


@cache
@torch.inference_mode(False)
def _hadamard() -> Tensor:
    matrix = torch.ones(1, 1, device="cpu")
    while len(matrix) < GROUP:
        matrix = torch.cat([torch.cat([matrix, matrix], dim=1), torch.cat([matrix, -matrix], dim=1)])
    return matrix
