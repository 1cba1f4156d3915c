"""Runs T5 and its relatives as a target. The encoder runs inside the prefill, so the engine needs no path for it.

A request's first `encoder_len` cache entries hold the keys and values of cross-attention, and the rest hold those of
the decoder's own tokens. Both have one shape, so one store serves.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from decode.batch import Batch
from decode.core.request import Request
from decode.core.staging import to_device
from decode.kv_cache.cache import CachedAttention, KVStore
from decode.model.checkpoint import ModelCheckpoint
from decode.model.hf_attention import ATTENTION, Unsupported
from decode.model.target import Target
from spec_kernels import AttentionMetadata, AttentionOptions
from spec_kernels.inference.attention.tree_attention import masked_attention


def decoder_start_token(model: Any) -> int:
    token = model.generation_config.decoder_start_token_id
    if token is None:
        raise Unsupported("its config has no decoder_start_token_id")
    return token


class T5Target(Target):
    own_attention_options = ("position_bias", "is_causal")  # Cross-attention is not causal.

    def __init__(self, source: ModelCheckpoint, model: Any) -> None:
        config = source.config
        blocks = model.get_decoder().block
        self.prompt_suffix = (decoder_start_token(model),)
        # The table is [distances, H]. The first layer's serves all, and its last distance stands for any greater one.
        distances = config.relative_attention_max_distance + 1
        self._distance_bias = blocks[0].layer[0].SelfAttention.compute_bias(distances, 1)[0, :, :, 0].T
        # Only `_encode` projects the encoder's states. Left in the layers, these would run in every step.
        self._cross_projections: list[tuple[nn.Module, nn.Module]] = []
        for block in blocks:
            cross_attention = block.layer[1].EncDecAttention
            self._cross_projections.append((cross_attention.k, cross_attention.v))
            cross_attention.k = nn.Identity()
            cross_attention.v = nn.Identity()
        self._state_scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0

        super().__init__(source, model)
        # Each layer attends twice, over one set of pages.
        self.kv_shape = replace(self.kv_shape, layers=self.num_layers)
        self.kv_devices = self.kv_devices[::2]
        self._distance_bias = self._distance_bias.to(self.device, self.dtype)

    def encoder_len(self, prompt: Sequence[int]) -> int:
        return len(prompt)

    def score(
        self, batch: Batch, tokens: Tensor, metadata: AttentionMetadata, store: KVStore, taps: Iterable[int] = ()
    ) -> dict[int, Tensor]:
        if batch.is_prefill:
            return {self.num_layers: self._prefill(batch.requests, tokens, metadata, store)}
        return self._decode(tokens, metadata, batch.encoder_lens, store, taps)

    def logits(self, final_states: Tensor) -> Tensor:
        return self.lm_head(final_states * self._state_scale)

    def _prefill(
        self, requests: Sequence[Request], tokens: Tensor, metadata: AttentionMetadata, store: KVStore
    ) -> Tensor:
        """Returns the final states [B, T, D] of a chunk. Those of the encoder's tokens are zeros, which nothing reads.

        An encoder sees a prompt whole. So it runs with a request's first chunk, and later chunks skip its tokens.
        """
        final_states = self._distance_bias.new_zeros(*tokens.shape, self.source.config.d_model)
        for row, (request, start) in enumerate(zip(requests, metadata.context_lens.tolist(), strict=True)):
            page_table = metadata.page_table[row : row + 1]
            if start == 0:
                # The batch's page table covers only this chunk.
                all_pages = to_device([request.pages], self.device)
                self._encode(request, _causal(all_pages, metadata.page_size, 0, request.encoder_len), store)
            skipped = max(request.encoder_len - start, 0)
            if skipped < tokens.shape[1]:
                own = _causal(page_table, metadata.page_size, start + skipped, tokens.shape[1] - skipped)
                encoder_lens = to_device([request.encoder_len], self.device)
                hidden_states = self._decode(tokens[row : row + 1, skipped:], own, encoder_lens, store)
                final_states[row, skipped:] = hidden_states[self.num_layers][0]
        return final_states

    @torch.no_grad()
    def _encode(self, request: Request, metadata: AttentionMetadata, store: KVStore) -> None:
        """Runs the encoder on a request's prompt, and caches the keys and values of cross-attention."""
        # As a draft model, it may lack the ids that pad its target's vocabulary.
        prompt = to_device([request.tokens[: request.encoder_len]], self.device).clamp(max=self.vocab_size - 1)
        states = self.model.get_encoder()(input_ids=prompt).last_hidden_state
        attention = CachedAttention(store, metadata)
        for projections, device in zip(self._cross_projections, self.kv_devices, strict=True):
            states = states.to(device)
            keys, values = (project(states).unflatten(2, (self.kv_shape.heads, -1)) for project in projections)
            attention.store(keys.transpose(1, 2), values.transpose(1, 2))

    def _decode(
        self,
        tokens: Tensor,
        metadata: AttentionMetadata,
        encoder_lens: Tensor,
        store: KVStore,
        taps: Iterable[int] = (),
    ) -> dict[int, Tensor]:
        seen = metadata.bias(None, 1, self.dtype)[:, 0] == 0  # [B, N, entries]
        in_prompt = torch.arange(seen.shape[2], device=self.device) < encoder_lens[:, None, None]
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


def _causal(page_table: Tensor, page_size: int, start: int, length: int) -> AttentionMetadata:
    """Describes a run of one request's tokens."""
    positions = torch.arange(start, start + length, device=page_table.device)
    return AttentionMetadata.uniform(page_table, page_size, positions[:1], positions[None])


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
                pages[page_table].flatten(1, 2).transpose(1, 2).to(keys.dtype) for pages in self.cached.pages
            ]
            keys, values = self.entries
            mask = self.bias
        return masked_attention(queries, keys, values, mask, options.scale).transpose(1, 2)
