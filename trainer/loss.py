"""Cross-entropy against the target's distribution, made a chunk of rows at a time.

Whole logits for 8,192 tokens, 32,000 draft tokens and 7 depths take 7 GB in fp32, and autograd
would keep them. Here a chunk's gradient is taken as soon as its logits exist, and they are dropped.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**21


class _SoftCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, readouts: Tensor, matrix: Tensor, weights: Tensor, teacher: Callable[[slice], Tensor], chunk_rows: int
    ) -> Tensor:
        precise = torch.promote_types(matrix.dtype, torch.float32)
        loss = weights.new_zeros((), dtype=precise)
        readout_grads = torch.empty_like(readouts)
        matrix_grad = torch.zeros_like(matrix, dtype=precise) if ctx.needs_input_grad[1] else None
        for start in range(0, readouts.shape[1], chunk_rows):
            rows = slice(start, start + chunk_rows)
            target_probs = teacher(rows).softmax(dim=1, dtype=precise)
            for states, weight, grad in zip(readouts[:, rows], weights[:, rows], readout_grads[:, rows], strict=True):
                log_probs = (states @ matrix.T).log_softmax(dim=1, dtype=precise)
                loss -= ((target_probs * log_probs).sum(dim=1) * weight).sum()
                logit_grads = log_probs.exp_().sub_(target_probs)
                # Rows are weighted on the narrow side of each product, which saves a pass over the logits.
                grad.copy_(logit_grads @ matrix * weight[:, None])
                if matrix_grad is not None:
                    matrix_grad += logit_grads.T @ (states * weight[:, None])
        ctx.save_for_backward(readout_grads, matrix_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple:
        readout_grads, matrix_grad = ctx.saved_tensors
        return readout_grads * scale, None if matrix_grad is None else matrix_grad * scale, None, None, None


def soft_cross_entropy(
    readouts: Tensor,  # [K, R, D]: for each depth, the head's state that scores label r
    matrix: Tensor,  # [Vd, D]
    weights: Tensor,  # [K, R]
    teacher: Callable[[slice], Tensor],  # the target's logits [rows, Vd] for some labels; all depths share them
    chunk_rows: int | None = None,
) -> Tensor:
    """The weighted sum of the cross-entropies."""
    # A GPU needs tall chunks to stay busy; a CPU wants them to stay in its cache.
    elements = CHUNK_ELEMENTS * (1 if matrix.is_cpu else 16)
    return _SoftCrossEntropy.apply(readouts, matrix, weights, teacher, chunk_rows or elements // len(matrix))
