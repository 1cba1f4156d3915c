"""Runs a recipe's largest step on tensors without storage, and counts the bytes that real ones would take."""

import weakref
from collections.abc import Iterable
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from decode.model.checkpoint import ModelCheckpoint
from decode.model.target import Target
from heads import Head, build_head
from heads.models.mtp import MTPConfig
from spec_kernels.dispatch import without_launches
from trainer.config.multi_head import MultiHeadConfig, about_head
from trainer.data.collate import TrainBatch, collate
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.shards import Sample
from trainer.distributed.collectives import Ranks
from trainer.distributed.zero_config import layer_sharding, zero_config
from trainer.dry_run.known_targets import with_known_shapes
from trainer.training.flops import Flops
from trainer.training.loss import taps_needed
from trainer.training.module import HeadModule


class Allocations(TorchDispatchMode):
    """Counts the bytes of the live tensors that were created inside the context, and their peak."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0
        self.peak = 0
        self.seen: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if op is torch.ops.aten._grouped_mm.default:
            op = _fake_grouped_mm
        elif op is torch.ops.aten.bincount.default and isinstance(args[0], FakeTensor):
            op = _fake_bincount
        out = op(*args, **(kwargs or {}))
        inputs = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(out):
            if id(storage) not in inputs and id(storage) not in self.seen:
                self.seen.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.now)
        return out

    def _free(self, storage: int, size: int) -> None:
        self.seen.remove(storage)
        self.now -= size


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _fake_grouped_mm(left: Tensor, right: Tensor, offsets: Tensor, *_: Any, **__: Any) -> Tensor:
    """Returns an empty result of the experts' grouped matmul. torch's own fake version accepts only bfloat16."""
    if right.ndim == 2:  # the gradient of the stacked weights
        return left.new_empty(len(offsets), len(left), right.shape[-1])
    return left.new_empty(len(left), right.shape[-1])


def _fake_bincount(values: Tensor, weights: None = None, minlength: int = 0) -> Tensor:
    """Returns real counts that send every token to the first expert. Memory does not depend on the choice."""
    with unset_fake_temporarily():
        return torch.tensor([len(values), *[0] * (minlength - 1)])


class SimulatedRanks(Ranks):
    """Stands for rank 0 of several. It allocates what that rank would, and sends nothing."""

    moved_bytes = 0  # of the large layers' weights and gradients, sent or received

    def stack(self, values: Tensor) -> Tensor:
        return values.new_empty(self.count, *values.shape)

    def _broadcast(self, values: Tensor, owner: int) -> None:
        self.moved_bytes += values.nbytes

    def _reduce(self, values: Tensor, owner: int) -> None:
        self.moved_bytes += values.nbytes


@dataclass
class ShardedEstimate:
    """Holds the bytes that a rank needs for the heads under ZeRO-3."""

    weights: int  # its shards of the large layers
    moments: int  # the optimizer's state for those
    other_weights: list[int]  # all of each head's other weights, which DeepSpeed shards
    other_moments: int
    forward: int  # the peak temporary tensors of an unsharded head's pass without gradients, as in validation
    moved: int  # what the rank sends and receives for one batch


@dataclass
class MemoryEstimate:
    """Holds what one simulated step showed."""

    module: HeadModule  # with fake weights, unsharded
    flops: Flops
    moments: int  # the bytes of the optimizer's state, unsharded
    step: int  # the peak bytes of the temporary tensors of a batch and the optimizer
    shipped_mtp: Head | None  # the target's own module, which is timed beside the heads
    sharded: ShardedEstimate | None = None


def estimate_memory(
    multi_head: MultiHeadConfig, source: ModelCheckpoint, on_gpu: bool, device: str = "cpu", ranks: int = 1
) -> MemoryEstimate:
    """Simulates a step. A GPU's step uses the CPU device too, as autocast works on neither meta nor an absent CUDA."""
    multi_head = deepcopy(multi_head)
    for head_recipe in multi_head.recipes.values():
        head_recipe.train.compile = False  # it would only save memory
    batch = _largest_batch(multi_head, source)
    kernels = without_launches(device) if on_gpu else nullcontext()
    sharding = layer_sharding(zero_config(multi_head.shared, ranks))

    with FakeTensorMode(allow_non_fake_inputs=True) as fake, kernels:
        with torch.device(device):
            model = source.build_model()
            shipped_mtp = build_head(MTPConfig(native=True), source.spec) if source.spec.native_mtp else None
        with Allocations():  # it supplies the grouped matmul for experts
            target = Target(source, model)
        batch = apply_to_collection(batch, Tensor, lambda tensor: fake.from_tensor(tensor).to(device))
        module = _fake_module(multi_head, target, on_gpu)
        _first_step(module)
        sharded = None
        if sharding:
            with Allocations() as forward, torch.no_grad():
                module.losses(batch)
            sharded_module = _fake_module(multi_head, target, on_gpu)
            simulated = SimulatedRanks(count=ranks, device=target.device)
            sharded_module.shard_large_layers(simulated, sharding)
            _first_step(sharded_module)
            step = _peak_of_step(sharded_module, batch)
            sharded = _sharded_estimate(sharded_module, forward.peak, simulated.moved_bytes if ranks > 1 else 0)
        else:
            step = _peak_of_step(module, batch)
    flops = Flops(target, module.hidden_states.taps, module.heads, multi_head.recipes)
    return MemoryEstimate(module, flops, size_of(tree_leaves(module.optimizer.moments)), step, shipped_mtp, sharded)


def _fake_module(multi_head: MultiHeadConfig, target: Target, on_gpu: bool) -> HeadModule:
    heads = {}
    for name, recipe in multi_head.recipes.items():
        with about_head(name), target.device:
            heads[name] = build_head(with_known_shapes(recipe.head), target.source.spec)
    taps = [tap for name, head in heads.items() for tap in taps_needed(head, multi_head.recipes[name])]
    module = HeadModule(heads, multi_head.recipes, HiddenStateSource(target, taps), Ranks(), steps=1)
    module.optimizer.gradient_scales = dict.fromkeys(heads, 1.0)
    if on_gpu and module.objectives[0].mixed:
        module.optimizer.dtype = torch.bfloat16
    return module


def _first_step(module: HeadModule) -> None:
    """Leaves the gradients and moments as they are after a step's first batch, in any step but the first."""
    for weight in module.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    module.optimizer.step()
    module.optimizer.step_sharded()


def _peak_of_step(module: HeadModule, batch: TrainBatch) -> int:
    with Allocations() as allocations:
        module.losses(batch).sum().backward()
        module.optimizer.step()
        module.optimizer.step_sharded()
    return allocations.peak


def _sharded_estimate(module: HeadModule, forward: int, moved: int) -> ShardedEstimate:
    optimizer = module.optimizer
    moments = size_of(tree_leaves([optimizer.moments[group["key"]] for group in optimizer.sharded_groups]))
    return ShardedEstimate(
        weights=size_of(group["sharded"].shard for group in optimizer.sharded_groups),
        moments=moments,
        other_weights=[size_of(head) for head in module.heads.values()],
        other_moments=size_of(tree_leaves(optimizer.moments)) - moments,
        forward=forward,
        moved=moved,
    )


def _largest_batch(multi_head: MultiHeadConfig, source: ModelCheckpoint) -> TrainBatch:
    """Returns a full batch of the longest samples, in which every token is a label."""
    recipe = multi_head.shared
    length = min(recipe.data.max_length, source.max_positions)
    lengths = [length] * (recipe.train.batch_tokens // length) + [recipe.train.batch_tokens % length]
    samples = [Sample.of([0] * count, [True] * count) for count in lengths if count > 1]
    return collate(samples, {head_recipe.train.anchor_stride for head_recipe in multi_head.recipes.values()})


def size_of(tensors: Iterable[Any] | nn.Module) -> int:
    """Returns the bytes of some tensors, or of a module's parameters."""
    tensors = tensors.parameters() if isinstance(tensors, nn.Module) else tensors
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))
