"""Converts keys and values to and from the dtype of a KV cache, which may be FP8."""

import torch
from torch import Tensor

# An FP8 cache holds the bits of E4M3 numbers, with no scale. They are typed as bytes, because torch cannot index FP8
# on every device, and Triton has no such type for a GPU before sm_89.
FP8 = torch.uint8
FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def to_cache(x: Tensor, cache_dtype: torch.dtype) -> Tensor:
    """Rounds to the nearest. In FP8, what is too large becomes the largest number, and NaN stays NaN."""
    if cache_dtype != FP8:
        return x.to(cache_dtype)
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(FP8)


def from_cache(entries: Tensor, dtype: torch.dtype) -> Tensor:
    return (entries.view(torch.float8_e4m3fn) if entries.dtype == FP8 else entries).to(dtype)
