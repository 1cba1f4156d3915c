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
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from decode.model.checkpoint import ModelCheckpoint
from decode.model.target import Target
from heads import build_head
from spec_kernels.dispatch import without_launches
from trainer.config.multi_head import MultiHeadConfig, about_head
from trainer.data.collate import TrainBatch, collate
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.shards import Sample
from trainer.distributed.collectives import Ranks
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


@dataclass
class MemoryEstimate:
    """Holds what one simulated step in a single process showed."""

    module: HeadModule  # with fake weights
    flops: Flops
    moments: int  # the bytes of the optimizer's state
    step: int  # the peak bytes of the temporary tensors of a batch and the optimizer


def estimate_memory(
    multi_head: MultiHeadConfig, source: ModelCheckpoint, on_gpu: bool, device: str = "cpu"
) -> MemoryEstimate:
    """Simulates a step. A GPU's step uses the CPU device too, as autocast works on neither meta nor an absent CUDA."""
    multi_head = deepcopy(multi_head)
    batch = _largest_batch(multi_head, source)
    kernels = without_launches(device) if on_gpu else nullcontext()

    with FakeTensorMode(allow_non_fake_inputs=True) as fake, kernels:
        heads = {}
        with torch.device(device):
            model = source.build_model()
            for name, head_recipe in multi_head.recipes.items():
                head_recipe.train.compile = False  # it would only save memory
                with about_head(name):
                    heads[name] = build_head(with_known_shapes(head_recipe.head), source.spec)
        taps = [tap for name, head in heads.items() for tap in taps_needed(head, multi_head.recipes[name])]
        with Allocations():  # it supplies the grouped matmul for experts
            target = Target(source, model)
        module = HeadModule(heads, multi_head.recipes, HiddenStateSource(target, taps), Ranks(), steps=1)
        batch = apply_to_collection(batch, Tensor, lambda tensor: fake.from_tensor(tensor).to(device))

        optimizer = module.optimizer
        optimizer.gradient_scales = dict.fromkeys(heads, 1.0)
        if on_gpu and module.objectives[0].mixed:
            optimizer.dtype = torch.bfloat16
        for weight in module.parameters():  # as after a step's first batch, in any step but the first
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        optimizer.step()
        with Allocations() as allocations:
            module.losses(batch).sum().backward()
            optimizer.step()
    flops = Flops(module.target, taps, heads, multi_head.recipes)
    return MemoryEstimate(module, flops, size_of(tree_leaves(optimizer.moments)), allocations.peak)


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
