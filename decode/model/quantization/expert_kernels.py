"""Runs quantised experts on a GPU, with the grouped kernels of torch and transformers and no host sync."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from decode.model.quantization.activations import FP8 as FP8_DTYPE
from decode.model.quantization.activations import TILE_ROWS, swizzle, to_fp8, to_nvfp4
from decode.model.quantization.linear_kernels import BLOCK, Capability
from heads.quantization.schemes import BLOCK_FP8, FP8, NVFP4, Scheme
from heads.quantization.tensors import QuantizedMatrix, join_rows


@dataclass(frozen=True)
class Groups:
    """Says which expert each of some rows goes to. The rows are sorted by expert."""

    experts: Tensor  # [M]
    sizes: Tensor  # [E] int32
    ends: Tensor  # [E] int32

    @classmethod
    def of(cls, experts: Tensor, num_experts: int) -> "Groups":
        """Rows whose expert is `num_experts` or more belong to no group, and their results are undefined."""
        bounds = torch.searchsorted(experts, torch.arange(num_experts + 1, device=experts.device), out_int32=True)
        return cls(experts.clamp(max=num_experts - 1), bounds.diff(), bounds[1:].clone())


class GroupedLinear(ABC):
    """Holds one projection of all experts, and multiplies each row by the matrix of its expert."""

    activation_bits = 8  # to which the kernel rounds its inputs

    def __init__(self, experts: Sequence[QuantizedMatrix], device: torch.device) -> None:
        matrix = join_rows(experts).to(device)
        self.num_experts = len(experts)
        self.values = matrix.values.unflatten(0, (len(experts), -1))
        self.scales = self._arrange_scales(matrix.scales.unflatten(0, (len(experts), -1)))
        self.row_scales = None if matrix.row_scales is None else matrix.row_scales.view(len(experts), -1)

    @staticmethod
    @abstractmethod
    def takes(scheme: Scheme, outputs: int, inputs: int, capability: Capability) -> bool:
        """Tells whether the kernel runs experts of this size on a GPU of this compute capability."""

    @abstractmethod
    def __call__(self, x: Tensor, groups: Groups) -> Tensor:
        """Multiplies rows [M, K]. The result may be in any floating-point type."""

    def _arrange_scales(self, scales: Tensor) -> Tensor:
        return scales.float()


class GroupedFp8(GroupedLinear):
    @staticmethod
    def takes(scheme: Scheme, outputs: int, inputs: int, capability: Capability) -> bool:
        return scheme == FP8 and capability[0] == 9 and outputs % 16 == 0 and inputs % 16 == 0

    def __call__(self, x: Tensor, groups: Groups) -> Tensor:
        values, scales = to_fp8(x)
        by_row = F.ScalingType.RowWise
        return F.scaled_grouped_mm(  # type: ignore[attr-defined]
            values, self.values.mT, scales[:, 0], by_row, self.scales[..., 0], by_row, offs=groups.ends
        )


class GroupedBlockFp8(GroupedLinear):
    """Uses the Triton kernel that transformers fetches from the Hub, since torch has none for these blocks."""

    @staticmethod
    def takes(scheme: Scheme, outputs: int, inputs: int, capability: Capability) -> bool:
        return scheme == BLOCK_FP8 and capability >= (8, 9) and outputs % BLOCK == 0 and inputs % BLOCK == 0

    def __call__(self, x: Tensor, groups: Groups) -> Tensor:
        from transformers.integrations.finegrained_fp8 import fp8_grouped_matmul

        with torch.cuda.device_of(x):  # Triton launches on the current device.
            return fp8_grouped_matmul(x, self.values, self.scales, groups.ends, groups.sizes, [BLOCK, BLOCK])


class GroupedNvfp4(GroupedLinear):
    """Applies the second scales after the kernel, since an expert's gate and up projections may differ in theirs."""

    activation_bits = 4

    @staticmethod
    def takes(scheme: Scheme, outputs: int, inputs: int, capability: Capability) -> bool:
        return scheme == NVFP4 and capability[0] == 10 and outputs % 16 == 0 and inputs % 32 == 0

    def _arrange_scales(self, scales: Tensor) -> Tensor:
        return swizzle(scales).flatten(1)

    def __call__(self, x: Tensor, groups: Groups) -> Tensor:
        assert self.row_scales is not None
        values, scales, row_scales = to_nvfp4(x)
        ones = row_scales.new_ones(self.num_experts)
        kinds = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
        tiled = F.SwizzleType.SWIZZLE_32_4_4
        weights = self.values.view(torch.float4_e2m1fn_x2).mT
        input_scales = [swizzle(self._by_whole_tiles(scales, groups)), ones]
        product = F.scaled_grouped_mm(  # type: ignore[attr-defined]
            values, weights, input_scales, kinds, [self.scales, ones], kinds, tiled, tiled, offs=groups.ends
        )
        return product * row_scales * self.row_scales[groups.experts]

    def _by_whole_tiles(self, scales: Tensor, groups: Groups) -> Tensor:
        """Moves the scales of each group's rows down, so that every group starts a tile."""
        padding = -groups.sizes % TILE_ROWS
        rows = torch.arange(len(scales), device=scales.device) + (padding.cumsum(0) - padding)[groups.experts]
        max_rows = len(scales) + (TILE_ROWS - 1) * min(len(scales), self.num_experts)
        padded = torch.zeros(max_rows, scales.shape[1], dtype=torch.uint8, device=scales.device)
        return padded.index_copy_(0, rows, scales.view(torch.uint8)).view(FP8_DTYPE)


GROUPED_KERNELS = (GroupedFp8, GroupedBlockFp8, GroupedNvfp4)


class QuantizedExperts(nn.Module):
    """Stands in for transformers' module of gated experts without biases."""

    def __init__(self, gate_up: GroupedLinear, gate: Callable[[Tensor], Tensor], down: GroupedLinear) -> None:
        super().__init__()
        self.gate_up = gate_up
        self.gate = gate
        self.down = down
        self.num_experts = down.num_experts
        self.nbytes = sum(method.values.nbytes + method.scales.nbytes for method in (gate_up, down))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        dtype = hidden_states.dtype
        experts, order = top_k_index.flatten().sort()
        groups = Groups.of(experts, self.num_experts)
        rows = hidden_states[order // top_k_index.shape[1]]
        rows = self.gate(self.gate_up(rows, groups).to(dtype))
        rows = self.down(rows, groups)
        rows = torch.where(experts[:, None] < self.num_experts, rows, 0)  # The others are another rank's.
        rows = torch.empty_like(rows).index_copy_(0, order, rows)
        return (rows.unflatten(0, top_k_index.shape) * top_k_weights[..., None].float()).sum(1).to(dtype)
