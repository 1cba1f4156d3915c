"""Shards a head's large matrices for ZeRO-3, and gathers only the part that is being multiplied.

DeepSpeed's stage 3 cannot do that. It gathers whole parameters, and all of a layer's experts are one parameter. It also
reduces a gradient only after the weight's last use, and a head runs once for each depth, so every rank would hold the
head's whole gradient. These layers hide their weights from DeepSpeed, and reduce each part's gradient at once.

A part is gathered whether or not this rank has rows for it, so every rank takes the same collectives.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from trainer.distributed.collectives import Ranks

PART_ELEMENTS = 2**28  # Experts are gathered together up to this size. Any other matrix is a part by itself.


class ShardedWeight:
    """Holds this rank's flat shard of a matrix [out, in], or of a stack of them. A stack is cut between matrices."""

    def __init__(self, whole: Tensor, ranks: Ranks, device: torch.device | None) -> None:
        """The shard and its gradient live on `device`, which is the host if they are offloaded."""
        self.ranks = ranks
        self.shape = whole.shape
        self.matrix_size = whole.shape[-2:].numel()
        self.num_matrices = whole.shape[:-2].numel()
        unit = self.matrix_size if whole.ndim == 3 else 1
        size = unit * math.ceil(whole.numel() / unit / ranks.count)
        self.shard = torch.empty(size, dtype=whole.dtype, device=device)
        self.shard.copy_(ranks.shard(whole.detach(), self.shard)).requires_grad_()
        self.gradient = torch.zeros_like(self.shard)

    @torch.compiler.disable
    def multiply(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Applies the first matrix to the first `counts[0]` of the rows [R, in], the second to the next, and so on."""
        device_type = rows.device.type
        is_mixed = torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if is_mixed else self.shard.dtype
        spans = [slice(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]
        return _Multiply.apply(rows.to(dtype), self.shard, self, spans)

    def parts(self) -> Iterator[slice]:
        """Yields the runs of matrices that are gathered together."""
        length = max(1, PART_ELEMENTS // self.matrix_size)
        for start in range(0, self.num_matrices, length):
            yield slice(start, min(start + length, self.num_matrices))

    def gather(self, part: slice, dtype: torch.dtype) -> Tensor:
        """Returns a part's matrices. All ranks must call it."""
        flat = self.ranks.gather_range(self.shard, part.start * self.matrix_size, part.stop * self.matrix_size, dtype)
        return flat.view(-1, *self.shape[-2:])

    def add_gradient(self, part: slice, gradient: Tensor) -> None:
        """Adds the ranks' mean of a part's gradient to their shards, as DeepSpeed would. All ranks must call it."""
        share = gradient.flatten().to(self.gradient.dtype).div_(self.ranks.count)
        self.ranks.reduce_range(self.gradient, part.start * self.matrix_size, share)


class _Multiply(torch.autograd.Function):
    """Takes the shard only so that the backward pass runs even if the rows need no gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, shard: Tensor, weight: ShardedWeight, spans: list[slice]) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.weight = weight
        ctx.spans = spans
        outputs = rows.new_empty(len(rows), weight.shape[-2])
        for part in weight.parts():
            matrices = weight.gather(part, rows.dtype)
            for index, span in _with_rows(spans[part]):
                torch.mm(rows[span], matrices[index].T, out=outputs[span])
            del matrices
        return outputs

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor, None, None, None]:
        (rows,) = ctx.saved_tensors
        weight: ShardedWeight = ctx.weight
        row_grads = rows.new_empty(rows.shape)
        for part in weight.parts():
            matrices = weight.gather(part, rows.dtype)
            gradient = torch.zeros_like(matrices)
            for index, span in _with_rows(ctx.spans[part]):
                torch.mm(output_grads[span], matrices[index], out=row_grads[span])
                torch.mm(output_grads[span].T, rows[span], out=gradient[index])
            del matrices
            weight.add_gradient(part, gradient)
            del gradient
        return row_grads, None, None, None


def _with_rows(spans: Sequence[slice]) -> list[tuple[int, slice]]:
    return [(index, span) for index, span in enumerate(spans) if span.start < span.stop]


class ShardedLinear(nn.Module):
    """Stands in for an `nn.Linear`. Its bias stays a parameter."""

    def __init__(self, linear: nn.Linear, ranks: Ranks, device: torch.device | None) -> None:
        super().__init__()
        self.sharded = {"weight": ShardedWeight(linear.weight, ranks, device)}
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        outputs = self.sharded["weight"].multiply(rows, [len(rows)]).unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


class ShardedExperts(nn.Module):
    """Stands in for transformers' stack of gated MLPs."""

    def __init__(self, experts: Any, ranks: Ranks, device: torch.device | None) -> None:
        super().__init__()
        self.sharded = {name: ShardedWeight(stack, ranks, device) for name, stack in experts.named_parameters()}
        self.act_fn = experts.act_fn

    @torch.compiler.disable
    def forward(self, states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Takes states [T, D], and the experts [T, K] that each has chosen, with their shares of the output."""
        gate_up = self.sharded["gate_up_proj"]
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=gate_up.num_matrices).tolist()
        gate, up = gate_up.multiply(states[order // chosen.shape[1]], counts).chunk(2, dim=1)
        outputs = self.sharded["down_proj"].multiply(self.act_fn(gate) * up, counts)
        by_token = outputs[order.argsort()].unflatten(0, chosen.shape)
        return (by_token * shares[..., None]).sum(dim=1).to(states.dtype)


def is_experts(module: nn.Module) -> bool:
    """Tells whether a module is a stack of experts, as every family with an MTP module has them."""
    dimensions = {name: weight.ndim for name, weight in module.named_parameters(recurse=False)}
    return dimensions == {"gate_up_proj": 3, "down_proj": 3}


def expert_weights(model: nn.Module) -> set[Tensor]:
    return {weight for module in model.modules() if is_experts(module) for weight in module.parameters()}


def shard_layers(
    model: nn.Module, ranks: Ranks, device: torch.device | None, min_elements: int, kept: Collection[Tensor]
) -> dict[str, ShardedWeight]:
    """Replaces the linear layers and experts above a size, and returns their weights by their former names.

    All ranks must then call those layers equally often. A layer with a weight in `kept` is left as it is.
    """
    sharded: dict[str, ShardedWeight] = {}
    for name in [name for name, _ in model.named_modules()]:
        layer = model.get_submodule(name)
        weights = set(layer.parameters(recurse=False))
        is_large = any(weight.numel() > min_elements for weight in weights)
        if not is_large or weights & set(kept):
            continue
        replacement: ShardedLinear | ShardedExperts
        if isinstance(layer, nn.Linear):
            replacement = ShardedLinear(layer, ranks, device)
        elif is_experts(layer):
            replacement = ShardedExperts(layer, ranks, device)
        else:
            continue
        model.set_submodule(name, replacement)
        sharded |= {f"{name}.{key}": weight for key, weight in replacement.sharded.items()}
    return sharded
