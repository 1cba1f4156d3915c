"""Does inside a Triton kernel what `cache_dtype.py` does. For FP8 it works on the bits, so that any GPU can."""

import torch
import triton
import triton.language as tl

FP8_NAN = tl.constexpr(0x7F)  # also the mask of all bits but the sign


def converts_fp8(device: torch.device) -> bool:
    """Tells whether a device has an instruction that widens E4M3."""
    # A fake tensor can be on a GPU that the machine lacks.
    return device.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability(device) >= (8, 9)


@triton.jit
def to_cache(x: tl.tensor, cache_dtype: tl.constexpr) -> tl.tensor:
    if cache_dtype == tl.uint8:
        x = x.to(tl.float32)
        magnitude = tl.minimum(tl.abs(x), 448.0)
        bits = magnitude.to(tl.int32, bitcast=True)
        # Twenty bits of the mantissa are rounded away, to even at a tie. The exponent's bias goes from 127 to 7.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # The last bit of 2 ** 14 is worth 2 ** -9, which is the step between E4M3's subnormal numbers.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(x != x, FP8_NAN, tl.where(magnitude < 0.015625, subnormal, normal))
        return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    else:
        return x.to(cache_dtype)


@triton.jit
def from_cache(entries: tl.tensor, dtype: tl.constexpr, CONVERTS_FP8: tl.constexpr) -> tl.tensor:
    if entries.dtype != tl.uint8:
        return entries.to(dtype)
    elif CONVERTS_FP8:
        return entries.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:
        # With its fields in their places in a float16, a number is 256 times too small, even if it is subnormal.
        code = entries.to(tl.uint16)
        bits = tl.where(code & FP8_NAN == FP8_NAN, 0x7E00, ((code & 0x80) << 8) | ((code & FP8_NAN) << 7))
        return (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0).to(dtype)
