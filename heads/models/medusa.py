"""Implements Medusa (Cai et al., 2024): for each depth, a small network over the target's final hidden state."""

import torch
from torch import Tensor, nn

from heads.base import HeadConfig, ParallelHead
from heads.layers import residual_blocks
from heads.spec import Attend, HiddenStates, TargetSpec
from spec_common.typed_config import Positive, config


@config
class MedusaConfig(HeadConfig):
    """Configures a Medusa head.

    Args:
        depth: How many tokens it drafts, each with a network of its own.
        blocks: Residual blocks in each network.
        own_lm_head: Train a copy of the target's output matrix for each depth, rather than use it frozen.
    """

    kind: str = "medusa"
    depth: Positive[int] = 4
    blocks: Positive[int] = 1
    own_lm_head: bool = False

    @property
    def max_depth(self) -> int:
        return self.depth


class Medusa(ParallelHead):
    """Drafts each depth independently, without attention."""

    def __init__(self, config: MedusaConfig, target: TargetSpec) -> None:
        super().__init__(config, target)
        width = target.hidden_size
        depths = range(config.depth)
        self.blocks = nn.ModuleList(residual_blocks(width, width, config.blocks) for _ in depths)
        self.lm_heads = nn.ModuleList(nn.Linear(width, len(self.d2t), bias=False) for _ in depths if config.own_lm_head)

    def read(self, hidden_states: HiddenStates, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return hidden_states[self.target.num_layers]

    def block(self, states: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return torch.stack([network(states) for network in self.blocks], dim=2)

    def own_outputs(self) -> list[nn.Module]:
        return list(self.lm_heads)
