"""Muon for a head's hidden matrices and AdamW for the rest, as the one optimizer that Lightning steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from heads import Head
from trainer.precision import has_fast_bf16
from trainer.recipe import TrainConfig

# Jordan et al.'s quintic, which drives every singular value close to 1 in five rounds.
NEWTON_SCHULZ, ROUNDS = (3.4445, -4.7750, 2.0315), 5


def orthogonalise(matrix: Tensor) -> Tensor:
    """Not torch.optim.Muon's, which always works in bf16, and is many times slower on a CPU without it."""
    tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if tall else matrix
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-12)
    a, b, c = NEWTON_SCHULZ
    if x.dtype != torch.float64 and has_fast_bf16(x.device):
        x = x.bfloat16()
    add_product = torch.addmm if x.ndim == 2 else torch.baddbmm  # experts come as a stack
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def parameter_groups(head: Head, config: TrainConfig) -> list[dict[str, Any]]:
    outputs = {output.weight for output in head.own_outputs()}
    by_token = {*head.logit_parameters(), *(m.weight for m in head.modules() if isinstance(m, nn.Embedding))}

    def settings(weight: nn.Parameter) -> dict[str, Any]:
        if weight in outputs:  # it starts from the target's rows, which a full-sized step on a rare token would spoil
            return {"lr": config.lr / 4}
        if weight.ndim == 1:  # norms have weights near 1, tens of times those of a matrix, and further to go
            return {"lr": config.lr * 4}
        hidden = weight not in by_token and min(weight.shape) > 1
        return {"lr": config.lr, "orthogonal": hidden and config.optimizer == "muon"}

    return [{"params": [weight], "betas": (config.momentum, 0.95), **settings(weight)} for weight in head.parameters()]


class Muon(torch.optim.Optimizer):
    """Groups with `orthogonal` set get Muon, scaled to the size of AdamW's steps so that both take one rate."""

    def __init__(self, groups: list[dict[str, Any]], on_head: Callable[[Any], None] = lambda _: None) -> None:
        """`on_head` hears the `head` of each group as its turn comes, and None at the end."""
        super().__init__(groups, {"orthogonal": False, "head": None})
        self.on_head = on_head

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            self.on_head(group["head"])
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
                    weight.add_(update, alpha=-group["lr"] * 0.2 * max(weight.shape[-2:]) ** 0.5)
                else:
                    square = state.setdefault("square", torch.zeros_like(weight)).lerp_(grad.square(), 1 - beta2)
                    spread = (square / (1 - beta2 ** state["steps"])).sqrt_().add_(1e-8)
                    weight.addcdiv_(mean, spread, value=-group["lr"] / (1 - beta1 ** state["steps"]))
        self.on_head(None)
        return loss
