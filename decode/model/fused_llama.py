"""Finds the layers that `run_layers` can stand in for, in a target or a head that `speed_up` has been through."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from decode.kv_cache.cache import CachedAttention, KVStore
from heads.models.eagle3 import Eagle3Layer
from heads.spec import STATIC_ROPES
from spec_kernels import AttentionMetadata
from spec_kernels.inference.layers.linear import Product
from spec_kernels.inference.layers.llama_layers import Layer, Settings, run_layers
from spec_kernels.inference.layers.norm_rope_silu import fused_add_rms_norm

# By name, because relatives differ in ways that a short check cannot see, such as a scale that grows with position.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class FusedLlama:
    """A target's pass over the cache."""

    def __init__(self, body: Any, windows: Sequence[int | None]) -> None:
        self.embed, self.norm = body.embed_tokens, body.norm.weight
        self.layers = list(map(_layer, body.layers, windows))
        self.settings = _settings(body.rotary_emb, body.layers[0].self_attn, body.norm.variance_epsilon)

    @staticmethod
    def fits(body: Any) -> bool:
        config = body.config
        return (
            config.model_type in FAMILIES
            and not config.is_heterogeneous  # we read the first layer's settings for all
            and config.hidden_act == "silu"
            and config.rope_parameters["rope_type"] in STATIC_ROPES
            and config.rope_parameters.get("partial_rotary_factor", 1) == 1
            # In float64 the model's own code runs, as the reference that all else is tested against.
            and body.norm.weight.dtype != torch.float64
            and all(all(_products(layer)) for layer in body.layers)
        )

    def __call__(
        self, tokens: Tensor, metadata: AttentionMetadata, store: KVStore, taps: Iterable[int], skipped: Collection[int]
    ) -> dict[int, Tensor]:
        """As `Target.score`. The store holds nothing of the layers that are `skipped`."""
        attend, last = CachedAttention(store, metadata), len(self.layers)
        layers = [layer for n, layer in enumerate(self.layers) if n not in skipped] if skipped else self.layers
        counts = {tap: tap - sum(n < tap for n in skipped) for tap in taps}
        pages = [attend.next_pages() for _ in layers]
        states = run_layers(self.embed(tokens), layers, pages, metadata, self.settings, None, counts.values())
        hidden_states = {tap: states[count] for tap, count in counts.items()}
        return hidden_states | {last: _norm(self.norm, self.settings.eps, states[len(layers)])}


def _products(module: Any) -> list[Any]:
    """None for projections that `speed_up` could not pack, or not merge: quantised or adapted ones."""

    def shared(*linears: nn.Module) -> Product | None:
        products = {getattr(linear, "product", None) for linear in linears}
        return products.pop() if len(products) == 1 else None

    attention, mlp = module.self_attn, module.mlp
    qkv = shared(attention.q_proj, attention.k_proj, attention.v_proj)
    return [qkv, shared(attention.o_proj), shared(mlp.gate_proj, mlp.up_proj), shared(mlp.down_proj)]


def _layer(module: Any, window: int | None) -> Layer:
    def weight(owner: nn.Module, name: str) -> Any:
        return getattr(getattr(owner, name, None), "weight", None)

    qkv, out, gate_up, down = _products(module)
    input_norm = weight(module, "hidden_norm" if isinstance(module, Eagle3Layer) else "input_layernorm")
    query_norm, key_norm = weight(module.self_attn, "q_norm"), weight(module.self_attn, "k_norm")
    head_norms = None if query_norm is None else torch.stack([query_norm, key_norm])
    return Layer(input_norm, qkv, head_norms, out, weight(module, "post_attention_layernorm"), gate_up, down, window)


def _settings(rope: Any, attention: Any, eps: float) -> Settings:
    return Settings(rope.inv_freq.float(), rope.attention_scaling, attention.head_dim**-0.5, eps)


def _norm(weight: Tensor, eps: float, states: Tensor) -> Tensor:
    return fused_add_rms_norm(states.reshape(-1, len(weight)), None, weight, eps)[1].view(states.shape)
