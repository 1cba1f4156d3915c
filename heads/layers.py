"""Defines the layers that heads share, with the tensor names that serving engines expect."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from heads.spec import Attend, KVShape, TargetSpec
from spec_common.errors import require
from spec_kernels import AttentionOptions

RANDOM_INIT_SCALE = 0.1  # shrinks the random part of a matrix that starts close to the identity


def check_taps(taps: list[int], layers: int) -> list[int]:
    """Returns `taps` after checking them against a target with this many layers."""
    for tap in taps:
        require(
            0 <= tap <= layers,
            f"head.taps includes {tap}, but the target has {layers} layers. "
            f"Choose indices from 0 to {layers}, or set the key to null for the default.",
        )
    require(taps and taps == sorted(set(taps)), f"head.taps is {taps}. List each layer once, ascending.")
    return taps


def deep_taps(layers: int) -> list[int]:
    """Returns EAGLE-3's two deeper taps, and the deepest one that every serving engine can supply."""
    return sorted({max(tap, 1) for tap in (layers // 2, layers - 3, layers - 1)})


def kv_shape(target: TargetSpec, layers: int = 1) -> KVShape:
    """Returns the KV cache shape of this many `Attention` layers."""
    return KVShape(layers, target.num_kv_heads, target.head_dim, target.head_dim)


def rotary_embedding(target: TargetSpec) -> LlamaRotaryEmbedding:
    config = LlamaConfig(
        head_dim=target.head_dim, max_position_embeddings=target.max_positions, rope_parameters=dict(target.rope)
    )
    return LlamaRotaryEmbedding(config)


def concat_projection(count: int, target: TargetSpec, gain: float = 1, bias: bool = False) -> nn.Linear:
    """Returns a linear layer that projects `count` concatenated vectors to one.

    It starts close to `gain` times the identity on the last vector, which is the most like the output layer's input.
    """
    width = target.hidden_size
    linear = nn.Linear(count * width, width, bias)
    weight = linear.weight.data
    weight.mul_(RANDOM_INIT_SCALE)
    weight[:, -width:].diagonal().add_(gain)
    return linear


class Norm(nn.Module):
    """Applies RMSNorm to input of any float type, since hidden states and master weights differ in precision."""

    def __init__(self, target: TargetSpec, width: int | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width or target.hidden_size))
        self.eps = target.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps)


class CentredNorm(nn.Module):
    """Applies RMSNorm with a gain of 1 + weight, as Qwen3.5 does. The sum would round away a small weight in bf16."""

    def __init__(self, target: TargetSpec) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(target.hidden_size))
        self.eps = target.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        return F.rms_norm(x.to(dtype), self.weight.shape, 1 + self.weight.to(dtype), self.eps).to(self.weight.dtype)


class EmbeddingScale(nn.Module):
    """Scales embeddings to the magnitude of the state that they are joined with, for a head that norms neither.

    They are tens of times smaller, and a short run never grows the weights that would make up for it.
    The factor is fixed, so it can be folded into the matrix that follows.
    """

    factor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("factor", torch.ones(()))

    def adapt_to(self, embeddings: Tensor) -> None:
        """Sets the factor to 1 / RMS, rounded to a power of two so that it is exact in every precision."""
        self.factor.copy_(embeddings.square().mean().rsqrt().log2().round().exp2())

    @torch.no_grad()
    def change_to(self, factor: float, next_weights: Iterable[Tensor]) -> None:
        """Sets the factor, and rescales the weights that multiply the embeddings so that outputs do not change."""
        for weights in next_weights:
            weights *= self.factor.item() / factor
        self.factor.fill_(factor)

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings * self.factor


class Attention(nn.Module):
    """Applies Llama's projections and RoPE, and leaves the attention itself and the KV cache to `attend`."""

    def __init__(
        self,
        target: TargetSpec,
        input_size: int,
        qk_norm: bool = False,
        qkv_bias: bool = False,
        window: int | None = None,
    ) -> None:
        super().__init__()
        self.head_dim = target.head_dim
        self.options = AttentionOptions(scale=self.head_dim**-0.5, window=window)
        self.q_proj = nn.Linear(input_size, target.num_heads * self.head_dim, qkv_bias)
        self.k_proj = nn.Linear(input_size, target.num_kv_heads * self.head_dim, qkv_bias)
        self.v_proj = nn.Linear(input_size, target.num_kv_heads * self.head_dim, qkv_bias)
        self.o_proj = nn.Linear(target.num_heads * self.head_dim, target.hidden_size, bias=False)
        self.q_norm = Norm(target, self.head_dim) if qk_norm else nn.Identity()
        self.k_norm = Norm(target, self.head_dim) if qk_norm else nn.Identity()
        self.rope = rotary_embedding(target)

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        queries = self.q_norm(self._split_heads(self.q_proj(x)))
        keys = self.k_norm(self._split_heads(self.k_proj(x)))
        queries, keys = apply_rotary_pos_emb(queries, keys, *self.rope(queries, positions))
        values = self._split_heads(self.v_proj(x))
        return self.o_proj(attend(queries, keys, values, self.options).flatten(2))

    def store(self, x: Tensor, positions: Tensor, attend: Attend) -> None:
        """Stores the keys and values of `x` for later queries, without computing attention."""
        keys = self.k_norm(self._split_heads(self.k_proj(x)))
        _, keys = apply_rotary_pos_emb(keys[:, :0], keys, *self.rope(keys, positions))
        attend.store(keys, self._split_heads(self.v_proj(x)))

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, self.head_dim)).transpose(1, 2)


class MLP(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


@dataclass(frozen=True)
class LayerInputs:
    """Says which norms a layer applies before attention. Each may be None."""

    attention_norm: nn.Module | None = None  # is applied to the states that attention reads, but not to the residual
    residual_norm: nn.Module | None = None  # is applied to the states for attention and for the residual alike
    embedding_norm: nn.Module | None = None  # With one, attention reads the normed embeddings before the states.


class LlamaStyleLayer(nn.Module, ABC):
    """Runs attention and a gated MLP. Decoding can run any such layer on fused kernels, given its `inputs`."""

    self_attn: Attention
    post_attention_layernorm: Norm
    mlp: MLP

    @abstractmethod
    def inputs(self) -> LayerInputs: ...

    def forward(self, states: Tensor, positions: Tensor, attend: Attend, embeddings: Tensor | None = None) -> Tensor:
        inputs = self.inputs()
        if inputs.residual_norm is not None:
            states = inputs.residual_norm(states)
        x = states if inputs.attention_norm is None else inputs.attention_norm(states)
        if inputs.embedding_norm is not None:
            x = torch.cat([inputs.embedding_norm(embeddings), x], dim=2)
        states = states + self.self_attn(x, positions, attend)
        return states + self.mlp(self.post_attention_layernorm(states))


class DecoderLayer(LlamaStyleLayer):
    """Implements Llama's layer at the target's sizes. `qkv_bias` makes it Qwen2's, and `qk_norm` Qwen3's."""

    def __init__(self, target: TargetSpec, input_norm: bool = True, **attention: Any) -> None:
        super().__init__()
        self.input_layernorm = Norm(target) if input_norm else nn.Identity()
        self.self_attn = Attention(target, target.hidden_size, **attention)
        self.post_attention_layernorm = Norm(target)
        self.mlp = MLP(target.hidden_size, target.intermediate_size)

    def inputs(self) -> LayerInputs:
        return LayerInputs(attention_norm=self.input_layernorm)


class ResidualBlock(nn.Module):
    """Implements Medusa's block. It starts as the identity on the first `width` channels of its input."""

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(input_size, width)
        self.res_connection = nn.Identity() if input_size == width else nn.Linear(input_size, width)
        for weight in self.parameters():
            nn.init.zeros_(weight)
        if isinstance(self.res_connection, nn.Linear):
            nn.init.eye_(self.res_connection.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.res_connection(x) + F.silu(self.linear(x))


def residual_blocks(input_size: int, width: int, count: int) -> nn.Sequential:
    input_sizes = [input_size] + [width] * (count - 1)
    return nn.Sequential(*(ResidualBlock(size, width) for size in input_sizes))
