"""Where training multiplies in bfloat16. Weights, moments and losses stay in float32 all the same."""

import torch

from decode.core.hardware import gpu_has_bf16


def has_fast_bf16(device: torch.device) -> bool:
    """A CPU with the instructions multiplies about three times as fast in it, and any other many times slower."""
    if device.type != "cpu":  # tests stand in for a GPU where there is none
        return not torch.cuda.is_available() or gpu_has_bf16()
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def mixes_precision(dtype: str, device: torch.device) -> bool:
    """For a recipe's `target.dtype`. On a CPU, auto keeps the target itself in float32, where it decodes best."""
    return has_fast_bf16(device) if dtype == "auto" else dtype in ("bfloat16", "float16")


def autocast(device: torch.device, enabled: bool) -> torch.autocast:
    """Turn it off for the target, which computes as it will in decoding: bfloat16 moves its odds by several percent."""
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16, enabled)
