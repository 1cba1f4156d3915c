"""EAGLE (Li et al., 2024): one decoder layer that guesses the target's next final state.

With a dynamic tree this is EAGLE-2.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from heads.base import FIRST_SHARPNESS, Attend, Features, HeadConfig, Projection, SequentialHead, TargetSpec
from heads.layers import DecoderLayer, EmbeddingScale, joining, kv_shape


@dataclass
class EagleConfig(HeadConfig):
    """An EAGLE-1 head."""

    kind: str = "eagle"


class Eagle(SequentialHead):
    def __init__(self, config: EagleConfig, target: TargetSpec) -> None:
        super().__init__(config, target)
        self.kv_shape = kv_shape(target)
        self.embedding_scale = EmbeddingScale()
        # The paper's has a bias, which vLLM would drop without a word.
        self.fc = joining(2, target, FIRST_SHARPNESS)
        self.layer = DecoderLayer(target, input_norm=False)

    def adapt_to(self, embed: Projection, typical_ids: Tensor) -> None:
        self.embedding_scale.adapt_to(embed(typical_ids))

    def read(self, features: Features, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.step(features[self.target.num_layers], embeddings, positions, attend)

    def step(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.layer(self.fc(torch.cat([self.embedding_scale(embeddings), states], dim=2)), positions, attend)
