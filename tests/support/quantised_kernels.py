"""Stands in on a CPU for the GPU kernels of quantised weights, by the layouts that their libraries document.

torch's own checks of shapes, strides and types run too, on the meta device, wherever it has them.
"""

import inspect

import torch
import torch.nn.functional as F
from transformers.integrations import finegrained_fp8

Scaling = F.ScalingType
FP4_VALUES = torch.tensor([sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
real_scaled_mm = F.scaled_mm
real_int_mm = torch._int_mm


def imitate_gpu(monkeypatch, capability):
    """Makes a quantised target load on a CPU as it would on a GPU of this compute capability."""
    monkeypatch.setattr("decode.model.quantization.kernel_choice.capability_of", lambda device: capability)
    monkeypatch.setattr(F, "scaled_mm", scaled_mm)
    monkeypatch.setattr(F, "scaled_grouped_mm", scaled_grouped_mm)
    monkeypatch.setattr(torch, "_int_mm", int_mm)
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", lambda packed, inner_k_tiles: packed)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", int4_mm)
    kernels = {"matmul": block_matmul, "grouped_matmul": grouped_block_matmul}
    fields = dict.fromkeys(inspect.signature(finegrained_fp8.FineGrainedFP8).parameters) | kernels
    monkeypatch.setattr(
        finegrained_fp8, "load_finegrained_fp8_kernel", lambda: finegrained_fp8.FineGrainedFP8(**fields)
    )


def on_meta(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if torch.is_tensor(x) else x


def scaled_mm(*arguments):
    real_scaled_mm(*map(on_meta, arguments))
    a, b, a_scales, kind, b_scales, *_ = arguments
    if kind == Scaling.RowWise:
        return real_scaled_mm(*arguments)
    if kind == Scaling.BlockWise1x128:
        assert len(a) % 4 == 0
        return (by_blocks(a, a_scales, 1) @ by_blocks(b, b_scales[: a_scales.shape[1]], 128)).bfloat16()
    return (from_nvfp4(a, a_scales, torch.arange(len(a))) @ from_nvfp4(b.T, b_scales).T).bfloat16()


def scaled_grouped_mm(a, b, a_scales, kind, b_scales, *_, offs):
    assert offs.dtype == torch.int32 and a.is_contiguous() and b.mT.is_contiguous()
    if kind == Scaling.RowWise:
        assert a_scales.shape == (len(a),) and b_scales.shape == b[:, 0].shape and b_scales.stride(1) == 1
        return by_group(a.float() * a_scales[:, None], b.mT.float() * b_scales[..., None], offs)
    assert a_scales[0].ndim == 2 and b_scales[0].shape[:-1] == a_scales[1].shape == b_scales[1].shape == offs.shape
    # The scales of each group start with a tile of their own.
    starts = F.pad(offs, (1, 0))
    first_tiles = F.pad(((starts.diff() + 127) // 128).cumsum(0), (1, 0))
    groups = torch.bucketize(torch.arange(len(a)), offs, right=True).clamp(max=len(offs) - 1)
    x = from_nvfp4(a, a_scales[0], 128 * first_tiles[groups] + torch.arange(len(a)) - starts[groups])
    weights = torch.stack([from_nvfp4(matrix.T, scales) for matrix, scales in zip(b, b_scales[0], strict=True)])
    return by_group(x, weights * (a_scales[1] * b_scales[1])[:, None, None], offs)


def int_mm(a, b):
    assert len(a) > 16 and a.shape[1] % 8 == 0 and b.shape[1] % 8 == 0
    return real_int_mm(a, b)


def int4_mm(x, packed, group_size, scales_and_offsets):
    """Unpacks the codes for torch's CPU kernel, which has the same scales and offsets as the GPU's."""
    assert x.dtype == scales_and_offsets.dtype == torch.bfloat16 and packed.dtype == torch.uint8
    codes = torch.stack([packed >> 4, packed & 15], dim=2).flatten(1).int()
    weight = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    return torch._weight_int4pack_mm_for_cpu(x, weight, group_size, scales_and_offsets)


def block_matmul(x, weight, scales, block_size, dtype, activation_scale):
    return (x.float() @ by_blocks(weight, scales, block_size[0]).T).to(dtype)


def grouped_block_matmul(x, weights, scales, offsets, tokens_per_expert, block_size):
    return by_group(x.float(), by_blocks(weights, scales, block_size[0]), tokens_per_expert.cumsum(0))


def by_blocks(values, scales, block_rows):
    each = scales.repeat_interleave(block_rows, -2).repeat_interleave(128, -1)
    return values.float() * each[..., : values.shape[-2], :]


def by_group(x, weights, ends):
    """Rows past the last group get NaN, since a kernel leaves them unwritten."""
    groups = torch.bucketize(torch.arange(len(x)), ends, right=True)
    products = F.pad(x @ weights.mT, (0, 0, 0, 0, 0, 1), value=torch.nan)
    return products[groups, torch.arange(len(x))].bfloat16()


def from_nvfp4(packed, scales, scale_rows=None):
    """Finds each scale at its offset in tiles of 128 rows and 4 columns."""
    codes = packed.view(torch.uint8).long()
    values = FP4_VALUES[torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)]
    rows = (torch.arange(len(values)) if scale_rows is None else scale_rows)[:, None]
    columns = torch.arange(values.shape[1]) // 16
    tiles = rows // 128 * ((values.shape[1] + 63) // 64) + columns // 4
    return values * scales.float().flatten()[512 * tiles + 16 * (rows % 32) + 4 * (rows % 128 // 32) + columns % 4]
