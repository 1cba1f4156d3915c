"""Makes the copy of a head that drafts: on the target's device, with packed weights and fused layers."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from decode.kv_cache.cache import CachedAttention, KVStore
from decode.model.layers.fused_llama import CompactEmbedding, fuse_layer, layer_settings, norm_weight, rms_norm
from decode.model.layers.linear import linear_method, pack_linears
from decode.model.target import OutputLayer
from heads import Head, SequentialHead
from heads.layers import LlamaStyleLayer, Norm
from spec_kernels.inference.layers.draft_network import DraftNetwork, NativeDrafter
from spec_kernels.inference.layers.linear_method import LinearMethod
from spec_kernels.inference.layers.llama_layers import LayerStack, run_layers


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
        self._stack: LayerStack | None = None

    def forward(
        self, states: Tensor, positions: Tensor, attend: CachedAttention, embeddings: Tensor | None = None
    ) -> Tensor:
        """The kernels take the positions from `attend`'s metadata."""
        beside = None if self.embedding_norm is None else self.embedding_norm(embeddings).flatten(0, 1)
        if self.residual_norm is not None:
            states = self.residual_norm(states)
        stack = self._stack_for(*attend.next_pages())
        return run_layers(states.flatten(0, 1), stack, attend.metadata, beside)[1].view(states.shape)

    def _stack_for(self, keys: Tensor, values: Tensor) -> LayerStack:
        if self._stack is None or self._stack.pages[0][0] is not keys:
            self._stack = LayerStack([self.layer], [(keys, values)], self.settings)
        return self._stack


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


def native_head(
    head: Head, store: KVStore, embed: nn.Module, target_output: OutputLayer | None, token_ids: Tensor, states: Tensor
) -> NativeDrafter | None:
    """Returns the C kernel's drafter for a compiled head, or None if the head has to draft through its own methods."""
    parts = head.step_parts() if isinstance(head, SequentialHead) and states.is_cpu else None
    if parts is None or head.confidence is not None:
        return None
    layers = [layer for layer in parts.layers if isinstance(layer, FusedDecoderLayer)]
    if len(layers) < len(parts.layers):
        return None
    if type(embed) not in (nn.Embedding, CompactEmbedding):  # Some families scale their embeddings in the module.
        return None
    output = target_output.plain_method if target_output else _method_of(head.own_outputs()[0])
    if output is None:
        return None
    embeddings: Any = embed.weight
    network = DraftNetwork(
        stack=LayerStack([layer.layer for layer in layers], store.pages_by_layer, layers[0].settings),
        embeddings=embeddings,
        output=output,
        token_ids=token_ids,
        states=states,
        embedding_norm=norm_weight(layers[0].embedding_norm or parts.embedding_norm),
        embedding_scale=parts.embedding_scale,
        state_norm=norm_weight(parts.state_norm),
        join=_method_of(parts.join),
        residual_norm=norm_weight(layers[0].residual_norm),
        final_norm=norm_weight(parts.final_norm),
        feeds_back_normed=parts.feeds_back_normed,
        tap_norms=[norm_weight(norm) for norm in parts.tap_norms],
        joined_taps_norm=norm_weight(parts.joined_taps_norm),
        tap_join=_method_of(parts.tap_join),
    )
    return NativeDrafter.for_network(network)


def _method_of(linear: nn.Module | None) -> LinearMethod | None:
    return None if linear is None else linear_method(linear, torch.float32, torch.device("cpu"))
