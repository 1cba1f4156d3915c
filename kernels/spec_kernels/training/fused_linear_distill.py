"""Fuses an output layer with its distillation loss, forward and backward, so that the full logits never exist.

The logits of 4,096 rows, 32,000 draft tokens and 7 depths take 3.7 GB in fp32, and autograd would keep several copies.
Here a chunk's logits are computed, turned into their gradient in place by `distil`, backpropagated, and freed. The
matrix products are left to the BLAS: a kernel that included them would compute each logit twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from spec_kernels.training.distill_loss import TeacherTargets, Terms, distil


def linear_distillation(
    hidden_states: Tensor,  # [K, N, W]: the input of the output layer
    output: Callable[[Tensor], Tensor],  # from [K, n, W] to logits [K, n, Vd]
    parameters: Sequence[Tensor],  # those of `output` that are trained
    weights: Tensor,  # [K, N]
    # This returns the targets of the labels from a start to a stop. Row (k, n) has label n * stride + k.
    get_targets: Callable[[int, int], TeacherTargets],
    stride: int,
    terms: Terms,
    chunk_size: int,  # how many of the N at a time
) -> tuple[Tensor, Tensor]:
    """Returns the weighted sum of the rows' losses, and each row's overlap [K, N]."""
    depth, count = weights.shape
    grads = [torch.empty_like(hidden_states), *map(torch.zeros_like, parameters)]
    total = weights.new_zeros(())
    overlaps = torch.empty_like(weights)

    def add_chunk(rows: slice) -> None:
        """Accumulates one chunk. It is a function so that the chunk's tensors are freed before the next chunk."""
        inputs = hidden_states[:, rows].detach().requires_grad_()
        with torch.enable_grad():
            logits = output(inputs)
        with torch.no_grad():
            # The rows of a chunk score one run of labels between them, so the teacher runs once for all depths.
            targets = get_targets(stride * rows.start, stride * (rows.stop - 1) + depth)
            loss, logit_grads, overlaps[:, rows] = distil(logits.detach(), weights[:, rows], targets, stride, terms)
            grads[0][:, rows], *parts = torch.autograd.grad(logits, [inputs, *parameters], logit_grads)
            for sum_so_far, part in zip([total, *grads[1:]], [loss, *parts], strict=True):
                sum_so_far += part

    for start in range(0, count, chunk_size):
        add_chunk(slice(start, min(start + chunk_size, count)))
    return _WithGradients.apply(total, grads, hidden_states, *parameters), overlaps


class _WithGradients(torch.autograd.Function):
    """Ties a value to the inputs whose gradients are already known."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, grads: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.grads = grads
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple:
        grads = vars(ctx).pop("grads")  # they are scaled in place, so a second backward pass must fail
        return None, None, *(grad.mul_(scale) for grad in grads)
