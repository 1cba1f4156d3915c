"""Implements multi-token prediction (DeepSeek-AI, 2024).

One module serves all depths, as in FastMTP (Cai et al., 2025).
"""

import torch
from torch import Tensor

from heads.base import HeadConfig, SequentialHead, StepParts
from heads.layers import CentredNorm, DecoderLayer, Norm, concat_projection, kv_shape
from heads.models.native_mtp import NativeLayer
from heads.mtp_families import family_of
from heads.spec import Attend, HiddenStates, TargetSpec
from spec_common.typed_config import config


@config
class MTPConfig(HeadConfig):
    """Configures an MTP head.

    Args:
        native: Start from the module in the target's own checkpoint, not from scratch. DeepSeek-V3 and R1,
            GLM-4.5 to 4.7, Qwen3-Next and Qwen3.5 ship one.
    """

    kind: str = "mtp"
    native: bool = False


class MTP(SequentialHead):
    """Norms and joins a hidden state and the next token's embedding, and runs one decoder layer on them."""

    def __init__(self, config: MTPConfig, target: TargetSpec) -> None:
        super().__init__(config, target)
        norm_class = CentredNorm if config.native and family_of(target).layout.has_centred_norms else Norm
        self.enorm = norm_class(target)
        self.hnorm = norm_class(target)
        self.norm = norm_class(target)
        self.eh_proj = concat_projection(2, target)
        self.layer = NativeLayer(target) if config.native else DecoderLayer(target)
        self.kv_shape = self.layer.kv_shape if isinstance(self.layer, NativeLayer) else kv_shape(target)

    def read(self, hidden_states: HiddenStates, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.step(hidden_states[self.target.num_layers], embeddings, positions, attend)

    def step(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        # The embedding comes first and the normed output is fed back, as engines serve every family's module.
        joined = torch.cat([self.enorm(embeddings), self.hnorm(states)], dim=2)
        return self.norm(self.layer(self.eh_proj(joined), positions, attend))

    def step_parts(self) -> StepParts:
        return StepParts(
            layers=[self.layer],
            embedding_norm=self.enorm,
            state_norm=self.hnorm,
            join=self.eh_proj,
            final_norm=self.norm,
            feeds_back_normed=True,
        )
