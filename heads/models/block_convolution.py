"""Implements DFlash 2's layer, which mixes each slot of a block with the slots before it around every sublayer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heads.layers import MLP, Attention, Norm
from heads.spec import Attend, TargetSpec

SIDES = 2  # A sublayer's input is convolved, and so is its output.


class BlockConvolution(nn.Module):
    """Wraps a sublayer in two causal convolutions along the block. They start as the identity.

        y[i, c] = sum over t of (base_kernel[t, c] + delta[i, t, c // group_size]) * x[i - t, c]

    x is 0 before the block's first slot. Both sides take their delta from the sublayer's input.
    """

    def __init__(self, width: int, slots: int, kernel_size: int, group_size: int) -> None:
        super().__init__()
        self.slots = slots
        self.group_size = group_size
        self.base_kernel = nn.Parameter(torch.zeros(SIDES, kernel_size, width))
        self.base_kernel.data[:, 0] = 1
        self.kernel_projection = nn.Linear(width, SIDES * kernel_size * (width // group_size), bias=False)
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        deltas = self.kernel_projection(x).unflatten(2, (*self.base_kernel.shape[:2], -1))
        kernels = self.base_kernel + deltas.repeat_interleave(self.group_size, dim=4)  # [B, T, side, t, D]
        before, after = kernels.unbind(2)
        return self._convolve(sublayer(self._convolve(x, before)), after)

    def _convolve(self, x: Tensor, kernels: Tensor) -> Tensor:
        blocks = x.unflatten(1, (-1, self.slots))
        shifted = [F.pad(blocks, (0, 0, shift, 0))[:, :, : self.slots] for shift in range(kernels.shape[2])]
        return (torch.stack(shifted, dim=3).flatten(1, 2) * kernels).sum(dim=2)


class ConvolvedLayer(nn.Module):
    """Implements Qwen3's layer with a `BlockConvolution` around its attention and its MLP."""

    def __init__(self, target: TargetSpec, slots: int, kernel_size: int, group_size: int, window: int | None) -> None:
        super().__init__()
        width = target.hidden_size
        self.input_layernorm = Norm(target)
        self.self_attn = Attention(target, width, qk_norm=True, window=window)
        self.attention_conv = BlockConvolution(width, slots, kernel_size, group_size)
        self.post_attention_layernorm = Norm(target)
        self.mlp = MLP(width, target.intermediate_size)
        self.mlp_conv = BlockConvolution(width, slots, kernel_size, group_size)

    def forward(self, states: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        states = states + self.attention_conv(
            self.input_layernorm(states), lambda x: self.self_attn(x, positions, attend)
        )
        return states + self.mlp_conv(self.post_attention_layernorm(states), self.mlp)
