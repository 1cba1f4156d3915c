"""Applies Muon to a head's hidden matrices and AdamW to the rest, as one optimizer.

ZeRO hands an optimizer a flat shard of each group's weights. Here every weight is a group of its own, so the
shards of a matrix can be joined for the one thing that is not elementwise. DeepSpeed's own Muon takes another
step than ours, and a head would then depend on the number of devices.

ZeRO also steps one group at a time, which would have every rank orthogonalise every matrix. So `Muon.deal_out` comes
first: each rank orthogonalises some of the matrices, and sends the others their shards of the result.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heads import Head
from trainer.config.schema import TrainConfig
from trainer.distributed.collectives import Ranks
from trainer.distributed.sharded_layers import ShardedWeight

# These are the coefficients of Jordan et al.'s quintic, which drives every singular value close to 1 in five steps.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
BETA2 = 0.95
ADAMW_EPSILON = 1e-8
# An orthogonal [m, n] update has an RMS of 1 / sqrt(max(m, n)). It is rescaled to this, which is typical of AdamW's.
UPDATE_RMS = 0.2
# An output matrix starts from the target's rows, which a full-sized step on a rare token would spoil.
OUTPUT_LR_SCALE = 1 / 4
# Norms have weights near 1, tens of times those of a matrix, and so have further to move.
VECTOR_LR_SCALE = 4

Moments = dict[str, Any]  # one weight's step count, and its running averages
Group = dict[str, Any]  # one weight, as `parameter_groups` describes it
GradientShard = Callable[[Any], Tensor | None]  # gives this rank's part of a gradient, if it has one


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Approximately orthogonalises a matrix, or a stack of them, by Newton-Schulz iteration in `dtype`.

    torch.optim.Muon always does this in bf16, which is many times slower on a CPU without those instructions.
    """
    tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if tall else matrix
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-12)).to(dtype)
    a, b, c = NEWTON_SCHULZ
    add_product = torch.addmm if x.ndim == 2 else torch.baddbmm  # experts come as a stack
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def orthogonalise_strips(matrix: Tensor, dtype: torch.dtype, max_rows: int | None) -> Tensor:
    """Cuts the shorter side of a matrix into equal strips of at most `max_rows`, and orthogonalises each by itself.

    A whole [m, n] matrix with m <= n takes about 20 * m FLOPs for each weight, and strips take 20 * max_rows. The
    result has the same RMS either way.
    """
    if max_rows is None:
        return orthogonalise(matrix, dtype)
    tall = matrix.shape[-2] > matrix.shape[-1]
    wide = matrix.mT if tall else matrix
    rows = max(divisor for divisor in range(1, max_rows + 1) if wide.shape[-2] % divisor == 0)
    result = orthogonalise(wide.reshape(-1, rows, wide.shape[-1]), dtype).reshape(wide.shape)
    return result.mT if tall else result


def parameter_groups(name: str, head: Head, config: TrainConfig) -> list[Group]:
    """Returns one group for each weight of a head, with its learning rate and its update rule."""
    outputs = {weight for output in head.own_outputs() for weight in output.parameters()}
    embeddings = [module.weight for module in head.modules() if isinstance(module, nn.Embedding)]
    per_token = {*head.logit_parameters(), *embeddings}
    groups = []
    for key, weight in head.named_parameters():
        if not weight.requires_grad:
            continue
        lr_scale: float = 1
        scales_channels = weight.ndim == 1 or key.endswith("base_kernel")  # as a norm or a convolution does
        if weight in outputs:
            lr_scale = OUTPUT_LR_SCALE
        elif scales_channels:
            lr_scale = VECTOR_LR_SCALE
        is_hidden_matrix = not scales_channels and weight not in per_token and min(weight.shape) > 1
        algorithm = "adamw" if config.optimizer == "muon" and not is_hidden_matrix else config.optimizer
        groups.append(
            {
                "params": [weight],
                "lr": config.lr * lr_scale,
                "momentum": config.momentum,
                "rule": algorithm,
                "muon_rows": config.muon_rows,
                "head": name,
                "key": f"{name}/{key}",
                "shape": weight.shape,
            }
        )
    return groups


def clipping_scales(norms: Mapping[str, float], max_norm: float) -> dict[str, float]:
    """Returns the factor that clips each head's gradient, and leaves out the heads that must skip the step.

    A gradient that is not finite is skipped. So is one of 0, or momentum would move the weights.
    """
    return {name: min(1.0, max_norm / norm) for name, norm in norms.items() if 0 < norm < math.inf}


class Muon(torch.optim.Optimizer):
    """Updates each group by Muon, AdamW or SGD. Muon's updates are scaled to AdamW's size, so both take one rate."""

    def __init__(self, groups: list[Group], ranks: Ranks, dtype: torch.dtype, on_head: Callable[[Any], None]) -> None:
        """Takes the dtype to orthogonalise in. `on_head` is called with each group's head, and with None at the end."""
        super().__init__(groups, {})
        self.ranks = ranks
        self.dtype = dtype
        self.on_head = on_head
        self.shapes = {group["key"]: group["shape"] for group in groups}
        self.weights = {group["key"]: group["params"][0] for group in groups}  # ZeRO puts shards in the groups
        self.share_of_peak = 1.0
        self.gradient_scales: Mapping[str, float] = {}  # by head; a head that is missing skips the step
        # Moments are kept by name rather than in `state`, which under ZeRO is keyed by unnamed shards.
        self.moments: dict[str, Moments] = {}
        self.restored: dict[str, Moments] = {}  # unsharded, until a step shows which shard this rank holds
        self.dealt_updates: dict[str, Tensor] = {}  # this rank's shards, from `deal_out` until the step uses them
        self.sharded_groups: list[Group] = []  # those that `take_sharded` has taken out of DeepSpeed's sight

    def take_sharded(self, sharded: Mapping[str, ShardedWeight]) -> None:
        """Moves the weights that ZeRO-3's layers hold, by their keys, from `step` to `step_sharded`."""
        self.sharded_groups += [
            group | {"params": [], "sharded": sharded[group["key"]]}
            for group in self.param_groups
            if group["key"] in sharded
        ]
        self.param_groups = [group for group in self.param_groups if group["key"] not in sharded]
        self.weights = {key: weight for key, weight in self.weights.items() if key not in sharded}

    def gradient_shards(self, head: str, gradient_shard: GradientShard) -> list[Tensor]:
        """Returns the parts of a head's gradient that this rank holds."""
        shards = (self._gradient_of(group, gradient_shard) for group in self._groups_of(head))
        return [shard for shard in shards if shard is not None]

    def _groups_of(self, head: str) -> list[Group]:
        return [group for group in (*self.param_groups, *self.sharded_groups) if group["head"] == head]

    def _gradient_of(self, group: Group, gradient_shard: GradientShard) -> Tensor | None:
        return group["sharded"].gradient if "sharded" in group else gradient_shard(self.weights[group["key"]])

    @torch.no_grad()
    def deal_out(self, gradient_shard: GradientShard) -> None:
        """Computes the coming step's orthogonal updates, each on one rank. All ranks must call it.

        It leaves out the first step of a process, since only that step shows which shards this rank holds.
        """
        for head in self.gradient_scales:
            matrices = [
                group
                for group in self._groups_of(head)
                if group["rule"] == "muon" and group["key"] in self.moments and not _has_whole_matrices(group)
            ]
            # A round lasts as long as its largest matrix takes, so matrices of like size go together.
            matrices.sort(key=lambda group: group["shape"].numel(), reverse=True)
            self.on_head(head)
            for start in range(0, len(matrices), self.ranks.count):
                self._deal_round(matrices[start : start + self.ranks.count], gradient_shard)
        self.on_head(None)

    def _deal_round(self, groups: Sequence[Group], gradient_shard: GradientShard) -> None:
        """Has rank i orthogonalise the matrix of group i. The last round may leave some ranks without one."""
        directions = []
        for group in groups:
            mean = self.moments[group["key"]]["mean"]
            grad = torch.zeros_like(mean)
            unpadded = self._gradient_of(group, gradient_shard)
            if unpadded is not None:
                grad[: unpadded.numel()] = unpadded.flatten()
            grad.mul_(self.gradient_scales[group["head"]])
            directions.append(_nesterov_direction(grad, mean, group["momentum"]))

        joined = self.ranks.unshard_one_each(directions)
        if self.ranks.rank < len(groups):
            own = groups[self.ranks.rank]
            size = own["shape"].numel()
            update = orthogonalise_strips(joined[:size].view(own["shape"]), self.dtype, own.get("muon_rows"))
            joined = F.pad(update.flatten(), (0, len(joined) - size))
        shards = self.ranks.shard_one_each(joined.to(self.dtype), [len(direction) for direction in directions])
        self.dealt_updates.update(zip([group["key"] for group in groups], shards, strict=True))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if group["head"] not in self.gradient_scales:
                continue
            for weight in group["params"]:
                self.on_head(group["head"])
                self._update(weight, weight.grad.mul_(self.gradient_scales[group["head"]]), group)
        self.on_head(None)
        return loss

    @torch.no_grad()
    def step_sharded(self) -> None:
        """Updates the weights that DeepSpeed does not see, and clears their gradients. All ranks must call it."""
        for group in self.sharded_groups:
            weight = group["sharded"]
            if group["head"] in self.gradient_scales:
                self.on_head(group["head"])
                self._update(weight.shard, weight.gradient.mul_(self.gradient_scales[group["head"]]), group)
            weight.gradient.zero_()
        self.on_head(None)

    def _update(self, weight: Tensor, grad: Tensor, group: Group) -> None:
        lr = group["lr"] * self.share_of_peak
        beta1 = group["momentum"]
        moments = self._moments_of(group["key"], weight)
        moments["steps"] += 1
        if group["rule"] == "muon":
            update = self._orthogonal_update(grad, moments["mean"], group)
            weight.add_(update, alpha=-lr * UPDATE_RMS * max(group["shape"][-2:]) ** 0.5)
            return
        mean = moments["mean"].lerp_(grad, 1 - beta1)
        if group["rule"] == "adamw":
            if "square" not in moments:
                moments["square"] = torch.zeros_like(weight)
            square = moments["square"].lerp_(grad.square_(), 1 - BETA2)
            denominator = torch.div(square, 1 - BETA2 ** moments["steps"], out=grad).sqrt_().add_(ADAMW_EPSILON)
            weight.addcdiv_(mean, denominator, value=-lr / (1 - beta1 ** moments["steps"]))
        else:
            weight.add_(mean, alpha=-lr)

    def _orthogonal_update(self, grad: Tensor, mean: Tensor, group: Group) -> Tensor:
        """Returns this rank's shard of a matrix's update, which it computes unless that was dealt out."""
        if group["key"] in self.dealt_updates:
            return self.dealt_updates.pop(group["key"]).to(grad.device)
        direction = _nesterov_direction(grad, mean, group["momentum"])
        if _has_whole_matrices(group):
            for matrix in direction.view(-1, *group["shape"][-2:]):
                matrix.copy_(orthogonalise_strips(matrix.to(self.ranks.device), self.dtype, group.get("muon_rows")))
            return direction
        ranks = group["sharded"].ranks if "sharded" in group else self.ranks
        whole = ranks.unshard(direction, group["shape"])
        return ranks.shard(orthogonalise_strips(whole, self.dtype, group.get("muon_rows")), grad)

    def _moments_of(self, key: str, weight: Tensor) -> Moments:
        if key in self.restored:
            self.moments[key] = _map_tensors(
                self.restored.pop(key), lambda full: self.ranks.shard(full, weight).clone()
            )
        elif key not in self.moments:
            self.moments[key] = {"steps": 0, "mean": torch.zeros_like(weight)}
        return self.moments[key]

    def full_moments(self) -> dict[str, Moments]:
        """Gathers the unsharded moments into rank 0's host memory. All ranks must call it."""

        def gather(key: str, shard: Tensor) -> Tensor | None:
            shape = self.shapes[key]
            if self.ranks.count == 1:  # On a CPU, this saves a copy.
                return self.ranks.unshard(shard, shape).cpu()
            whole = torch.empty(shape, dtype=shard.dtype) if self.ranks.leads else None
            self.ranks.unshard_into(whole, shard, shape.numel())
            return whole

        gathered = {key: _map_tensors(moments, partial(gather, key)) for key, moments in self.moments.items()}
        return self.restored | gathered


def _has_whole_matrices(group: Group) -> bool:
    """Tells whether each rank holds whole experts of a stack, which it can orthogonalise by itself."""
    return "sharded" in group and len(group["shape"]) == 3


def _nesterov_direction(grad: Tensor, mean: Tensor, momentum: float) -> Tensor:
    """Moves `mean` towards the gradient, and then overwrites the gradient with the direction of the step."""
    return grad.lerp_(mean.lerp_(grad, 1 - momentum), momentum)


def _map_tensors(moments: Moments, function: Callable[[Tensor], Any]) -> Moments:
    return {name: function(value) if isinstance(value, Tensor) else value for name, value in moments.items()}
