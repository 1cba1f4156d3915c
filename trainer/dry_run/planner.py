"""Estimates a run's memory on a machine, and finds the changes to its recipe that would make it fit."""

import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from copy import deepcopy

import torch
from torch.distributed.device_mesh import DeviceMesh

from decode.core import hardware
from decode.model.checkpoint import ModelCheckpoint
from decode.model.description import check_takes_heads
from decode.model.quantization.memory import HOPPER
from decode.model.sharding.fake_mesh import fake_mesh
from spec_common.errors import InputError
from trainer.config.multi_head import MultiHeadConfig
from trainer.config.schema import Recipe
from trainer.distributed.launch import ranks_for
from trainer.distributed.zero_config import layer_sharding, zero_config
from trainer.dry_run import checks, memory
from trainer.dry_run.fake_step import MemoryEstimate, estimate_memory
from trainer.dry_run.known_targets import shapes_of
from trainer.dry_run.memory import GIB, Memory
from trainer.training.forecast import Rates

DEFAULT_GPU_GIB = 80
A100_FLOPS = 312e12  # in bfloat16; a plan for another machine assumes that GPU
H100_FLOPS = 989e12  # It assumes this one instead if the GPU has more memory than any A100.
AMPERE = (8, 0)
NODE_GPUS = 8
USABLE_SHARE = 0.9  # the rest goes to CUDA itself, and to fragmentation
# The advice spreads the target over more GPUs until it takes less than these shares of the primary GPU and the others.
MAX_PRIMARY_GPU_SHARE = 0.7
MAX_OTHER_GPU_SHARE = 0.8
MIN_BATCH_TOKENS = 256
Changes = dict[str, object]  # new values, by dotted recipe key


class Planner:
    """Estimates a run's memory on this machine or on a GPU of `gpu_gib`, with and without changes to the recipe."""

    def __init__(self, multi_head: MultiHeadConfig, gpu_gib: float | None, nodes: int | None = None) -> None:
        self.multi_head = multi_head
        self.given_nodes = nodes
        target = multi_head.shared.target
        self.gpus = torch.cuda.device_count() if hardware.default_device().type == "cuda" else 0
        self.for_this_machine = gpu_gib is None and self.nodes(multi_head.shared) == 1
        is_gpu_recipe = target.dtype in ("bfloat16", "float16") or target.gpus > 1
        self.capability = HOPPER if (gpu_gib or 0) > DEFAULT_GPU_GIB else AMPERE
        if self.gpus and not gpu_gib:
            self.capability = torch.cuda.get_device_capability(0)
            gpu_gib = torch.cuda.get_device_properties(0).total_memory / GIB
        elif is_gpu_recipe and not gpu_gib:
            gpu_gib = DEFAULT_GPU_GIB
            self.for_this_machine = False
        self.on_gpu = gpu_gib is not None
        self.limited_by: str | None = None
        if gpu_gib:
            self.capacity = gpu_gib * GIB
        else:
            self.capacity, self.limited_by = memory.cpu_capacity(self.ranks_per_node(multi_head.shared))
        self.base_changes: Changes = {"target.dtype": "bfloat16"} if self.on_gpu and target.dtype == "auto" else {}
        self.source = self._shapes()
        check_takes_heads(self.source.spec)
        if target.tensor_parallel > 1:
            checks.checked_shard_plan(self.source, target.tensor_parallel)
        self.estimates: dict[tuple, MemoryEstimate] = {}

    def _shapes(self, mesh: DeviceMesh | None = None) -> ModelCheckpoint:
        target = self.changed({}).shared.target
        return shapes_of(target.model, target.dtype, target.adapter, target.revision, mesh)

    def ranks_per_node(self, recipe: Recipe) -> int:
        one_group = min(recipe.target.tensor_parallel, NODE_GPUS)
        return recipe.parallel.ranks or max(one_group, ranks_for(recipe, self.gpus) if self.gpus else 1)

    def nodes(self, recipe: Recipe) -> int:
        """Returns the nodes that were asked for, or else as many as one group of ranks needs."""
        return self.given_nodes or math.ceil(recipe.target.tensor_parallel / self.ranks_per_node(recipe))

    def ranks(self, recipe: Recipe) -> int:
        return self.nodes(recipe) * self.ranks_per_node(recipe)

    def rates(self) -> Rates:
        recipe = self.multi_head.shared
        if self.for_this_machine or not self.on_gpu:
            return Rates.measure(recipe, hardware.default_device(), self.ranks(recipe))
        return Rates.of_gpus(recipe, H100_FLOPS if self.assumes_hopper else A100_FLOPS, self.ranks(recipe))

    def describe_machine(self) -> str:
        recipe = self.multi_head.shared
        if self.for_this_machine or not self.on_gpu:
            return "this machine"
        return f"{self.ranks(recipe) * recipe.target.gpus} {'H100 or H200' if self.assumes_hopper else 'A100'}"

    @property
    def assumes_hopper(self) -> bool:
        return self.capability >= HOPPER

    def changed(self, changes: Changes) -> MultiHeadConfig:
        """Returns a copy of the configuration with the changes applied to every head's recipe."""
        multi_head = deepcopy(self.multi_head)
        for recipe in multi_head.recipes.values():
            for key, value in (self.base_changes | changes).items():
                section, name = key.split(".")
                setattr(getattr(recipe, section), name, value)
        return multi_head

    def estimate(self, changes: Changes) -> MemoryEstimate:
        """Simulates a step, or reuses an earlier simulation that had the same batches and sharding."""
        multi_head = self.changed(changes)
        recipe = multi_head.shared
        ranks = self.ranks(recipe)
        is_stage_3 = layer_sharding(zero_config(recipe, ranks)) is not None
        group_size = recipe.target.tensor_parallel
        shape = (recipe.train.batch_tokens, recipe.train.checkpoint_activations, is_stage_3 and ranks, group_size)
        if shape not in self.estimates:
            with fake_mesh(group_size) if group_size > 1 else nullcontext() as mesh:
                source = self._shapes(mesh) if mesh else self.source
                self.estimates[shape] = estimate_memory(multi_head, source, self.on_gpu, ranks=ranks)
        return self.estimates[shape]

    def memory(self, changes: Changes) -> Memory:
        recipe = self.changed(changes).shared
        if self.on_gpu:
            return memory.on_gpu(recipe, self.estimate(changes), self.ranks(recipe), self.capability)
        return memory.on_cpu(recipe, self.estimate(changes), self.ranks(recipe))

    def host_bytes(self) -> float:
        """Returns the peak of the first node's own memory, in a run on GPUs."""
        recipe = self.changed({}).shared
        return memory.on_host(recipe, self.estimate({}), self.ranks(recipe), self.ranks_per_node(recipe))

    def fits(self, changes: Changes) -> bool:
        return self.memory(changes).peak <= USABLE_SHARE * self.capacity

    def remedies(self) -> Iterator[Changes]:
        """Yields growing sets of changes that save memory, starting with the cheapest."""
        changes: Changes = {}
        recipe = self.multi_head.shared
        train = recipe.train
        while self.on_gpu and not self._target_fits(changes) and (split := self._wider_split(changes)):
            changes = changes | split
            yield changes
        batch_size = recipe.data.batch_size
        while batch_size > 1 and memory.GENERATION_KV_CACHE in self.memory(changes).parts:
            batch_size //= 2
            changes = changes | {"data.batch_size": batch_size}
            yield changes
        if not train.checkpoint_activations and self._depends_on_batch(changes):
            changes = changes | {"train.checkpoint_activations": True}
            yield changes
        if self.on_gpu and not recipe.parallel.offload_optimizer:
            changes = changes | {"parallel.offload_optimizer": True}
            yield changes
        can_raise_stage = recipe.parallel.zero_stage != 3 and not recipe.parallel.deepspeed_config
        if can_raise_stage and self.ranks(self.changed(changes).shared) > 1:
            changes = changes | {"parallel.zero_stage": 3}
            yield changes
        for factor in (2, 4, 16):
            tokens = train.batch_tokens // factor
            if tokens < MIN_BATCH_TOKENS or not self._depends_on_batch(changes):
                break
            smaller = changes | {"train.batch_tokens": tokens, "train.accumulate": train.accumulate * factor}
            if tokens < recipe.data.max_length:
                smaller["data.max_length"] = tokens
            yield smaller

    def _depends_on_batch(self, changes: Changes) -> bool:
        return memory.FINAL_TIMING not in self.memory(changes).parts

    def _wider_split(self, changes: Changes) -> Changes | None:
        """Returns the change that spreads the target over more GPUs, with tensor parallelism if it can."""
        recipe = self.changed(changes).shared
        target = recipe.target
        too_large_by = self.memory(changes).parts["target"] / (MAX_PRIMARY_GPU_SHARE * self.capacity)
        group_size = target.tensor_parallel * 2 ** max(1, math.ceil(math.log2(too_large_by)))
        has_fixed_ranks = self.given_nodes or recipe.parallel.ranks
        if target.gpus == 1 and not (has_fixed_ranks and self.ranks(recipe) % group_size):
            with suppress(InputError):
                if not checks.checked_shard_plan(self.source, group_size).reasons:
                    return {"target.tensor_parallel": group_size}
        if target.tensor_parallel == 1 and 2 * target.gpus <= self.source.spec.num_layers:
            return {"target.gpus": 2 * target.gpus}
        return None

    def _target_fits(self, changes: Changes) -> bool:
        needs = self.memory(changes)
        fits_primary = needs.parts["target"] < MAX_PRIMARY_GPU_SHARE * self.capacity
        return fits_primary and needs.other_gpu < MAX_OTHER_GPU_SHARE * self.capacity
