"""Multiplies by a quantised matrix on a GPU, with the kernels of torch and transformers."""

from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.model.layers.linear import OutputRange, weight_of
from decode.model.quantization.activations import swizzle, to_fp8, to_int8, to_nvfp4
from heads.quantization.schemes import BLOCK_FP8, FP8, NVFP4, Scheme
from heads.quantization.tensors import QuantizedMatrix
from spec_kernels.inference.layers.linear_method import LinearMethod

Capability = tuple[int, int]
BLOCK = 128


class QuantizedLinear(LinearMethod):
    """Keeps a matrix in the form that one kernel reads. Its inputs and outputs are in `dtype`."""

    activation_bits = 8  # to which the kernel rounds its inputs
    values: Tensor
    scales: Tensor

    def __init__(self, matrix: QuantizedMatrix, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.outputs, self.inputs = matrix.shape
        self.bias = bias
        self.dtype = dtype
        self._keep(matrix)

    @staticmethod
    @abstractmethod
    def takes(scheme: Scheme, outputs: int, inputs: int, capability: Capability) -> bool:
        """Tells whether the kernel runs such a matrix on a GPU of this compute capability."""

    @abstractmethod
    def _keep(self, matrix: QuantizedMatrix) -> None: ...

    @abstractmethod
    def _multiply(self, x: Tensor) -> Tensor:
        """Multiplies contiguous rows [M, K]. The result may be in any floating-point type."""

    def __call__(self, x: Tensor) -> Tensor:
        product = self._multiply(x.reshape(-1, self.inputs).contiguous())
        if self.bias is not None:
            product = product + self.bias
        return product.to(self.dtype).reshape(*x.shape[:-1], self.outputs)

    def dense_weight(self) -> Tensor:
        return weight_of(self, self.dtype, self.values.device)

    def part(self, start: int, end: int) -> LinearMethod:
        return OutputRange(self, start, end)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes


class Fp8Linear(QuantizedLinear):
    """Has a scale for each row, so merged projections keep their own."""

    @staticmethod
    def takes(scheme: Scheme, outputs: int, inputs: int, capability: Capability) -> bool:
        return scheme == FP8 and capability >= (8, 9) and outputs % 16 == 0 and inputs % 16 == 0

    def _keep(self, matrix: QuantizedMatrix) -> None:
        self.values = matrix.values
        self.scales = matrix.scales.float().view(1, -1)

    def _multiply(self, x: Tensor) -> Tensor:
        values, scales = to_fp8(x)
        by_row = F.ScalingType.RowWise
        return F.scaled_mm(values, self.values.T, scales, by_row, self.scales, by_row)


class BlockFp8Linear(QuantizedLinear):
    """Uses cuBLAS, which has these blocks only on Hopper, and wants rows and columns of scales in fours."""

    @staticmethod
    def takes(scheme: Scheme, outputs: int, inputs: int, capability: Capability) -> bool:
        return scheme == BLOCK_FP8 and capability[0] == 9 and outputs % BLOCK == 0 and inputs % BLOCK == 0

    def _keep(self, matrix: QuantizedMatrix) -> None:
        self.values = matrix.values
        self.scales = F.pad(matrix.scales.float(), (0, -matrix.scales.shape[1] % 4)).T

    def _multiply(self, x: Tensor) -> Tensor:
        values, scales = to_fp8(_pad_rows(x, 4).unflatten(1, (-1, BLOCK)))
        by_column = scales[..., 0].T.contiguous().T
        kinds = F.ScalingType
        product = F.scaled_mm(
            values.flatten(1), self.values.T, by_column, kinds.BlockWise1x128, self.scales, kinds.BlockWise128x128
        )
        return product[: len(x)]


class TritonBlockFp8Linear(QuantizedLinear):
    """Uses the Triton kernel that transformers fetches from the Hub. It quantises the activations itself."""

    @staticmethod
    def takes(scheme: Scheme, outputs: int, inputs: int, capability: Capability) -> bool:
        return scheme == BLOCK_FP8 and capability >= (8, 9) and inputs % BLOCK == 0

    def _keep(self, matrix: QuantizedMatrix) -> None:
        self.values = matrix.values
        self.scales = matrix.scales.float()

    def _multiply(self, x: Tensor) -> Tensor:
        from transformers.integrations.finegrained_fp8 import finegrained_fp8_linear

        with torch.cuda.device_of(x):  # Triton launches on the current device.
            return finegrained_fp8_linear(x, self.values, self.scales, [BLOCK, BLOCK])


class Int8Linear(QuantizedLinear):
    @staticmethod
    def takes(scheme: Scheme, outputs: int, inputs: int, capability: Capability) -> bool:
        is_w8a8 = scheme == Scheme(is_float=False, bits=8, rounds_inputs=True)
        return is_w8a8 and capability >= (8, 0) and outputs % 8 == 0 and inputs % 8 == 0

    def _keep(self, matrix: QuantizedMatrix) -> None:
        self.values = matrix.values
        self.scales = matrix.scales.float().view(1, -1)

    def _multiply(self, x: Tensor) -> Tensor:
        values, scales = to_int8(x)
        sums = torch._int_mm(_pad_rows(values, 32), self.values.T)  # It needs more than 16 rows.
        return sums[: len(x)] * scales * self.scales


class Int4Linear(QuantizedLinear):
    """Uses torch's tinygemm, as torchao does. It leaves the activations in bfloat16."""

    activation_bits = 16

    @staticmethod
    def takes(scheme: Scheme, outputs: int, inputs: int, capability: Capability) -> bool:
        rows, group = scheme.block
        if scheme.name != "int4" or rows != 1 or group not in (32, 64, 128, 256):
            return False
        return capability >= (8, 0) and outputs % 8 == 0 and inputs % max(group or 0, 128) == 0

    def _keep(self, matrix: QuantizedMatrix) -> None:
        # The kernel computes (code - 8) * scale + offset, and has the first of two codes in the high half of a byte.
        codes = (matrix.values + 8).to(torch.uint8)
        self.values = torch._convert_weight_to_int4pack((codes[:, 0::2] << 4) | codes[:, 1::2], 8)
        scales = matrix.scales.float()
        offsets = torch.zeros_like(scales) if matrix.zero_points is None else -scales * matrix.zero_points
        self.scales = torch.stack([scales.T, offsets.T], dim=2).bfloat16().contiguous()

    def _multiply(self, x: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x.bfloat16(), self.values, self.inputs // len(self.scales), self.scales)


class Nvfp4Linear(QuantizedLinear):
    """Applies the second scales after the kernel, which takes one for a matrix. Merged projections have several."""

    activation_bits = 4

    @staticmethod
    def takes(scheme: Scheme, outputs: int, inputs: int, capability: Capability) -> bool:
        return scheme == NVFP4 and capability >= (10, 0) and outputs % 16 == 0 and inputs % 32 == 0

    def _keep(self, matrix: QuantizedMatrix) -> None:
        assert matrix.row_scales is not None
        self.values = matrix.values.view(torch.float4_e2m1fn_x2)
        self.scales = swizzle(matrix.scales).flatten()
        self.row_scales = matrix.row_scales.T

    def _multiply(self, x: Tensor) -> Tensor:
        values, scales, row_scales = to_nvfp4(x)
        by_group = F.ScalingType.BlockWise1x16
        tiled = F.SwizzleType.SWIZZLE_32_4_4
        product = F.scaled_mm(
            values, self.values.T, swizzle(scales).flatten(), by_group, self.scales, by_group, tiled, tiled
        )
        return product * row_scales * self.row_scales


# A matrix gets the first of these that takes it and passes its trial.
LINEAR_KERNELS = (Fp8Linear, BlockFp8Linear, TritonBlockFp8Linear, Int8Linear, Int4Linear, Nvfp4Linear)


def _pad_rows(x: Tensor, multiple: int) -> Tensor:
    return F.pad(x, (0, 0, 0, -len(x) % multiple)) if len(x) % multiple else x
