"""Makes the copy of a head that drafts: on the target's device, with packed weights and fused layers."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from decode.kv_cache.cache import CachedAttention
from decode.model.fused_llama import fuse_layer, layer_settings, rms_norm
from decode.model.linear import pack_linears
from heads import Head
from heads.layers import LlamaStyleLayer, Norm
from spec_kernels.inference.layers.llama_layers import run_layers


class FusedNorm(nn.Module):
    """Stands in for a head's `Norm`."""

    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.weight = norm.weight
        self.eps = norm.eps

    def forward(self, states: Tensor) -> Tensor:
        return rms_norm(states, self.weight, self.eps)


class FusedDecoderLayer(nn.Module):
    """Stands in for any `LlamaStyleLayer`. It works only over the KV cache."""

    def __init__(self, layer: LlamaStyleLayer, weight_dtype: torch.dtype | None) -> None:
        super().__init__()
        inputs = layer.inputs()
        self.self_attn = layer.self_attn  # A head may call its `store`.
        self.embedding_norm = inputs.embedding_norm
        self.residual_norm = inputs.residual_norm
        self.layer = fuse_layer(layer, inputs.attention_norm, layer.self_attn.options, weight_dtype)
        self.settings = layer_settings(layer.self_attn.rope, layer.post_attention_layernorm.eps)

    def forward(
        self, states: Tensor, positions: Tensor, attend: CachedAttention, embeddings: Tensor | None = None
    ) -> Tensor:
        """The kernels take the positions from `attend`'s metadata."""
        beside = None if self.embedding_norm is None else self.embedding_norm(embeddings)
        if self.residual_norm is not None:
            states = self.residual_norm(states)
        return run_layers(states, [self.layer], [attend.next_pages()], attend.metadata, self.settings, beside)[1]


def compile_head(head: Head, device: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype | None) -> Head:
    """Returns a frozen copy of `head` for decoding, and leaves `head` as it is."""
    # Only the parameters take `dtype`, since the RoPE frequencies must not be rounded.
    replacements: dict[int, Any] = {
        id(weight): nn.Parameter(weight.detach().to(device, dtype), requires_grad=False) for weight in head.parameters()
    }
    replacements |= {id(buffer): buffer.to(device) for buffer in head.buffers()}
    if head.own_embeddings is not None:
        replacements[id(head.own_embeddings)] = None  # The drafter looks tokens up itself.
    compiled = deepcopy(head, replacements).eval()
    if dtype != torch.float64:  # In float64 the head's own code runs, as the reference for tests.
        fuse_modules(compiled, weight_dtype)
    pack_linears(compiled, weight_dtype)
    return compiled


def fuse_modules(parent: nn.Module, weight_dtype: torch.dtype | None) -> None:
    for name, module in list(parent.named_children()):
        fuse_modules(module, weight_dtype)
        if isinstance(module, Norm):
            parent.set_submodule(name, FusedNorm(module))
        elif isinstance(module, LlamaStyleLayer):
            parent.set_submodule(name, FusedDecoderLayer(module, weight_dtype))
