"""What a head is told about its target, and what it offers the two drivers.

Features are named by their index in transformers' `hidden_states`: i < L is the input of layer i,
and L is the last layer's output after the final norm.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

Features = Mapping[int, Tensor]  # each [B, T, D]


class Attend(Protocol):
    """Attention as a driver supplies it. A pass calls it once for each layer, in order."""

    def __call__(
        self,
        queries: Tensor,  # [B, H, T, E]
        keys: Tensor,  # [B, Hkv, T, E]: of the new tokens alone, after RoPE
        values: Tensor,  # [B, Hkv, T, Ev]
        scale: float,
    ) -> Tensor: ...  # [B, T, H, Ev]


@dataclass(frozen=True)
class KVShape:
    layers: int
    heads: int
    key_width: int
    value_width: int

    @property
    def elements_per_token(self) -> int:
        return self.layers * self.heads * (self.key_width + self.value_width)


@dataclass(frozen=True)
class TargetSpec:
    """A target's identity, and the sizes that a head's own layers take from it."""

    name: str
    tokenizer_hash: str
    vocab_size: int
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    rope: dict[str, Any]


class Head(nn.Module, ABC):
    """Row t pairs the target's features at t with token t + 1, and its state scores token t + 2.

    Training unrolls these methods along the true tokens, and decoding grows a tree with them.
    """

    taps: tuple[int, ...]  # the features that `read` needs
    kv_shape: KVShape  # what `attend` will be given
    d2t: Tensor  # [Vd]: draft token i is the target's token i + d2t[i]

    def __init__(self, config: Any, target: TargetSpec, draft_vocab_size: int) -> None:
        super().__init__()
        self.config, self.target = config, target
        self.lm_head = nn.Linear(target.hidden_size, draft_vocab_size, bias=False)
        self.register_buffer("d2t", torch.zeros(draft_vocab_size, dtype=torch.int64))

    @abstractmethod
    def read(self, features: Features, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """States [B, T, D] from the features at `positions` [B, T] and the tokens after them."""

    @abstractmethod
    def step(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Advances each state by the token that was drafted from it."""

    @abstractmethod
    def readout(self, states: Tensor) -> Tensor:
        """What `lm_head` reads. The loss starts here, so that it can make logits a chunk at a time."""

    def logits(self, states: Tensor) -> Tensor:  # [..., Vd]
        return self.lm_head(self.readout(states))

    @property
    def token_ids(self) -> Tensor:
        """[Vd]: the target's id of each draft token, ascending."""
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    @torch.no_grad()
    def start_from(self, token_counts: Tensor, output_matrix: Tensor) -> None:
        """Keeps the most frequent tokens of `token_counts` [V], with the target's rows [V, D] for them."""
        ids = token_counts.argsort(descending=True, stable=True)[: len(self.d2t)].sort().values
        self.d2t.copy_(ids - torch.arange(len(ids), device=ids.device))
        self.lm_head.weight.copy_(output_matrix[ids.to(output_matrix.device)])
