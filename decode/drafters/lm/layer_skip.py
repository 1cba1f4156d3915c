"""Drafts with the target itself, with some of its layers skipped."""

from collections.abc import Iterable, Sequence
from copy import copy

from torch import Tensor

from decode.batch import Batch
from decode.drafters.base import Drafter
from decode.drafters.lm.base import ChainDecodingConfig, ChainDrafter
from decode.kv_cache.cache import KVStore
from decode.model.target import Target
from heads import TargetSpec
from spec_common.errors import require
from spec_common.typed_config import Number, config
from spec_kernels import AttentionMetadata


class SelfSpeculativeDrafter(ChainDrafter):
    """Shares the target's KV cache. The verify pass overwrites what this drafter writes after the context."""

    label = "self"
    can_replay = False
    runs_target = True

    def __init__(self, skipped: Iterable[int], depth: int, threshold: float) -> None:
        super().__init__(depth, threshold)
        self.skipped = set(skipped)

    def prepare(self, target: Target, max_batch_size: int) -> None:
        super().prepare(target, max_batch_size)
        require(
            target.can_skip(self.skipped),
            f"{target.source.name} cannot run without layers {sorted(self.skipped)}: later layers share the keys of "
            "one of them. Keep that one with other skip_layers, or use exit_layer.",
        )
        self.model = target

    def attach(self, stores: Sequence[KVStore], target_store: KVStore) -> None:
        owners = self.model.recurrent.attention_layers
        per_layer = len(target_store.layers) // len(owners)  # some families attend twice in a layer
        self.store = copy(target_store)
        self.store.layers = [
            kv for n, kv in enumerate(target_store.layers) if owners[n // per_layer] not in self.skipped
        ]
        self.store.recurrent = target_store.recurrent and target_store.recurrent.read_only()

    def forward(self, batch: Batch, tokens: Tensor, metadata: AttentionMetadata) -> Tensor:
        with self.model.skipping(self.skipped):
            return super().forward(batch, tokens, metadata)


@config(kw_only=True)
class SelfSpeculativeDecodingConfig(ChainDecodingConfig):
    """Layers count from 0. With neither field set, it skips every other layer of the middle."""

    skip_layers: list[Number[int]] | None = None
    exit_layer: Number[int] | None = None  # This layer and all after it are skipped.

    def build(self, target: TargetSpec) -> Drafter:
        layers = range(target.num_layers)
        require(len(layers) > 1, f"{target.name} has one layer, so none can be skipped. Choose another drafter.")
        require(
            all(layer in layers for layer in self.skip_layers or ()),
            f"skip_layers is {self.skip_layers}, and {target.name} has {len(layers)} layers. "
            f"Choose among 0 to {layers[-1]}.",
        )
        require(
            self.exit_layer is None or self.exit_layer in layers[1:],
            f"exit_layer is {self.exit_layer}, and {target.name} has {len(layers)} layers. "
            f"Choose from 1 to {layers[-1]}.",
        )
        skipped = {*(self.skip_layers or ()), *layers[self.exit_layer or len(layers) :]}
        if self.skip_layers is None and self.exit_layer is None:
            skipped = set(default_skipped(len(layers)))
        require(
            0 < len(skipped) < len(layers),
            f"skip_layers would leave {len(layers) - len(skipped)} of the {len(layers)} layers of {target.name}. "
            "Skip at least one and keep at least one, or leave it out for the default.",
        )
        return SelfSpeculativeDrafter(skipped, self.max_draft_len, self.confidence_threshold)


def default_skipped(num_layers: int) -> range:
    """Picks every other middle layer, since the outer ones change the state most and a layer covers for a neighbour."""
    ends = max(1, num_layers // 8)
    return range(ends, max(num_layers - ends, 2), 2)
