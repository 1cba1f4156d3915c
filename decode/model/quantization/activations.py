"""Quantises activations for the kernels that need it, with no host sync.

Each token is scaled by its own range, so a request's text does not depend on the rest of its batch.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
INT8_MAX = 127
FP4_MAX = 6.0
FP4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between the magnitudes of E2M1, in the order of their codes
FP4_SIGN = 8
NVFP4_GROUP = 16
MIN_RANGE = 1e-12  # keeps a row of zeros from having a scale of zero
MIN_FP8 = 2.0**-9
# NVIDIA's kernels read block scales in tiles of this many rows and columns.
TILE_ROWS = 128
TILE_COLUMNS = 4


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values [..., K], and a float32 scale [..., 1] for each row."""
    scales = _ranges(x) / FP8_MAX
    return (x / scales).clamp(-FP8_MAX, FP8_MAX).to(FP8), scales


def to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values [M, K], and a float32 scale [M, 1] for each row."""
    scales = _ranges(x) / INT8_MAX
    return (x / scales).round().to(torch.int8), scales


def to_nvfp4(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the packed values [M, K / 2], their FP8 scales [M, K / 16], and a float32 scale [M, 1] for each row."""
    row_scales = _ranges(x) / (FP4_MAX * FP8_MAX)
    groups = (x / row_scales).unflatten(1, (-1, NVFP4_GROUP))
    scales = (_ranges(groups) / FP4_MAX).clamp(MIN_FP8, FP8_MAX).to(FP8)
    values = (groups / scales.float()).flatten(1)
    codes = torch.bucketize(values.abs(), _midpoints(x.device), out_int32=True) + FP4_SIGN * (values < 0)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    return packed.view(torch.float4_e2m1fn_x2), scales[..., 0], row_scales


def swizzle(scales: Tensor) -> Tensor:
    """Lays FP8 scales [..., rows, columns] out in whole tiles, as cuBLAS documents for block scaling."""
    rows, columns = scales.shape[-2:]
    padded = F.pad(scales.view(torch.uint8), (0, -columns % TILE_COLUMNS, 0, -rows % TILE_ROWS))
    # Within a tile, the four rows that are 32 apart lie side by side.
    tiles = padded.reshape(-1, 4, 32, padded.shape[-1] // TILE_COLUMNS, TILE_COLUMNS)
    return tiles.permute(0, 3, 2, 1, 4).reshape(padded.shape).view(FP8)


def _ranges(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True).float().clamp(min=MIN_RANGE)


@cache
def _midpoints(device: torch.device) -> Tensor:
    """The copy to the device is made once, by the kernel's trial at load."""
    return torch.tensor(FP4_MIDPOINTS, device=device)
