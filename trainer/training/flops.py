"""The FLOPs that a step needs: its matrix products and causal attention, without what is computed twice."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from torch.utils.flop_counter import FlopCounterMode

from decode.core.hardware import seconds
from decode.model.linear import PackedLinear
from decode.model.target import Target
from heads import Head, ParallelHead, build_head
from spec_kernels.training.varlen_attention import VarlenMetadata
from trainer.config.schema import Recipe
from trainer.training.unroll import unroll

BACKWARD = 2  # times the forward pass


class Flops:
    def __init__(
        self, target: Target, taps: Iterable[int], heads: Mapping[str, Head], recipes: Mapping[str, Recipe]
    ) -> None:
        config, spec, depth = target.source.config, target.source.spec, max(taps) / target.num_layers
        shape = target.kv_shape
        self.target_row = 2 * _active_weights(target, config.to_dict()) * depth
        self.target_pair = 2 * spec.num_heads * (shape.key_width + shape.value_width) * shape.layers * depth
        self.head_row = self.head_pair = self.label = self.label_pair = 0.0
        for name, head in heads.items():
            self._add(head, recipes[name])

    def of_target(self, rows: Sequence[int]) -> float:
        """For texts of that many rows."""
        return sum(self.target_row * count + self.target_pair * count**2 / 2 for count in rows)

    def of_heads(self, rows: Sequence[int], labels: int) -> float:
        pairs = sum(count**2 / 2 for count in rows)
        per_label = self.label + self.label_pair * pairs / sum(rows)
        return self.head_row * sum(rows) + self.head_pair * pairs + per_label * labels

    def _add(self, head: Head, recipe: Recipe) -> None:
        with torch.device("meta"):
            shell = build_head(head.config, head.target).bfloat16()  # on meta, experts take nothing else
            least, one_more_row, one_more_chain = (_unrolled(shell, recipe.depth, *n) for n in [(2, 1), (3, 1), (2, 2)])
        shape, passes, chains = head.kv_shape, 1 + BACKWARD, 1 / recipe.train.anchor_stride
        pair = passes * 2 * head.target.num_heads * (shape.key_width + shape.value_width) * shape.layers
        logits = 2 * head.target.hidden_size * len(head.d2t)
        self.head_row += passes * (one_more_row - least)
        self.label += passes * (one_more_chain - least) * chains
        self.label += (passes if head.own_outputs() else passes - 1) * logits * recipe.depth * chains
        self.label += logits * recipe.loss.needs_final_state
        self.head_pair += 0 if isinstance(head, ParallelHead) else pair
        self.label_pair += pair * chains * (head.slots if isinstance(head, ParallelHead) else recipe.depth - 1)


def _active_weights(target: Target, config: dict) -> float:
    """Those that multiply a token on its way to the final state. Experts come as a stack, of which it meets a few."""
    total = 0.0
    for module in target.model.modules():
        if module is target.lm_head or isinstance(module, torch.nn.Embedding):
            continue
        if isinstance(module, PackedLinear):
            total += module.in_features * module.out_features
        for weight in module.parameters(recurse=False):
            is_expert_stack = weight.ndim == 3
            total += weight.numel() * (config.get("num_experts_per_tok", 1) / len(weight) if is_expert_stack else 1)
    return total


def _unrolled(head: Head, depth: int, rows: int, chains: int) -> int:
    states = torch.empty(rows, head.target.hidden_size, dtype=torch.bfloat16)
    tokens = torch.zeros(rows, dtype=torch.int64)
    experts = {torch.ops.aten._grouped_mm: lambda left, right, *_, **__: 2 * left[0] * left[1] * right[-1]}
    spans = [VarlenMetadata([rows], [count], tokens[:count], tokens[:count]) for count in (rows, chains)]
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=experts) as counter:
        unroll(head, dict.fromkeys(head.taps, states), tokens, states, spans[0], spans[1], depth)
    return counter.get_total_flops()


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """A second's worth: the maker's figure for a GPU that Lightning knows, and else that of a large product here."""
    if device.type == "cuda" and (known := get_available_flops(device, dtype)):
        return known
    size = 1024 if device.type == "cpu" else 8192
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    return 2 * size**3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(3))
