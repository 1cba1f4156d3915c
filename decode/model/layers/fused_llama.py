"""Runs Llama-style layers on our fused kernels, in place of transformers' own code."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from decode.kv_cache.cache import KVStore
from decode.model.layers.linear import can_merge, merge_linears
from heads.spec import STATIC_ROPES
from spec_kernels import AttentionMetadata, AttentionOptions
from spec_kernels.inference.layers.llama_layers import (
    AllReduce,
    Layer,
    LayerStack,
    Settings,
    run_layers,
    states_between_layers,
)
from spec_kernels.inference.layers.norm_rope_silu import fused_add_rms_norm, rope_and_cache
from spec_kernels.training.varlen_attention import VarlenMetadata, varlen_attention

# Families are listed by name, because their relatives differ in ways that a short check cannot see, such as a scale
# that grows with the position.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_vl_text")
QKV = ("q_proj", "k_proj", "v_proj")
GATE_UP = ("gate_proj", "up_proj")


class CompactEmbedding(nn.Embedding):
    """Keeps its table in bfloat16, as the checkpoint has it, and returns rows in float32."""

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens).float()


class FusedLlama:
    """Runs a target's layers over the KV cache. On a CPU all of them are one call into C."""

    def __init__(self, body: Any, options: Sequence[AttentionOptions], weight_dtype: torch.dtype | None) -> None:
        """Packs the projections of `body`, whose own forward pass goes on working."""
        self.embed = body.embed_tokens
        self.final_norm = body.norm.weight
        self.layers = [
            fuse_layer(layer, layer.input_layernorm, its_options, weight_dtype)
            for layer, its_options in zip(body.layers, options, strict=True)
        ]
        self.settings = layer_settings(body.rotary_emb, body.norm.variance_epsilon)
        self._stacks: WeakKeyDictionary[KVStore, LayerStack] = WeakKeyDictionary()

    def sum_over_ranks(self, body: Any, summed: Collection[nn.Module], all_reduce: AllReduce) -> None:
        """Makes the layers call `all_reduce` on the outputs of those modules of `body` that are in `summed`."""
        for index, layer in enumerate(body.layers):
            sum_out = all_reduce if layer.self_attn.o_proj in summed else None
            sum_down = all_reduce if layer.mlp.down_proj in summed else None
            self.layers[index] = replace(self.layers[index], sum_out=sum_out, sum_down=sum_down)

    def __call__(
        self, tokens: Tensor, metadata: AttentionMetadata, store: KVStore, taps: Iterable[int], skipped: Collection[int]
    ) -> dict[int, Tensor]:
        """Does what `Target.score` does."""
        stack = self.stack_for(store, skipped)
        layers_before = {tap: tap - sum(index < tap for index in skipped) for tap in taps}
        states = run_layers(self.embed(tokens.flatten()), stack, metadata, None, layers_before.values())
        hidden_states = {tap: states[count] for tap, count in layers_before.items()}
        hidden_states[len(self.layers)] = rms_norm(states[len(stack.layers)], self.final_norm, self.settings.eps)
        return {tap: rows.view(*tokens.shape, -1) for tap, rows in hidden_states.items()}

    def stack_for(self, store: KVStore, skipped: Collection[int] = ()) -> LayerStack:
        """Binds the layers to a store. That holds nothing for the layers that are `skipped`, so they go with it."""
        if store not in self._stacks:
            layers = [layer for index, layer in enumerate(self.layers) if index not in skipped]
            self._stacks[store] = LayerStack(layers, store.pages_by_layer, self.settings, store.window_table)
        return self._stacks[store]

    @torch.no_grad()
    def read(self, tokens: Tensor, metadata: VarlenMetadata, taps: Collection[int], kv_heads: int) -> dict[int, Tensor]:
        """Does what `Target.read` does. There is no KV cache: each layer's keys and values replace the last one's."""
        settings = self.settings
        states = self.embed(tokens)
        keys, values = states.new_empty(2, len(tokens), kv_heads, 2 * len(settings.frequencies))
        rows = torch.arange(len(tokens), device=tokens.device)

        def attend(index: int, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            layer = self.layers[index]
            queries = rope_and_cache(qkv, cos, sin, keys, values, rows, layer.head_norms, settings.eps)
            q, k, v = (tensor.transpose(0, 1) for tensor in (queries, keys, values))
            return varlen_attention(q, k, v, metadata, layer.attention)

        each = states_between_layers(states, self.layers, settings, metadata.positions, attend)
        hidden_states = {tap: found for tap, found in enumerate(islice(each, max(taps) + 1)) if tap in taps}
        final = len(self.layers)
        if final in taps:
            hidden_states[final] = rms_norm(hidden_states[final], self.final_norm, settings.eps)
        return hidden_states


def reason_not_to_fuse(config: Any, dtype: torch.dtype, num_devices: int, layers: Iterable[Any] = ()) -> str | None:
    """Says why `FusedLlama` cannot run a model, or returns None if it can. Without `layers`, only the config tells."""
    if config.model_type not in FAMILIES:
        return f"there are no fused layers for the {config.model_type} family"
    if num_devices > 1:
        return "its layers are spread over several devices"
    if dtype == torch.float64:
        return "float64 is the reference that the fused layers are tested against"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    rope = config.rope_parameters
    if rope["rope_type"] not in STATIC_ROPES or rope.get("partial_rotary_factor", 1) != 1:
        return "its RoPE is partial, or depends on the length of the text"
    if not all(can_merge(parent, names) for layer in layers for parent, names in projections_of(layer)):
        return "its projections are quantised, or have an adapter that is not merged"
    return None


def fuse_layer(
    layer: Any, input_norm: nn.Module | None, options: AttentionOptions, weight_dtype: torch.dtype | None
) -> Layer:
    """Packs a layer that has Llama's submodules. `input_norm` is the norm of its hidden states before attention."""
    qkv, out, gate_up, down = (merge_linears(parent, names, weight_dtype) for parent, names in projections_of(layer))
    query_norm = norm_weight(getattr(layer.self_attn, "q_norm", None))
    key_norm = norm_weight(getattr(layer.self_attn, "k_norm", None))
    head_norms = None if query_norm is None else torch.stack([query_norm, key_norm])
    mlp_norm = layer.post_attention_layernorm.weight
    return Layer(norm_weight(input_norm), qkv, head_norms, out, mlp_norm, gate_up, down, options)


def layer_settings(rope: Any, norm_eps: float) -> Settings:
    return Settings(rope.inv_freq.float(), rope.attention_scaling, norm_eps)


def rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    _, normed = fused_add_rms_norm(states.reshape(-1, len(weight)), None, weight, eps)
    return normed.view(states.shape)


def projections_of(layer: Any) -> list[tuple[nn.Module, Sequence[str]]]:
    """Lists a layer's four matrix products, each as a module and the names of its projections in that product."""
    return [(layer.self_attn, QKV), (layer.self_attn, ("o_proj",)), (layer.mlp, GATE_UP), (layer.mlp, ("down_proj",))]


def norm_weight(norm: nn.Module | None) -> Any:
    """Returns None for a norm that is absent, or is an `nn.Identity`."""
    return getattr(norm, "weight", None)
