"""Muon for a head's hidden matrices and AdamW for the rest, as the one optimizer that Lightning steps.

ZeRO hands an optimizer a flat piece of each group's weights. Here every weight is a group of its own, so the
pieces of a matrix can be joined for the one thing that is not elementwise. DeepSpeed's own Muon takes another
step than ours, and a head would then depend on the number of devices.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from heads import Head
from trainer.config.schema import TrainConfig
from trainer.distributed.collectives import Ranks

# Jordan et al.'s quintic, which drives every singular value close to 1 in five rounds.
NEWTON_SCHULZ, ROUNDS = (3.4445, -4.7750, 2.0315), 5
BETA2 = 0.95

Moments = dict[str, Any]  # of one weight: the count of its steps, and tensors like it


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Not torch.optim.Muon's, which always works in bf16, and is many times slower on a CPU without it."""
    tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if tall else matrix
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-12)).to(dtype)
    a, b, c = NEWTON_SCHULZ
    add_product = torch.addmm if x.ndim == 2 else torch.baddbmm  # experts come as a stack
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def parameter_groups(name: str, head: Head, config: TrainConfig) -> list[dict[str, Any]]:
    outputs = {weight for output in head.own_outputs() for weight in output.parameters()}
    by_token = {*head.logit_parameters(), *(m.weight for m in head.modules() if isinstance(m, nn.Embedding))}

    def group(key: str, weight: nn.Parameter) -> dict[str, Any]:
        hidden = weight.ndim > 1 and weight not in by_token and min(weight.shape) > 1
        # An output matrix starts from the target's rows, which a full-sized step on a rare token would spoil.
        # Norms have weights near 1, tens of times those of a matrix, and further to go.
        pace = 1 / 4 if weight in outputs else 4 if weight.ndim == 1 else 1
        rule = "adamw" if config.optimizer == "muon" and not hidden else config.optimizer
        about = {"head": name, "key": f"{name}/{key}", "shape": weight.shape}
        return {"params": [weight], "lr": config.lr * pace, "momentum": config.momentum, "rule": rule, **about}

    return [group(key, weight) for key, weight in head.named_parameters()]


class Muon(torch.optim.Optimizer):
    """Muon's steps are scaled to the size of AdamW's, so that both take one rate."""

    def __init__(
        self, groups: list[dict[str, Any]], ranks: Ranks, dtype: torch.dtype, on_head: Callable[[Any], None]
    ) -> None:
        """It orthogonalises in `dtype`. `on_head` hears the head of each group in its turn, and None at the end."""
        super().__init__(groups, {})
        self.ranks, self.dtype, self.on_head = ranks, dtype, on_head
        self.shapes = {group["key"]: group["shape"] for group in groups}
        self.share_of_peak = 1.0
        self.gradient_scales: Mapping[str, float] = {}  # by head; one that is missing sits the step out
        # By key rather than in `state`, which under ZeRO is keyed by pieces that have no name.
        self.moments: dict[str, Moments] = {}
        self.restored: dict[str, Moments] = {}  # whole, until a step shows what piece this rank holds

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"] if group["head"] in self.gradient_scales else ():
                self.on_head(group["head"])
                self._update(weight, weight.grad.mul_(self.gradient_scales[group["head"]]), group)
        self.on_head(None)
        return loss

    def _update(self, weight: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        lr, beta1, shape = group["lr"] * self.share_of_peak, group["momentum"], group["shape"]
        moments = self._moments_of(group["key"], weight)
        moments["steps"] += 1
        mean = moments["mean"].lerp_(grad, 1 - beta1)
        if group["rule"] == "muon":
            update = orthogonalise(self.ranks.join(grad.lerp_(mean, beta1), shape), self.dtype)
            weight.add_(self.ranks.cut(update, weight), alpha=-lr * 0.2 * max(shape[-2:]) ** 0.5)
        elif group["rule"] == "adamw":
            if "square" not in moments:
                moments["square"] = torch.zeros_like(weight)
            square = moments["square"].lerp_(grad.square_(), 1 - BETA2)
            spread = torch.div(square, 1 - BETA2 ** moments["steps"], out=grad).sqrt_().add_(1e-8)
            weight.addcdiv_(mean, spread, value=-lr / (1 - beta1 ** moments["steps"]))
        else:
            weight.add_(mean, alpha=-lr)

    def _moments_of(self, key: str, weight: Tensor) -> Moments:
        if key in self.restored:
            self.moments[key] = _on_tensors(self.restored.pop(key), lambda x: self.ranks.cut(x, weight).clone())
        elif key not in self.moments:
            self.moments[key] = {"steps": 0, "mean": torch.zeros_like(weight)}
        return self.moments[key]

    def whole_moments(self) -> dict[str, Moments]:
        """All ranks call it, and the leader gets them on the host."""

        def whole(key: str, piece: Tensor) -> Tensor | None:
            joined = self.ranks.join(piece, self.shapes[key])
            return joined.cpu() if self.ranks.leads else None

        return self.restored | {key: _on_tensors(moments, partial(whole, key)) for key, moments in self.moments.items()}


def _on_tensors(moments: Moments, change: Callable[[Tensor], Any]) -> Moments:
    return {name: change(value) if isinstance(value, Tensor) else value for name, value in moments.items()}
