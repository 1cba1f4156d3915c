"""Medusa (Cai et al., 2024): for each depth, a small network over the target's final state."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from heads.base import HeadConfig, ParallelHead
from heads.layers import residual_blocks
from heads.spec import Attend, HiddenStates, TargetSpec
from spec_common.errors import require_positive


@dataclass
class MedusaConfig(HeadConfig):
    """A Medusa head.

    Args:
        depth: How many tokens it drafts, each with a network of its own.
        blocks: Residual blocks in each network.
        own_lm_head: Train a copy of the target's output matrix for each depth, rather than use it frozen.
    """

    kind: str = "medusa"
    depth: int = 4
    blocks: int = 1
    own_lm_head: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "depth", "blocks", prefix="head.")

    @property
    def max_depth(self) -> int:
        return self.depth


class Medusa(ParallelHead):
    def __init__(self, config: MedusaConfig, target: TargetSpec) -> None:
        super().__init__(config, target)
        width, depths = target.hidden_size, range(config.depth)
        self.blocks = nn.ModuleList(residual_blocks(width, width, config.blocks) for _ in depths)
        self.lm_heads = nn.ModuleList(nn.Linear(width, len(self.d2t), bias=False) for _ in depths if config.own_lm_head)

    def read(self, hidden_states: HiddenStates, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return hidden_states[self.target.num_layers]

    def block(self, states: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return torch.stack([network(states) for network in self.blocks], dim=2)

    def own_outputs(self) -> list[nn.Module]:
        return list(self.lm_heads)
