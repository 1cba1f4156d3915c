"""EAGLE-3 (Li et al., 2025): one decoder layer over three of the target's features."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from heads.base import Attend, Features, Head, KVShape, TargetSpec
from heads.errors import require, require_positive
from heads.layers import MLP, Attention, Norm


@dataclass
class Eagle3Config:
    """An EAGLE-3 head.

    Args:
        kind: The type of head.
        taps: The layers whose inputs the head reads, ascending; L is the final, normed state.
            The default for L layers is 2, L // 2 and L - 3.
        draft_vocab_size: How many of the most frequent reply tokens the head can draft.
        intermediate_size: Width of the head's MLP. The default is the target's.
        fc_norm: Normalise each tap before they are joined, as EAGLE-3.1 does.
    """

    kind: Literal["eagle3"] = "eagle3"
    taps: list[int] | None = None
    draft_vocab_size: int = 32000
    intermediate_size: int | None = None
    fc_norm: bool = True

    def __post_init__(self) -> None:
        require_positive(self, "draft_vocab_size", "intermediate_size", prefix="head.")


def choose_taps(taps: list[int] | None, layers: int) -> tuple[int, ...]:
    if taps is None:
        require(
            layers >= 7,
            f"The default head.taps collide on a target of {layers} layers. "
            f"Set head.taps to three ascending indices from 0 to {layers}.",
        )
        return (2, layers // 2, layers - 3)
    for tap in taps:
        require(
            0 <= tap <= layers,
            f"head.taps includes {tap}, but the target has {layers} layers. "
            f"Choose indices from 0 to {layers}, or remove the key to use the default.",
        )
    require(taps and taps == sorted(set(taps)), f"head.taps is {taps}. List each layer once, ascending.")
    return tuple(taps)


class Eagle3Layer(nn.Module):
    def __init__(self, target: TargetSpec, intermediate_size: int) -> None:
        super().__init__()
        self.input_layernorm = Norm(target)
        self.hidden_norm = Norm(target)
        self.self_attn = Attention(target, input_size=2 * target.hidden_size)
        self.post_attention_layernorm = Norm(target)
        self.mlp = MLP(target.hidden_size, intermediate_size)
        self._attend_to_own_token(target)

    @torch.no_grad()
    def _attend_to_own_token(self, target: TargetSpec) -> None:
        """The token reaches the state through attention alone, so a head must first learn to look at its
        own row. It starts out doing so when queries equal keys, and values read only the embedding."""
        attention, width = self.self_attn, target.hidden_size
        keys = attention.k_proj.weight.normal_(std=(2 * width) ** -0.5).unflatten(0, (target.num_kv_heads, -1))
        group = target.num_heads // target.num_kv_heads
        attention.q_proj.weight.copy_(keys.repeat_interleave(group, dim=0).flatten(0, 1))
        attention.v_proj.weight.normal_(std=width**-0.5)[:, width:] = 0

    def forward(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        joined = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(states)], dim=2)
        states = states + self.self_attn(joined, positions, attend)
        return states + self.mlp(self.post_attention_layernorm(states))


class Eagle3(Head):
    def __init__(self, config: Eagle3Config, target: TargetSpec) -> None:
        super().__init__(config, target, min(config.draft_vocab_size, target.vocab_size))
        self.taps = choose_taps(config.taps, target.num_layers)
        self.kv_shape = KVShape(1, target.num_kv_heads, target.head_dim, target.head_dim)
        self.fc_norm = nn.ModuleList(Norm(target) if config.fc_norm else nn.Identity() for _ in self.taps)
        self.fc = nn.Linear(len(self.taps) * target.hidden_size, target.hidden_size, bias=False)
        self.midlayer = Eagle3Layer(target, config.intermediate_size or target.intermediate_size)
        self.norm = Norm(target)

    def read(self, features: Features, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        taps = [norm(features[tap]) for norm, tap in zip(self.fc_norm, self.taps, strict=True)]
        return self.step(self.fc(torch.cat(taps, dim=2)), embeddings, positions, attend)

    def step(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.midlayer(states, embeddings, positions, attend)

    def readout(self, states: Tensor) -> Tensor:
        return self.norm(states)
