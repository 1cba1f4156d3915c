"""Decides whether gpt-oss's MXFP4 experts stay quantised. transformers then loads the model, and runs them."""

import os
from typing import Any

import torch
from transformers.utils.import_utils import ENV_VARS_TRUE_VALUES
from transformers.utils.quantization_config import Mxfp4Config

from decode.model.quantization import kernel_choice
from decode.model.quantization.linear_kernels import Capability
from spec_common.errors import first_line

BYTES_PER_WEIGHT = 1 / 2 + 1 / 32  # Each 32 weights share a scale of one byte.


def reason_without_kernel(capability: Capability | None, dtype: torch.dtype, is_shard: bool) -> str | None:
    """Says why transformers' kernel does not apply, or returns None if it does."""
    if capability is None:
        return kernel_choice.NO_GPU
    if capability < (8, 0) or dtype != torch.bfloat16:
        return "their kernel needs bfloat16, and compute capability 8.0 or later"
    if is_shard:
        return "their kernel is not used with tensor parallelism"
    # transformers follows this variable for its other kernels from the Hub, but not for this one.
    if os.environ.get("USE_HUB_KERNELS", "1").upper() not in ENV_VARS_TRUE_VALUES:
        return "USE_HUB_KERNELS turns their kernel off"
    return None


def reason_to_expand(skeleton: Any, device: torch.device, dtype: torch.dtype, is_shard: bool) -> str | None:
    """Returns None if the kernel applies and can be fetched. It may modify `skeleton`, a model on the meta device."""
    if reason := reason_without_kernel(kernel_choice.capability_of(device), dtype, is_shard):
        return reason
    from transformers.integrations import replace_with_mxfp4_linear

    try:
        replace_with_mxfp4_linear(skeleton, quantization_config=Mxfp4Config())  # It first fetches the kernel.
    except Exception as failure:  # The `kernels` package, Triton and the Hub each have errors of their own.
        return f"their kernel could not be loaded ({first_line(failure).rstrip('.')})"
    return None


def record_expert_bytes(model: Any) -> None:
    """Tells `bytes_read` the size of each layer's experts, whose quantised weights are not parameters."""
    for layer in model.get_decoder().layers:
        experts = layer.mlp.experts
        if not isinstance(experts.down_proj, torch.Tensor):
            num_weights = 3 * experts.num_experts * experts.hidden_size * experts.intermediate_size
            experts.nbytes = int(num_weights * BYTES_PER_WEIGHT) + sum(bias.nbytes for bias in experts.parameters())
