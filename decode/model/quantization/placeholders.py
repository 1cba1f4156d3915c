"""Finds the parameter of a model that each quantised matrix fills, and lets transformers load all the others."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from decode.model.sharding.cut import EXPERTS, Cut
from heads.quantization.schemes import Scheme
from heads.quantization.tensors import SortedTensors, StoredMatrix

KV_SCALES = (".k_scale", ".v_scale")  # Our KV cache has no scales, and transformers would report each of these.
Rows = list[StoredMatrix]  # matrices that lie under each other, such as a gate and an up projection


@dataclass(frozen=True)
class Weight:
    """Holds what fills one parameter: a linear module's matrix, or one matrix for each expert."""

    matrices: list[Rows]
    is_stack: bool = False
    is_transposed: bool = False  # The model holds each expert as [inputs, outputs].

    @property
    def matrix_shape(self) -> tuple[int, int]:
        rows = self.matrices[0]
        return sum(part.shape[0] for part in rows), rows[0].shape[1]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.matrix_shape[::-1] if self.is_transposed else self.matrix_shape
        return (len(self.matrices), *shape) if self.is_stack else shape

    @property
    def schemes(self) -> set[Scheme]:
        return {part.scheme for rows in self.matrices for part in rows}

    @property
    def can_join(self) -> bool:
        """Tells whether each matrix's parts make one quantised matrix, in the same scheme as the other matrices."""
        has_whole_blocks = all(part.shape[0] % part.scheme.block[0] == 0 for part in self.matrices[0][:-1])
        return len(self.schemes) == 1 and has_whole_blocks

    def part(self, cut: Cut, index: int) -> "Weight":
        """Returns what `cut.take` would keep of the plain weight."""
        length = self.shape[cut.dim]
        kept = []
        start = 0
        for section in cut.sections:
            width = length * section // sum(cut.sections) // cut.parts
            kept.append(range(start + index * width, start + (index + 1) * width))
            start += cut.parts * width
        if self.is_stack:
            assert cut.dim == EXPERTS
            return replace(self, matrices=[self.matrices[expert] for experts in kept for expert in experts])
        ((whole,),) = self.matrices
        return replace(self, matrices=[[whole.narrow(cut.dim, span) for span in kept]])

    def expand(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Returns the plain weight. Only one expert at a time is held in float32."""
        plain = torch.empty(self.shape, device=device, dtype=dtype)
        destinations = plain.mT if self.is_transposed else plain.view(-1, *self.matrix_shape)
        for destination, rows in zip(destinations, self.matrices, strict=True):
            for part, its_rows in zip(rows, destination.split([part.shape[0] for part in rows]), strict=True):
                its_rows.copy_(part.read().to(device).dequantize(dtype))
        return plain


def with_placeholders(
    skeleton: Any, stored: SortedTensors, dtype: torch.dtype
) -> tuple[dict[str, Tensor], dict[str, Weight]]:
    """Returns a state dict for transformers, and the weights that have only a placeholder there, by parameter name.

    A placeholder has a shape and no memory. A matrix that transformers has to rearrange is expanded here instead.
    """
    parameters = skeleton.state_dict()
    transforms = get_model_conversion_mapping(skeleton)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]

    def destination(key: str) -> tuple[str, str | None]:
        name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, parameters)
        return (key, None) if name not in parameters and key in parameters else (name, pattern)

    sources: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored.matrices, key=dot_natural_key):
        name, pattern = destination(key)
        sources[name][pattern].append(key)

    state = {key: tensor for key, tensor in stored.plain.items() if key in parameters or not key.endswith(KV_SCALES)}
    weights = {}
    for key, experts in stored.stacks.items():
        weight = Weight([[expert] for expert in experts], is_stack=True, is_transposed=True)
        weights[destination(key)[0]] = weight
        state[key] = _placeholder(weight.shape, dtype)
    for name, by_pattern in sources.items():
        found = {pattern: [stored.matrices[key] for key in keys] for pattern, keys in by_pattern.items()}
        matrices = [matrix for group in found.values() for matrix in group]
        stack = _stack_of_experts(found, converters)
        if name not in parameters:  # An MTP module is not part of the model, for example.
            state |= {matrix.name: _placeholder(matrix.shape, dtype) for matrix in matrices}
        elif stack and stack.shape == parameters[name].shape:
            weights[name] = stack
            state[name] = _placeholder(stack.shape, dtype)
        elif None in found and _is_projection(skeleton, name):
            weights[name] = Weight([matrices])
            state[matrices[0].name] = _placeholder(matrices[0].shape, dtype)
        else:
            state |= {matrix.name: matrix.read().dequantize(dtype) for matrix in matrices}
    return state, {name: weight for name, weight in weights.items() if name in parameters}


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def _is_projection(model: Any, name: str) -> bool:
    """Heads need the output layer's plain matrix, so it is not one."""
    module = model.get_submodule(name.rpartition(".")[0])
    return type(module) is nn.Linear and module is not model.get_output_embeddings()


def _stack_of_experts(found: dict[str | None, list[StoredMatrix]], converters: list[Any]) -> Weight | None:
    """Returns the experts that these matrices make, if transformers would do no more than stack and join them."""
    for converter in converters:
        only_stacks = all(isinstance(step, MergeModulelist | Concatenate) for step in converter.operations)
        if set(converter.source_patterns) != set(found) or not only_stacks:
            continue
        projections = [found[pattern] for pattern in converter.source_patterns]
        if len({(len(experts), expert.shape) for experts in projections for expert in experts}) == 1:
            return Weight([list(rows) for rows in zip(*projections, strict=True)], is_stack=True)
    return None
