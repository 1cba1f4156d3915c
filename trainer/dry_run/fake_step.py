"""Runs a recipe's worst step on tensors without storage, and counts the bytes that real ones would take."""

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
from transformers import AutoModelForCausalLM

from decode.model.checkpoint import ModelCheckpoint
from decode.model.target import Target
from heads import build_head
from spec_kernels.dispatch import without_launches
from trainer.config.multi_head import MultiHeadConfig, about_head
from trainer.data.collate import collate
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.shards import Sample
from trainer.distributed.collectives import Ranks
from trainer.training.flops import Flops
from trainer.training.loss import taps_needed
from trainer.training.module import HeadModule


class Allocations(TorchDispatchMode):
    """The bytes of the tensors that are made within it, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self.seen: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        out = (_grouped_product if op is torch.ops.aten._grouped_mm.default else op)(*args, **(kwargs or {}))
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(out) if isinstance(x, Tensor)):
            if id(storage) not in given and id(storage) not in self.seen:
                self.seen.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.now)
        return out

    def _free(self, storage: int, size: int) -> None:
        self.seen.remove(storage)
        self.now -= size


def _grouped_product(left: Tensor, right: Tensor, offsets: Tensor, *_: Any, **__: Any) -> Tensor:
    """That of experts, forward or backward. torch's own for fake tensors refuses all but bfloat16."""
    return left.new_empty((len(offsets),) * (right.ndim == 2) + (len(left), right.shape[-1]))


@dataclass
class MemoryEstimate:
    module: HeadModule  # with fake weights
    flops: Flops
    moments: int  # the bytes of the optimizer's state
    step: int  # the most bytes that a batch and the optimizer hold at once, beyond all that stays


def estimate_memory(
    multi_head: MultiHeadConfig, source: ModelCheckpoint, on_gpu: bool, device: str = "cpu"
) -> MemoryEstimate:
    """A GPU's step is rehearsed on the CPU device too: autocast works on neither meta nor an absent CUDA."""
    recipe, multi_head = multi_head.shared, deepcopy(multi_head)
    length = min(recipe.data.max_length, source.max_positions)
    lengths = [length] * (recipe.train.batch_tokens // length) + [recipe.train.batch_tokens % length]
    samples = [Sample.of([0] * count, [True] * count) for count in lengths if count > 1]
    batch = collate(samples, {own.train.anchor_stride for own in multi_head.recipes.values()})

    with FakeTensorMode(allow_non_fake_inputs=True) as fake, without_launches(device) if on_gpu else nullcontext():
        heads = {}
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(deepcopy(source.config), dtype=source.dtype).requires_grad_(False)
            for name, own in multi_head.recipes.items():
                own.train.compile = False  # it would only save memory
                with about_head(name):
                    heads[name] = build_head(own.head, source.spec)
        taps = [tap for name, head in heads.items() for tap in taps_needed(head, multi_head.recipes[name])]
        with Allocations():  # for its experts
            target = Target(source, model)
        module = HeadModule(heads, multi_head.recipes, HiddenStateSource(target, taps), Ranks(), steps=1)
        batch = apply_to_collection(batch, Tensor, lambda tensor: fake.from_tensor(tensor).to(device))

        optimizer = module.optimizer
        optimizer.gradient_scales = dict.fromkeys(heads, 1.0)
        if on_gpu and module.objectives[0].mixed:
            optimizer.dtype = torch.bfloat16
        for weight in module.parameters():  # as after a step's first batch, in any step but the first
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        with Allocations() as allocations:
            module.losses(batch).sum().backward()
            optimizer.step()
    flops = Flops(module.target, taps, heads, multi_head.recipes)
    return MemoryEstimate(module, flops, size_of(tree_leaves(optimizer.moments)), allocations.peak)


def size_of(tensors: Iterable[Any] | nn.Module) -> int:
    tensors = tensors.parameters() if isinstance(tensors, nn.Module) else tensors
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))
