"""EAGLE (Li et al., 2024): one decoder layer that guesses the target's next final state.

With a dynamic tree this is EAGLE-2.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from heads.base import FIRST_SHARPNESS, HeadConfig, Reader, SequentialHead
from heads.layers import DecoderLayer, EmbeddingScale, joining, kv_shape
from heads.spec import Attend, HiddenStates, TargetSpec


@dataclass
class EagleConfig(HeadConfig):
    """An EAGLE-1 head.

    Args:
        bias: Give the matrix that joins embedding and state a bias, as the paper does. vLLM has none.
        qkv_bias: Give queries, keys and values a bias, as the published heads for Qwen2 do.
    """

    kind: str = "eagle"
    bias: bool = False
    qkv_bias: bool = False


class Eagle(SequentialHead):
    def __init__(self, config: EagleConfig, target: TargetSpec) -> None:
        super().__init__(config, target)
        self.kv_shape = kv_shape(target)
        self.embedding_scale = EmbeddingScale()
        self.fc = joining(2, target, FIRST_SHARPNESS, config.bias)
        self.layer = DecoderLayer(target, input_norm=False, qkv_bias=config.qkv_bias)
        for name, weight in self.named_parameters():
            if name.endswith(".bias"):
                weight.data.zero_()

    def rescale_embeddings(self, factor: float) -> None:
        self.embedding_scale.change_to(factor, [self.fc.weight.data[:, : self.target.hidden_size]])

    def adapt_to(self, typical_ids: Tensor, embeddings: Tensor, read: Reader) -> None:
        self.embedding_scale.adapt_to(embeddings)

    def read(self, hidden_states: HiddenStates, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.step(hidden_states[self.target.num_layers], embeddings, positions, attend)

    def step(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.layer(self.fc(torch.cat([self.embedding_scale(embeddings), states], dim=2)), positions, attend)
