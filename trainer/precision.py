"""Where training multiplies in bfloat16. Weights, moments and losses stay in float32 all the same."""

import torch

from decode.target import Target


def has_fast_bf16(device: torch.device) -> bool:
    """A CPU with the instructions multiplies about three times as fast in it, and any other many times slower."""
    if device.type != "cpu":
        return True
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def mixes_precision(target: Target) -> bool:
    """On a CPU, float32 is only the dtype in which a target decodes best. On a GPU, it was asked for."""
    on_cpu_by_default = target.device.type == "cpu" and target.dtype == torch.float32
    return target.dtype.itemsize == 2 or (on_cpu_by_default and has_fast_bf16(target.device))
