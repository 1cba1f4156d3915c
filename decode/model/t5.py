"""Runs T5 and its relatives as a target. The encoder reads a prompt whole, before its request's first step.

A request's first `encoder_len` cache entries hold the keys and values of cross-attention, and the rest hold those of
the decoder's own tokens. Both have one shape, so one store serves.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from decode.batch import BatchRows
from decode.kv_cache.cache import CachedAttention, KVStore
from decode.model.checkpoint import ModelCheckpoint
from decode.model.layers.hf_attention import ATTENTION, Unsupported
from decode.model.target import Target
from spec_kernels import AttentionMetadata, AttentionOptions
from spec_kernels.inference.attention.cache_dtype import from_cache
from spec_kernels.inference.attention.tree_attention import masked_attention


def decoder_start_token(model: Any) -> int:
    token = model.generation_config.decoder_start_token_id
    if token is None:
        raise Unsupported("its config has no decoder_start_token_id")
    return token


class T5Target(Target):
    own_attention_options = ("position_bias", "is_causal")  # Cross-attention is not causal.
    capturable = False  # Its attention pads every request to the longest, which in a graph is the whole pass.

    def __init__(self, source: ModelCheckpoint, model: Any) -> None:
        config = source.config
        blocks = model.get_decoder().block
        self.prompt_suffix = (decoder_start_token(model),)
        # The table is [distances, H]. The first layer's serves all, and its last distance stands for any greater one.
        distances = config.relative_attention_max_distance + 1
        self._distance_bias = blocks[0].layer[0].SelfAttention.compute_bias(distances, 1)[0, :, :, 0].T
        # Only `encode` projects the encoder's states. Left in the layers, these would run in every step.
        self._cross_projections: list[tuple[nn.Module, nn.Module]] = []
        for block in blocks:
            cross_attention = block.layer[1].EncDecAttention
            self._cross_projections.append((cross_attention.k, cross_attention.v))
            cross_attention.k = nn.Identity()
            cross_attention.v = nn.Identity()
        self._state_scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0

        super().__init__(source, model)
        # Each layer attends twice, over one set of pages.
        self.kv_layers = self.kv_layers[::2]
        self._distance_bias = self._distance_bias.to(self.device, self.dtype)

    def encoder_len(self, prompt: Sequence[int]) -> int:
        return len(prompt)

    def logits(self, final_states: Tensor) -> Tensor:
        return self.lm_head(final_states * self._state_scale)

    @torch.no_grad()
    def encode(self, prompt: Tensor, metadata: AttentionMetadata, store: KVStore) -> None:
        """Caches the keys and values of cross-attention."""
        known_tokens = prompt.clamp(max=self.vocab_size - 1)  # A draft model may lack the ids that pad its target's.
        states = self.model.get_encoder()(input_ids=known_tokens[None]).last_hidden_state
        attention = CachedAttention(store, metadata)
        for projections, device in zip(self._cross_projections, self.kv_devices, strict=True):
            states = states.to(device)
            keys, values = (project(states).unflatten(2, (self.kv_layers[0].heads, -1)) for project in projections)
            attention.store(keys.transpose(1, 2), values.transpose(1, 2))

    def score(
        self, batch: BatchRows, tokens: Tensor, metadata: AttentionMetadata, store: KVStore, taps: Iterable[int] = ()
    ) -> dict[int, Tensor]:
        seen = metadata.bias(None, 1, self.dtype)[:, 0] == 0  # [B, N, entries]
        in_prompt = torch.arange(seen.shape[2], device=self.device) < batch.encoder_lens[:, None, None]
        # A token sees one entry at each earlier position, in order, so counting them gives the distance in a tree too.
        distances = (seen.sum(2, keepdim=True) - seen.cumsum(2)).clamp(max=len(self._distance_bias) - 1)
        bias = F.embedding(distances, self._distance_bias).masked_fill((in_prompt | ~seen)[..., None], -torch.inf)
        attend = _DecoderAttention(CachedAttention(store, metadata), bias.permute(0, 3, 1, 2), in_prompt[:, None])
        return self.forward(tokens, metadata.positions.view(tokens.shape), attend, taps)

    def _take_over_attention(self) -> None:
        self.model.get_decoder().set_attn_implementation(ATTENTION)

    def _inputs(self, tokens: Tensor, positions: Tensor) -> dict[str, Tensor]:
        """Returns dummy encoder states. Nothing reads them, but without them the layers would skip cross-attention."""
        config = self.source.config
        return {"encoder_hidden_states": self._distance_bias.new_zeros(len(tokens), 1, config.num_heads * config.d_kv)}


class _DecoderAttention:
    """The attention function of one pass. Each layer calls it for self-attention, and then for cross-attention."""

    def __init__(self, cached: CachedAttention, self_attention_bias: Tensor, in_prompt: Tensor) -> None:
        self.cached = cached
        self.bias = self_attention_bias.contiguous()
        self.in_prompt = in_prompt
        self.entries: list[Tensor] = []  # the layer's keys and values, between its two calls

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        if self.entries:
            keys, values = self.entries
            self.entries = []
            mask = self.in_prompt
        else:
            self.cached.store(keys, values)
            self.bias = self.bias.to(keys.device)
            self.in_prompt = self.in_prompt.to(keys.device)
            page_table = self.cached.metadata.page_table
            self.entries = [
                from_cache(pages[page_table], keys.dtype).flatten(1, 2).transpose(1, 2) for pages in self.cached.pages
            ]
            keys, values = self.entries
            mask = self.bias
        metadata = self.cached.metadata
        by_request = metadata.unpack(queries.transpose(1, 2).flatten(0, 1)).transpose(1, 2)
        out = masked_attention(by_request, keys, values, mask, options.scale)
        return metadata.pack(out.transpose(1, 2)).unflatten(0, (len(queries), -1))
