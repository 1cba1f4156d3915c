"""Drafts with a smaller model that has the target's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.hardware import can_round_weights
from decode.drafters.base import Committed, Drafter, ModelDecodingConfig
from decode.drafters.lm.base import ChainDecodingConfig, ChainDrafter
from decode.kv_cache.cache import KVStore
from decode.model.checkpoint import EncoderDecoderSpec, ModelCheckpoint
from decode.model.loader import load_target
from decode.model.target import Target
from heads import TargetSpec
from heads.weights import dtype_name
from spec_common.errors import require


class DraftModelDrafter(ChainDrafter):
    """K draft tokens cost K passes, since the pass that reads the accepted tokens also reads the next root."""

    def __init__(self, name: str | Path, depth: int, threshold: float) -> None:
        super().__init__(depth, threshold)
        self.name, self.num_lookahead_slots = name, self.size + 1

    def prepare(self, target: Target, max_batch_size: int) -> None:
        super().prepare(target, max_batch_size)
        dtype = dtype_name(target.dtype)
        source = ModelCheckpoint(self.name, dtype, devices=[target.device])
        if can_round_weights(target.device, target.dtype) and not source.quantization:  # a draft cannot change the text
            source.weights = "int8"
        self.model = load_target(source)
        require(
            self.model.dtype == target.dtype,
            f"The draft model {self.name} runs in {self.model.dtype}, and shares a cache with a target in "
            f"{target.dtype}. Set dtype to the first, or choose a draft model that is not quantised.",
        )
        self.kv_shapes = [self.model.kv_shape]
        # For each request, the final state at its root.
        self.states = torch.zeros(
            max_batch_size, self.model.lm_head.in_features, dtype=target.dtype, device=target.device
        )

    def attach(self, stores: Sequence[KVStore], target_store: KVStore) -> None:
        (self.store,) = stores

    def extend(self, batch: Batch, committed: Committed) -> None:
        # All of them anew: in a merged tree the accepted path may leave our chain, and after a shared prefix the
        # old root has no entry.
        states = self.read(batch, torch.cat([batch.last_token_ids[:, None], committed.next_tokens], dim=1), 0)
        self.states[batch.rows] = states.take_along_dim(committed.lengths[:, None, None], dim=1)[:, 0]

    def root_states(self, batch: Batch) -> Tensor:
        return self.states[batch.rows, None]


@dataclass(kw_only=True)
class DraftTargetDecodingConfig(ChainDecodingConfig, ModelDecodingConfig):
    def build(self, target: TargetSpec) -> Drafter:
        draft = ModelCheckpoint(self.model_name)
        require(
            draft.has_encoder == isinstance(target, EncoderDecoderSpec),
            f"The draft model {draft.name} {'has an' if draft.has_encoder else 'has no'} encoder, "
            f"unlike {target.name}. Choose a smaller model of the target's family.",
        )
        require(
            draft.spec.tokenizer_hash == target.tokenizer_hash,  # not the sizes, which padding changes
            f"The draft model {draft.name} has another vocabulary than {target.name}. "
            "Choose a smaller model with the same tokenizer.",
        )
        return DraftModelDrafter(self.model_name, self.max_draft_len, self.confidence_threshold)
