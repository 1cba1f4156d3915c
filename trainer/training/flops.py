"""Counts a step's model FLOPs: matrix multiplications and causal attention, without recomputation."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from torch.utils.flop_counter import FlopCounterMode

from decode.core.hardware import seconds
from decode.model.layers.linear import PackedLinear
from decode.model.target import Target
from heads import Head, ParallelHead, build_head
from spec_kernels.training.varlen_attention import VarlenMetadata
from trainer.config.schema import Recipe
from trainer.training.unroll import unroll

BACKWARD = 2  # the cost of a backward pass, in forward passes


class Flops:
    """Holds the FLOPs for each row (a token), each label, and each query-key pair of attention.

    A text of n rows has n ** 2 / 2 pairs, and a multiply-add counts as 2.
    """

    def __init__(
        self, target: Target, taps: Iterable[int], heads: Mapping[str, Head], recipes: Mapping[str, Recipe]
    ) -> None:
        config = target.source.config
        spec = target.source.spec
        depth = max(taps) / target.num_layers
        widths = sum(layer.key_width + layer.value_width for layer in target.kv_layers)
        self.target_row = 2 * _active_weights(target, config.to_dict()) * depth
        self.target_pair = 2 * spec.num_heads * widths * depth
        self.head_row = 0.0
        self.head_pair = 0.0
        self.label = 0.0
        self.label_pair = 0.0
        for name, head in heads.items():
            self._add(head, recipes[name])

    def of_target(self, rows: Sequence[int]) -> float:
        """Returns the target's FLOPs, up to the deepest tap, for texts with these numbers of rows."""
        return sum(self.target_row * count + self.target_pair * count**2 / 2 for count in rows)

    def of_heads(self, rows: Sequence[int], labels: int) -> float:
        """Returns the FLOPs of all heads, forward and backward, for texts with these numbers of rows."""
        pairs = sum(count**2 / 2 for count in rows)
        per_label = self.label + self.label_pair * pairs / sum(rows)
        return self.head_row * sum(rows) + self.head_pair * pairs + per_label * labels

    def _add(self, head: Head, recipe: Recipe) -> None:
        with torch.device("meta"):
            meta_head = build_head(head.config, head.target).bfloat16()  # on meta, experts support only bf16
            # The cost is linear, so one more row or chain gives the cost of each.
            base = _unroll_flops(meta_head, recipe.depth, rows=2, chains=1)
            row_flops = _unroll_flops(meta_head, recipe.depth, rows=3, chains=1) - base
            chain_flops = _unroll_flops(meta_head, recipe.depth, rows=2, chains=2) - base
        shape = head.kv_shape
        passes = 1 + BACKWARD
        chains_per_label = 1 / recipe.train.anchor_stride
        pair = passes * 2 * head.target.num_heads * (shape.key_width + shape.value_width) * shape.layers
        vocabulary = min(len(head.d2t), recipe.loss.vocabulary or len(head.d2t))
        logits = 2 * (head.target.hidden_size if head.taps else head.state_width) * vocabulary
        trains_output = head.own_outputs() and not recipe.train.freeze_output
        logit_passes = passes if trains_output else passes - 1  # a frozen matrix needs no gradient
        self.head_row += passes * row_flops
        self.label += passes * chain_flops * chains_per_label
        self.label += logit_passes * logits * recipe.depth * chains_per_label
        if recipe.loss.needs_final_state:
            self.label += 2 * head.target.hidden_size * vocabulary
        if isinstance(head, ParallelHead):
            self.label_pair += pair * chains_per_label * head.slots
        else:
            self.head_pair += pair
            self.label_pair += pair * chains_per_label * (recipe.depth - 1)


def _active_weights(target: Target, config: dict) -> float:
    """Counts the weights that multiply one token in the target's layers. Of a stack of experts, only a few do."""
    shard = target.source.shard
    cuts = shard.plan.cuts if shard else {}
    total = 0.0
    for path, module in target.model.named_modules():
        if module is target.lm_head or isinstance(module, torch.nn.Embedding):
            continue
        parts = cuts[path].parts if path in cuts else 1  # A rank holds one part, and the count is of the whole model.
        if isinstance(module, PackedLinear):
            total += parts * module.in_features * module.out_features
        for weight in module.parameters(recurse=False):
            is_expert_stack = weight.ndim == 3 and not isinstance(module, torch.nn.Conv1d)
            total += weight.numel() * (config.get("num_experts_per_tok", 1) / len(weight) if is_expert_stack else parts)
    return total


def _unroll_flops(head: Head, depth: int, rows: int, chains: int) -> int:
    """Counts the FLOPs of the matrix multiplications in one forward unroll."""
    states = torch.empty(rows, head.target.hidden_size, dtype=torch.bfloat16)
    tokens = torch.zeros(rows, dtype=torch.int64)
    experts = {torch.ops.aten._grouped_mm: lambda left, right, *_, **__: 2 * left[0] * left[1] * right[-1]}
    metadata = [VarlenMetadata([rows], [count], tokens[:count], tokens[:count]) for count in (rows, chains)]
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=experts) as counter:
        unroll(head, dict.fromkeys(head.taps, states), tokens, states, metadata[0], metadata[1], depth)
    return counter.get_total_flops()


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Returns peak FLOP/s: the maker's figure for a GPU that Lightning knows, or else that of a large matmul here."""
    published = get_available_flops(device, dtype) if device.type == "cuda" else None
    if published:
        return published
    size = 1024 if device.type == "cpu" else 8192
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    return 2 * size**3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(3))
