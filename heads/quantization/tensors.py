"""Finds the quantised matrices among a checkpoint's tensors, and brings every format's to one form.

The formats differ mostly in their names. compressed-tensors unpacks and dequantises all of them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from heads.quantization.schemes import BLOCK_FP8, FP8, MXFP4, Scheme, SchemeMap
from heads.weights import dtype_name
from spec_common.errors import InputError, require

# These are the names of a module's tensors, and the part that each one is.
PARTS = {
    "weight": "values",
    "weight_packed": "values",
    "weight_scale": "scales",
    "weight_scale_inv": "scales",  # In spite of its name, it multiplies the values.
    "weight_zero_point": "zero_points",
    "weight_shape": "shape",
    "weight_scale_2": "multiplier",  # ModelOpt's second scale for NVFP4
    "weight_global_scale": "divisor",  # compressed-tensors' second scale, which is its inverse
}
# Calibrated ranges of the activations are not used: a kernel scales each token by its own range.
ACTIVATION_RANGES = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale")
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class QuantizedMatrix:
    """Holds a matrix whose entries are (value - zero point) * scale * row scale."""

    scheme: Scheme
    values: Tensor  # [N, K] in FP8 or int8; for FP4, [N, K / 2] bytes with the first value in the low half
    scales: Tensor  # one for each block: [N / block rows, K / block columns], both rounded up
    zero_points: Tensor | None = None  # like `scales`
    row_scales: Tensor | None = None  # [N, 1] float32

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.values.shape
        return rows, 2 * columns if self.scheme.is_fp4 else columns

    def to(self, device: torch.device) -> "QuantizedMatrix":
        """Returns a copy on a device. It does not depend on the checkpoint's files."""
        tensors = {name: tensor.to(device, copy=True).contiguous() for name, tensor in self._tensors().items()}
        return replace(self, **tensors)  # type: ignore[arg-type]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Returns the plain matrix. It is computed in float32, and then converted."""
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization import QuantizationArgs, dequantize

        rows, columns = self.shape
        values = self.values
        if self.scheme.is_fp4:
            values = unpack_fp4_from_uint8(values, rows, columns, torch.float32)
        scales = self.scales.float()
        if self.row_scales is not None:
            scales = scales * self.row_scales
        # Rows and groups are blocks too. The values' own type has no effect, once they are unpacked.
        block_rows, block_columns = self.scheme.block
        blocks = QuantizationArgs(strategy="block", block_structure=[block_rows, block_columns or columns])
        return dequantize(values.float(), scales, self.zero_points, blocks).to(dtype).contiguous()

    def narrow(self, dim: int, kept: range) -> "QuantizedMatrix":
        """Returns some rows or columns with their scales. `kept` must start with a block."""
        block = self.scheme.block[dim]
        values_per_byte = 2 if self.scheme.is_fp4 and dim == 1 else 1
        tensors = {}
        for name, tensor in self._tensors().items():
            if name == "values":
                tensors[name] = tensor.narrow(dim, kept.start // values_per_byte, len(kept) // values_per_byte)
            elif block is not None and (name != "row_scales" or dim == 0):
                tensors[name] = tensor.narrow(dim, kept.start // block, math.ceil(len(kept) / block))
        return replace(self, **tensors)  # type: ignore[arg-type]

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def join_rows(matrices: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """Puts matrices of one scheme under each other. All but the last must end with a whole block."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    tensors = {name: torch.cat([getattr(matrix, name) for matrix in matrices]) for name in first._tensors()}
    return replace(first, **tensors)  # type: ignore[arg-type]


@dataclass(frozen=True)
class StoredMatrix:
    """Holds the tensors of a quantised matrix as the checkpoint has them. Only `read` touches their values."""

    name: str
    scheme: Scheme
    parts: Mapping[str, Tensor]  # by the values of PARTS
    whole_shape: tuple[int, int]
    kept: tuple[int, range] | None = None  # a dimension, and what this rank keeps of it

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.whole_shape
        if self.kept is None:
            return rows, columns
        dim, kept = self.kept
        return (rows, len(kept)) if dim else (len(kept), columns)

    def narrow(self, dim: int, kept: range) -> "StoredMatrix":
        """Keeps some rows or columns, and refuses a cut through the values that share a scale."""
        block = self.scheme.block[dim] or 1
        size = self.whole_shape[dim]
        require(
            kept.start % block == 0 and (kept.stop % block == 0 or kept.stop == size),
            f"{self.name} is in {self.scheme.name}, where {block} of its {size} {('rows', 'columns')[dim]} share a "
            f"scale, so it cannot be cut into parts of {len(kept)}. Choose a smaller tensor-parallel size.",
        )
        return replace(self, kept=(dim, kept))

    def read(self) -> QuantizedMatrix:
        from compressed_tensors.compressors.mx_utils import decompress_mx_scale
        from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

        parts = self.parts
        scheme = self.scheme
        rows = self.whole_shape[0]
        grid = _grid(scheme, self.whole_shape)
        values = parts["values"]
        if values.dtype == torch.int32:
            values = unpack_from_int32(values, scheme.bits, torch.Size(self.whole_shape))
        scales = parts["scales"]
        if scales.dtype in EXPONENT_DTYPES:
            scales = decompress_mx_scale(scales.view(torch.uint8))
        zero_points = parts["zero_points"] if scheme.has_zero_points else None
        if zero_points is not None:
            if zero_points.dtype == torch.int32:
                zero_points = unpack_from_int32(zero_points, scheme.bits, torch.Size(grid), packed_dim=0)
            zero_points = _on_grid(zero_points, grid)
        row_scales = None
        if "multiplier" in parts:
            row_scales = _on_grid(parts["multiplier"].float(), (rows, 1))
        elif "divisor" in parts:
            row_scales = _on_grid(1 / parts["divisor"].float(), (rows, 1))
        matrix = QuantizedMatrix(scheme, values, _on_grid(scales, grid), zero_points, row_scales)
        return matrix.narrow(*self.kept) if self.kept else matrix


@dataclass(frozen=True)
class SortedTensors:
    """Holds a checkpoint's tensors by how they are stored, each under the name that it would have unquantised."""

    plain: dict[str, Tensor]
    matrices: dict[str, StoredMatrix]
    stacks: dict[str, list[StoredMatrix]]  # gpt-oss's experts, which the model holds as [experts, inputs, outputs]


def sort_tensors(model: str, tensors: Mapping[str, Tensor], schemes: SchemeMap) -> SortedTensors:
    """Gathers each quantised weight with its scales. One that has no scales stays among the plain tensors."""
    found = SortedTensors(dict(tensors), {}, {})
    plain = found.plain
    for key in tensors:
        module, _, last = key.rpartition(".")
        scheme = schemes.scheme_of(module) if PARTS.get(last) == "scales" else None
        if last == "weight_scale_inv" and (scheme is None or scheme.is_fp4):
            scheme = BLOCK_FP8  # A conversion from DeepSeek's format may have left a module as it was.
        stack = key.removesuffix("_blocks")
        if scheme and key in plain:
            parts = {part: plain.pop(f"{module}.{name}") for name, part in PARTS.items() if f"{module}.{name}" in plain}
            found.matrices[f"{module}.weight"] = _stored_matrix(model, f"{module}.weight", scheme, parts)
        elif last in ACTIVATION_RANGES:
            del plain[key]
        elif stack != key and f"{stack}_scales" in plain:
            experts = zip(plain.pop(key), plain.pop(f"{stack}_scales"), strict=False)
            found.stacks[stack] = [
                _stored_matrix(model, stack, MXFP4, {"values": blocks.flatten(1), "scales": scales})
                for blocks, scales in experts
            ]
    return found


def _stored_matrix(model: str, name: str, scheme: Scheme, parts: Mapping[str, Tensor]) -> StoredMatrix:
    def damaged(fault: str) -> InputError:
        return InputError(f"In {model}, {name} should be in {scheme.name}, but {fault}. Download the checkpoint again.")

    values = parts.get("values")
    if values is None or values.ndim != 2:
        raise damaged("it has scales and no matrix of values")
    if values.dtype not in _value_dtypes(scheme):
        raise damaged(f"its values are of the type {dtype_name(values.dtype)}")
    rows, columns = values.shape
    if scheme.is_fp4:
        columns *= 2
    elif values.dtype == torch.int32:
        columns = int(parts["shape"][1]) if "shape" in parts else columns * 32 // scheme.bits
        if math.ceil(columns * scheme.bits / 32) != values.shape[1]:
            raise damaged(f"a row of {columns} values takes {values.shape[1]} words")

    scales = parts["scales"]
    if scales.numel() == 1 and _grid(scheme, (rows, columns)) != (1, 1):
        scheme = replace(scheme, block=FP8.block)  # One scale for the whole matrix is repeated for each row.
    grid = _grid(scheme, (rows, columns))
    if scales.numel() > 1 and tuple(scales.reshape(len(scales), -1).shape) != grid:
        raise damaged(f"its scales are {list(scales.shape)}, not {list(grid)}")
    if scheme.has_zero_points and "zero_points" not in parts:
        raise damaged("its zero points are missing")
    if scheme.name == "NVFP4" and "multiplier" not in parts and "divisor" not in parts:
        raise damaged("the scale of its whole matrix is missing")
    return StoredMatrix(name, scheme, parts, (rows, columns))


def _value_dtypes(scheme: Scheme) -> tuple[torch.dtype, ...]:
    if scheme.is_fp4:
        return (torch.uint8,)
    return (torch.float8_e4m3fn,) if scheme.is_float else (torch.int8, torch.int32)


def _grid(scheme: Scheme, shape: tuple[int, int]) -> tuple[int, int]:
    """Returns the numbers of blocks down and across a matrix."""
    block_rows, block_columns = scheme.block
    return math.ceil(shape[0] / block_rows), math.ceil(shape[1] / (block_columns or shape[1]))


def _on_grid(tensor: Tensor, grid: tuple[int, int]) -> Tensor:
    return tensor.reshape(1, 1).expand(grid) if tensor.numel() == 1 else tensor.reshape(grid)
