"""Multi-token prediction (DeepSeek-AI, 2024), with one module for all depths as in FastMTP (Cai et al., 2025)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from heads.base import HeadConfig, SequentialHead
from heads.formats.deepseek_mtp import load_module
from heads.layers import DecoderLayer, Norm, joining, kv_shape
from heads.models import deepseek_layer
from heads.spec import Attend, HiddenStates, TargetSpec


@dataclass
class MTPConfig(HeadConfig):
    """An MTP head.

    Args:
        native: Start from the module in the target's own checkpoint (DeepSeek-V3 and R1), not from nothing.
    """

    kind: str = "mtp"
    native: bool = False


class MTP(SequentialHead):
    def __init__(self, config: MTPConfig, target: TargetSpec) -> None:
        super().__init__(config, target)
        self.enorm, self.hnorm, self.norm = Norm(target), Norm(target), Norm(target)
        self.eh_proj = joining(2, target)
        self.layer = deepseek_layer.Layer(target) if config.native else DecoderLayer(target)
        self.kv_shape = self.layer.kv_shape if isinstance(self.layer, deepseek_layer.Layer) else kv_shape(target)

    def read(self, hidden_states: HiddenStates, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.step(hidden_states[self.target.num_layers], embeddings, positions, attend)

    def step(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        # The embedding comes first and the normed output is fed back, as engines serve DeepSeek-V3.
        joined = torch.cat([self.enorm(embeddings), self.hnorm(states)], dim=2)
        return self.norm(self.layer(self.eh_proj(joined), positions, attend))

    def load_released(self) -> None:
        if isinstance(self.layer, deepseek_layer.Layer):
            load_module(self)
