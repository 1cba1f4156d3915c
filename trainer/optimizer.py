"""Muon for a head's hidden matrices and AdamW for the rest, as the one optimizer that Lightning steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Jordan et al.'s quintic, which drives every singular value close to 1 in five rounds.
NEWTON_SCHULZ, ROUNDS = (3.4445, -4.7750, 2.0315), 5


def orthogonalise(matrix: Tensor) -> Tensor:
    """Not torch.optim.Muon's, which always works in bf16, and is many times slower on a CPU without it."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / x.norm().clamp(min=1e-12)
    a, b, c = NEWTON_SCHULZ
    if x.is_cuda:
        x = x.bfloat16()
    for _ in range(ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


class Muon(torch.optim.Optimizer):
    """Groups with `orthogonal` set get Muon, scaled to the size of AdamW's steps so that both take one rate."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float = 0.9) -> None:
        super().__init__(groups, {"lr": lr, "betas": (momentum, 0.95), "orthogonal": False})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                if (grad := weight.grad) is None:
                    continue
                state = self.state[weight]
                if not state:
                    state.update(steps=0, mean=torch.zeros_like(weight))
                state["steps"] += 1
                mean = state["mean"].lerp_(grad, 1 - beta1)
                if group["orthogonal"]:
                    update = orthogonalise(grad.lerp(mean, beta1))
                    weight.add_(update, alpha=-group["lr"] * 0.2 * max(weight.shape) ** 0.5)
                else:
                    square = state.setdefault("square", torch.zeros_like(weight)).lerp_(grad.square(), 1 - beta2)
                    spread = (square / (1 - beta2 ** state["steps"])).sqrt_().add_(1e-8)
                    weight.addcdiv_(mean, spread, value=-group["lr"] / (1 - beta1 ** state["steps"]))
        return loss
