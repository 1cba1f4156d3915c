"""Chooses the kernel for a quantised weight, by the GPU's compute capability and a trial on that GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from decode.model.layers.linear import PackedLinear
from decode.model.quantization.expert_kernels import GROUPED_KERNELS, GroupedLinear, Groups, QuantizedExperts
from decode.model.quantization.linear_kernels import LINEAR_KERNELS, Capability, QuantizedLinear
from decode.model.quantization.placeholders import Weight
from heads.quantization.schemes import Scheme
from heads.quantization.tensors import join_rows
from heads.weights import dtype_name
from spec_common.errors import first_line

TRIAL_ROWS = (1, 37)
TRIAL_EXPERTS = 3
TRIAL_TOLERANCE = 0.25  # as a share of the product's norm; rounding the inputs to FP4 alone is about 0.1
NO_GPU = "only a GPU has kernels for them"


def capability_of(device: torch.device) -> Capability | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def kernels_for(scheme: Scheme, shape: Sequence[int], capability: Capability) -> list[Any]:
    """Lists the kernels that take a matrix, or with a shape of three numbers a stack of experts, best first."""
    kernels: Sequence[Any] = GROUPED_KERNELS if len(shape) == 3 else LINEAR_KERNELS
    return [kernel for kernel in kernels if kernel.takes(scheme, *shape[-2:], capability)]


def build(kernel: Any, weight: Weight, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> Any:
    """Reads a weight into the form that a kernel needs."""
    matrices = [join_rows([part.read() for part in rows]) for rows in weight.matrices]
    if weight.is_stack:
        return kernel(matrices, device)
    return kernel(matrices[0].to(device), bias, dtype)


def fewest_activation_bits(model: nn.Module) -> int | None:
    """Returns the fewest bits to which a kernel of a loaded model rounds its inputs, or None if it has no kernel."""
    methods: list[Any] = [module.merged for module in model.modules() if isinstance(module, PackedLinear)]
    methods += [module.down for module in model.modules() if isinstance(module, QuantizedExperts)]
    kernels = [method for method in methods if isinstance(method, QuantizedLinear | GroupedLinear)]
    return min((kernel.activation_bits for kernel in kernels), default=None)


class KernelChooser:
    """Tries each kernel once for each shape, since a build of torch or CUDA may lack one that the GPU could run."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._faults: dict[tuple, str | None] = {}

    def choose(self, weight: Weight, device: torch.device, is_replaceable: bool) -> Any | str:
        """Returns a kernel's class, or else the reason why there is none. No module of ours replaces some experts."""
        capability = capability_of(device)
        if capability is None:
            return NO_GPU
        if self.dtype.itemsize > 2:
            return f"their kernels do not compute in {dtype_name(self.dtype)}"
        reason = f"there is no kernel for their scheme and shapes at compute capability {capability[0]}.{capability[1]}"
        if not weight.can_join or not is_replaceable:
            return reason
        (scheme,) = weight.schemes
        for kernel in kernels_for(scheme, weight.shape, capability):
            key = (kernel, scheme, weight.matrix_shape, device)
            if key not in self._faults:
                self._faults[key] = self._find_fault(kernel, weight, device)
            if self._faults[key] is None:
                return kernel
            reason = f"their kernel failed on this GPU ({self._faults[key]})"
        return reason

    def _find_fault(self, kernel: Any, weight: Weight, device: torch.device) -> str | None:
        """Compares the kernel's products with those of the expanded weight."""
        sample = Weight(weight.matrices[:TRIAL_EXPERTS], weight.is_stack)
        plain = sample.expand(device, torch.float32).view(-1, *sample.matrix_shape)
        generator = torch.Generator().manual_seed(0)
        for rows in TRIAL_ROWS:
            x = torch.randn(rows, plain.shape[2], generator=generator).to(device, self.dtype)
            experts = torch.arange(rows, device=device) * len(plain) // rows
            expected = (x.float() @ plain.mT)[experts, torch.arange(rows, device=device)]
            groups = [Groups.of(experts, len(plain))] if weight.is_stack else []
            try:
                error = (build(kernel, sample, None, device, self.dtype)(x, *groups) - expected).norm().item()
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:  # torch, Triton and the Hub each have errors of their own.
                return first_line(failure).rstrip(".")
            if not error <= TRIAL_TOLERANCE * expected.norm().item():
                return "its products are wrong"
        return None
