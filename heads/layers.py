"""The parts of a Llama-style decoder layer, under the tensor names that serving engines expect."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from heads.base import Attend, TargetSpec


class Norm(nn.Module):
    """RMSNorm that takes any float input, since features and master weights differ in precision."""

    def __init__(self, target: TargetSpec) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(target.hidden_size))
        self.eps = target.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, target: TargetSpec, input_size: int) -> None:
        super().__init__()
        self.head_dim = target.head_dim
        self.q_proj = nn.Linear(input_size, target.num_heads * self.head_dim, bias=False)
        self.k_proj = nn.Linear(input_size, target.num_kv_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(input_size, target.num_kv_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(target.num_heads * self.head_dim, target.hidden_size, bias=False)
        self.rope = LlamaRotaryEmbedding(
            LlamaConfig(
                head_dim=self.head_dim, max_position_embeddings=target.max_positions, rope_parameters=dict(target.rope)
            )
        )

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        queries, keys, values = (
            projection(x).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        queries, keys = apply_rotary_pos_emb(queries, keys, *self.rope(queries, positions))
        return self.o_proj(attend(queries, keys, values, self.head_dim**-0.5).flatten(2))


class MLP(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
