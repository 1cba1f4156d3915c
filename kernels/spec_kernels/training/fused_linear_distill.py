"""An output layer and its distillation loss as one operation, forward and backward, without whole logits.

Those of 4,096 rows, 32,000 draft tokens and 7 depths take 3.7 GB in fp32, and autograd would keep several copies.
Here a chunk's logits are made, turned into their gradient in place by `distil`, multiplied back, and dropped.
The products are left to the BLAS: a kernel that held them too would have to compute each logit twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from spec_kernels.training.distill_loss import TeacherTargets, Terms, distil


def linear_distillation(
    readouts: Tensor,  # [K, N, W]
    output: Callable[[Tensor], Tensor],  # from [K, n, W] to logits [K, n, Vd]
    parameters: Sequence[Tensor],  # those of `output` that are trained
    weights: Tensor,  # [K, N]
    lesson: Callable[
        [int, int], TeacherTargets
    ],  # of the labels from a start to a stop; row (k, n) has label n * stride + k
    stride: int,
    terms: Terms,
    chunk: int,  # how many of the N at a time
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the rows' losses, and each row's overlap [K, N]."""
    depth, count = weights.shape
    grads = [torch.empty_like(readouts), *map(torch.zeros_like, parameters)]
    total, overlaps = weights.new_zeros(()), torch.empty_like(weights)

    def add(rows: slice) -> None:  # a function, so that a chunk's tensors are gone before the next one's exist
        inputs = readouts[:, rows].detach().requires_grad_()
        with torch.enable_grad():
            logits = output(inputs)
        with torch.no_grad():
            # The rows of a chunk score one run of labels between them, so the teacher runs once for all depths.
            taught = lesson(stride * rows.start, stride * (rows.stop - 1) + depth)
            loss, logit_grads, overlaps[:, rows] = distil(logits.detach(), weights[:, rows], taught, stride, terms)
            grads[0][:, rows], *parts = torch.autograd.grad(logits, [inputs, *parameters], logit_grads)
            for sum_so_far, part in zip([total, *grads[1:]], [loss, *parts], strict=True):
                sum_so_far += part

    for start in range(0, count, chunk):
        add(slice(start, min(start + chunk, count)))
    return _WithGradients.apply(total, grads, readouts, *parameters), overlaps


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
