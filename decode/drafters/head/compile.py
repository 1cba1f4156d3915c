"""Prepares a head for decoding."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from decode.kv_cache.cache import CachedAttention
from decode.model.fused_llama import _layer, _norm, _settings
from heads.layers import DecoderLayer, Norm
from heads.models.eagle3 import Eagle3Layer
from spec_kernels.inference.layers.llama_layers import run_layers


def fuse_head(head: nn.Module) -> None:
    """From now on its layers work only over the cache."""
    if next(head.parameters()).dtype == torch.float64:
        return
    module: Any
    for module in head.modules():
        if isinstance(module, Norm):
            module.forward = partial(_norm, module.weight, module.eps)  # type: ignore[method-assign]
        elif isinstance(module, DecoderLayer | Eagle3Layer):
            module.forward = _FusedLayer(module).forward  # type: ignore[method-assign, assignment]


class _FusedLayer:
    def __init__(self, module: Any) -> None:
        self.layers = [_layer(module, None)]
        self.settings = _settings(module.self_attn.rope, module.self_attn, module.post_attention_layernorm.eps)
        self.embedding_norm = module.input_layernorm if isinstance(module, Eagle3Layer) else None
        self.residual_norm: nn.Module | None = None
        if isinstance(module, Eagle3Layer) and module.norm_before_residual:
            self.residual_norm, self.layers = module.hidden_norm, [replace(self.layers[0], input_norm=None)]

    def forward(self, states: Tensor, *others: Any) -> Tensor:
        """After the states come EAGLE-3's embeddings, the positions, which the layout has too, and `attend`."""
        attend: CachedAttention = others[-1]
        beside = None if self.embedding_norm is None else self.embedding_norm(others[0])
        states = states if self.residual_norm is None else self.residual_norm(states)
        return run_layers(states, self.layers, [attend.next_pages()], attend.metadata, self.settings, beside)[1]
