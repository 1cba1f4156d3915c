"""Implements Hydra (Ankner et al., 2024): Medusa's networks, each also given the tokens drafted before its own."""

import torch
from torch import Tensor, nn

from heads.base import HeadConfig, HiddenStatesFn, SequentialHead
from heads.layers import DecoderLayer, EmbeddingScale, Norm, kv_shape, residual_blocks
from heads.spec import Attend, HiddenStates, TargetSpec
from spec_common.typed_config import Positive, config


@config
class HydraConfig(HeadConfig):
    """Configures a Hydra head. Hydra++ has four blocks and prefix attention, and trains with loss.kl.

    Args:
        depth: How many tokens it drafts, each with a network of its own.
        blocks: Residual blocks in each network.
        prefix_attention: First pass the target's hidden states through one decoder layer.
        bias: Give the output matrices a bias, as the authors do.
    """

    kind: str = "hydra"
    depth: Positive[int] = 4
    blocks: Positive[int] = 1
    prefix_attention: bool = False
    bias: bool = False

    @property
    def max_depth(self) -> int:
        return self.depth


class Hydra(SequentialHead):
    """Keeps as its state the target's final hidden state, followed by the embedding of every token since."""

    def __init__(self, config: HydraConfig, target: TargetSpec) -> None:
        super().__init__(config, target)
        width = target.hidden_size
        depths = range(1, config.depth + 1)
        self.state_width = 2 * width
        self.kv_shape = kv_shape(target, int(config.prefix_attention))
        self.prefix = DecoderLayer(target) if config.prefix_attention else None
        self.prefix_norm = Norm(target) if config.prefix_attention else nn.Identity()
        self.embedding_scale = EmbeddingScale()
        self.blocks = nn.ModuleList(residual_blocks((depth + 1) * width, width, config.blocks) for depth in depths)
        self.lm_heads = nn.ModuleList(nn.Linear(width, len(self.d2t), config.bias) for _ in depths)

    def rescale_embeddings(self, factor: float) -> None:
        """Changes the embeddings' scale without changing the head's outputs."""
        # Only the first block of each network reads the embeddings, which follow the hidden state in its input.
        first_blocks = [weight.data for name, weight in self.blocks.named_parameters() if name.split(".")[1] == "0"]
        embedding_columns = [weight[:, self.target.hidden_size :] for weight in first_blocks if weight.ndim == 2]
        self.embedding_scale.change_to(factor, embedding_columns)

    def adapt_to(self, typical_ids: Tensor, embeddings: Tensor, read: HiddenStatesFn) -> None:
        self.embedding_scale.adapt_to(embeddings)

    def read(self, hidden_states: HiddenStates, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        states = hidden_states[self.target.num_layers]
        if self.prefix is not None:
            states = self.prefix_norm(self.prefix(states, positions, attend))
        return self.step(states, embeddings, positions, attend)

    def step(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return torch.cat([states, self.embedding_scale(embeddings)], dim=2)

    def readout(self, states: Tensor, depth: int) -> Tensor:
        return self.blocks[depth - 1](states)

    def own_outputs(self) -> list[nn.Module]:
        return list(self.lm_heads)
