"""Implements EAGLE (Li et al., 2024): one decoder layer that predicts the target's next final hidden state.

With a dynamic tree this is EAGLE-2.
"""

import torch
from torch import Tensor

from heads.base import INITIAL_LOGIT_SCALE, HeadConfig, HiddenStatesFn, SequentialHead, StepParts
from heads.layers import DecoderLayer, EmbeddingScale, concat_projection, kv_shape
from heads.spec import Attend, HiddenStates, TargetSpec
from spec_common.typed_config import config


@config
class EagleConfig(HeadConfig):
    """Configures an EAGLE-1 head.

    Args:
        bias: Give the matrix that joins embedding and state a bias, as the paper does. vLLM has none.
        qkv_bias: Give queries, keys and values a bias, as the published heads for Qwen2 do.
    """

    kind: str = "eagle"
    bias: bool = False
    qkv_bias: bool = False


class Eagle(SequentialHead):
    """Feeds each predicted hidden state back in, with the embedding of the token that was drafted from it."""

    def __init__(self, config: EagleConfig, target: TargetSpec) -> None:
        super().__init__(config, target)
        self.kv_shape = kv_shape(target)
        self.embedding_scale = EmbeddingScale()
        self.fc = concat_projection(2, target, INITIAL_LOGIT_SCALE, config.bias)
        self.layer = DecoderLayer(target, input_norm=False, qkv_bias=config.qkv_bias)
        for name, weight in self.named_parameters():
            if name.endswith(".bias"):
                weight.data.zero_()

    def rescale_embeddings(self, factor: float) -> None:
        """Changes the embeddings' scale without changing the head's outputs."""
        self.embedding_scale.change_to(factor, [self.fc.weight.data[:, : self.target.hidden_size]])

    def adapt_to(self, typical_ids: Tensor, embeddings: Tensor, read: HiddenStatesFn) -> None:
        self.embedding_scale.adapt_to(embeddings)

    def read(self, hidden_states: HiddenStates, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.step(hidden_states[self.target.num_layers], embeddings, positions, attend)

    def step(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        joined = torch.cat([self.embedding_scale(embeddings), states], dim=2)
        return self.layer(self.fc(joined), positions, attend)

    def step_parts(self) -> StepParts:
        return StepParts(layers=[self.layer], embedding_scale=self.embedding_scale.factor.item(), join=self.fc)
