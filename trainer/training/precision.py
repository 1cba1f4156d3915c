"""Decides when training multiplies in bfloat16. Weights, optimizer moments and losses always stay in float32."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from decode.core.hardware import gpu_has_bf16
from heads import Head


def has_fast_bf16(device: torch.device) -> bool:
    """Tells whether the device has bf16 instructions.

    A CPU with them multiplies about three times as fast in bf16, and one without them many times slower.
    """
    if device.type != "cpu":  # tests stand in for a GPU where there is none
        return not torch.cuda.is_available() or gpu_has_bf16()
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def mixes_precision(dtype: str, device: torch.device) -> bool:
    """Tells whether heads train in mixed precision, given the recipe's `target.dtype`.

    On a CPU, "auto" keeps the target itself in float32, in which it decodes fastest.
    """
    return has_fast_bf16(device) if dtype == "auto" else dtype in ("bfloat16", "float16")


def full_dtype(target_dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of master weights. In half precision, a norm's small updates would round away."""
    return torch.promote_types(target_dtype, torch.float32)


def fast_dtype(dtype: str, device: torch.device, full: torch.dtype) -> torch.dtype:
    """Returns the dtype of the optimizer's matrix multiplications, given the recipe's `target.dtype`."""
    return torch.bfloat16 if mixes_precision(dtype, device) and has_fast_bf16(device) else full


def autocast(device: torch.device, enabled: bool) -> torch.autocast:
    """Returns a bf16 autocast context.

    Disable it for the target, which must compute as it will in decoding: bf16 moves its probabilities by several
    percent.
    """
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16, enabled)


def converted_copy(head: Head, convert: Callable[[Tensor], Tensor]) -> Head:
    """Returns a frozen copy of a head with converted weights. It never holds an unconverted copy of them."""
    weights: dict[int, Any] = {
        id(weight): nn.Parameter(convert(weight), requires_grad=False) for weight in head.parameters()
    }
    return deepcopy(head, weights)


def serving_copy(head: Head) -> Head:
    """Returns a frozen copy in bf16, which a CPU reads twice as fast. Validation and the saved head both use it."""
    return converted_copy(head, lambda weight: weight.detach().to(torch.bfloat16, copy=True))
