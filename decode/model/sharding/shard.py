"""Turns a transformers model into one rank's part of it, and joins that part's results with the other ranks'.

A shard has plain tensors and the model's own module classes, so it is packed and fused as a whole model is.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as Placement
from torch.utils.hooks import RemovableHandle
from transformers.distributed import DistributedConfig

from decode.model.sharding.cut import INPUTS, OUTPUTS, Cut
from decode.model.sharding.plan import ShardPlan, join


class Shard:
    """Carries out a plan on one rank of `mesh`."""

    def __init__(self, plan: ShardPlan, mesh: DeviceMesh) -> None:
        self.plan = plan
        self.group = mesh.get_group()
        self.size = mesh.size()
        self.rank = mesh.get_local_rank()
        self._hooks: WeakKeyDictionary[nn.Module, list[RemovableHandle]] = WeakKeyDictionary()

    def index_in(self, cut: Cut) -> int:
        """Returns which of a cut's parts this rank holds."""
        return self.rank * cut.parts // self.size

    def take(self, tensor: Tensor, cut: Cut) -> Tensor:
        """Returns this rank's part of a whole tensor."""
        return cut.take(tensor, self.index_in(cut))

    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        """Returns the sum over the ranks, which is the same on each. It may overwrite its argument."""
        total = partial_sum.contiguous()
        dist.all_reduce(total, group=self.group)
        return total

    def reader_of(self, model_class: Any, config: Any) -> Any:
        """Returns a stand-in for `model_class` whose `from_pretrained` reads only this rank's parts.

        transformers does that for each parameter that is a DTensor. Its own way to make them needs a mesh of all
        processes and wraps every module, so we override that one step.
        """
        if model_class.config_class is type(config.get_text_config()):  # It takes only the text half.
            config = config.get_text_config()
        mark_parts = self._mark_parts

        class Reader(model_class):
            def __new__(cls, *args: Any, **kwargs: Any) -> Any:
                """transformers knows a model by its class, so the model has to be of the original one."""
                return model_class(*args, **kwargs)

            @classmethod
            def from_pretrained(cls, name: str, **options: Any) -> Any:
                return super().from_pretrained(
                    name, config=config, distributed_config=DistributedConfig(tp_size=1), **options
                )

            @classmethod
            def maybe_distribute_model(cls, model: Any, *_: Any) -> Any:
                mark_parts(model)
                return model

        return Reader

    @torch.no_grad()
    def keep_parts(self, model: Any) -> None:
        """Leaves only this rank's part of each tensor, whether it was read whole or in part."""
        for module, name, tensor, cut in self.plan.tensors_to_cut(model):
            part = tensor.to_local() if isinstance(tensor, DTensor) else self.take(tensor, cut)
            storage = part.untyped_storage()
            if storage.resizable() and storage.nbytes() > part.nbytes:  # A view of a mapped file costs no memory.
                part = part.clone()
            _replace(module, name, part)
        for path, block_plan in self.plan.blocks.items():
            block = model.get_submodule(path)
            vars(block).update(block_plan.sizes)
            if block_plan.routes_tokens:
                block._is_expert_parallel = True  # transformers then skips the routes that `_route_here` masks.
            for name, cut in block_plan.cuts.items():
                self._resize(getattr(block, name, None), cut)

    def connect(self, model: Any) -> None:
        """Makes the model's own forward pass call the collectives. Call it again after replacing any module."""
        for hook in self._hooks.get(model, ()):
            hook.remove()
        hooks = self._hooks[model] = []
        for path, block_plan in self.plan.blocks.items():
            block = model.get_submodule(path)
            for name in block_plan.summed:
                hooks.append(block.get_submodule(name).register_forward_hook(self._sum_outputs))
            for name in block_plan.gathered:
                hooks.append(block.get_submodule(name).register_forward_hook(self._gather_outputs))
            for name in block_plan.whole_input:
                hooks.append(block.get_submodule(name).register_forward_pre_hook(self._split_inputs))
            if block_plan.routes_tokens:
                hooks.append(block.register_forward_pre_hook(self._route_here))

    def summed_modules(self, model: Any) -> set[nn.Module]:
        """Returns the modules whose outputs need `all_reduce`, for code that multiplies without calling them."""
        blocks = self.plan.blocks.items()
        return {model.get_submodule(join(path, name)) for path, block_plan in blocks for name in block_plan.summed}

    def _mark_parts(self, empty_model: Any) -> None:
        """Makes a DTensor of each tensor whose cut one can express. The few others are read whole."""
        host_mesh = DeviceMesh.from_group(self.group, "cpu")
        for module, name, tensor, cut in self.plan.tensors_to_cut(empty_model):
            if cut == Cut(cut.dim, self.size):
                local = self.take(tensor.detach(), cut)
                _replace(module, name, DTensor.from_local(local, host_mesh, [Placement(cut.dim)]))

    def _resize(self, module: Any, cut: Cut) -> None:
        if isinstance(module, nn.Conv1d):  # It has one filter for each channel.
            module.in_channels = module.out_channels = module.groups = module.groups // cut.parts
        elif hasattr(module, "out_features") and cut.dim == OUTPUTS:
            module.out_features //= cut.parts
        elif hasattr(module, "in_features") and cut.dim == INPUTS:
            module.in_features //= cut.parts
            if self.rank and module.bias is not None:  # The sum must hold the bias once.
                _replace(module, "bias", torch.zeros_like(module.bias))

    def _sum_outputs(self, module: nn.Module, args: tuple, output: Tensor | tuple) -> Tensor | tuple:
        if isinstance(output, tuple):  # An MoE block may also return its router's logits.
            return self.all_reduce(output[0]), *output[1:]
        return self.all_reduce(output)

    def _gather_outputs(self, module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        parts = [torch.empty_like(output) for _ in range(self.size)]
        dist.all_gather(parts, output.contiguous(), group=self.group)
        return torch.cat(parts, dim=-1)

    def _split_inputs(self, module: nn.Module, args: tuple) -> tuple[Tensor]:
        return (args[0].chunk(self.size, dim=-1)[self.rank],)

    def _route_here(self, experts: Any, args: tuple) -> tuple[Tensor, Tensor, Tensor]:
        """Gives a route to another rank's expert a weight of 0, and the index after this rank's last expert."""
        states, chosen, weights = args
        count = experts.num_experts
        is_elsewhere = chosen // count != self.rank
        return states, (chosen % count).masked_fill(is_elsewhere, count), weights.masked_fill(is_elsewhere, 0)


def _replace(module: nn.Module, name: str, tensor: Tensor) -> None:
    is_parameter = isinstance(getattr(module, name), nn.Parameter)
    setattr(module, name, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
