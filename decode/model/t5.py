"""T5 and its like, as a target of the one loop.

A request's first `encoded` cache entries hold the keys and values of cross-attention, and the
rest those of the decoder's own tokens. Both have one shape, so one store serves.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from decode.batch import Batch
from decode.core.staging import to_device
from decode.kv_cache.cache import CachedAttention, KVStore
from decode.model.checkpoint import ModelCheckpoint
from decode.model.hf_attention import ATTENTION, Unsupported
from decode.model.target import Target
from spec_kernels import AttentionMetadata
from spec_kernels.inference.attention.tree_attention import masked_attention


class T5Target(Target):
    own_attention_options = ("position_bias", "is_causal")  # cross-attention is not causal

    def __init__(self, source: ModelCheckpoint, model: Any) -> None:
        config, blocks = source.config, model.get_decoder().block
        if (start := model.generation_config.decoder_start_token_id) is None:
            raise Unsupported("its config has no decoder_start_token_id")
        self.reply_start = (start,)
        # [distances, H]: the first layer's table serves all, and the last distance stands for any greater.
        distances = config.relative_attention_max_distance + 1
        self._distance_bias = blocks[0].layer[0].SelfAttention.compute_bias(distances, 1)[0, :, :, 0].T
        # Only `encode` projects the encoder's states. Left in the layers, these would run in every step.
        self._cross_projections: list[tuple[nn.Module, nn.Module]] = []
        for block in blocks:
            cross = block.layer[1].EncDecAttention
            self._cross_projections.append((cross.k, cross.v))
            cross.k = cross.v = nn.Identity()
        self._state_scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0

        super().__init__(source, model)
        # Each layer attends twice, over one set of pages.
        self.kv_shape, self.kv_devices = replace(self.kv_shape, layers=self.num_layers), self.kv_devices[::2]
        self._distance_bias = self._distance_bias.to(self.device, self.dtype)

    @torch.no_grad()
    def encode(self, batch: Batch, store: KVStore) -> None:
        (request,) = batch.requests
        # As a draft model, it may lack the ids that pad its target's vocabulary.
        prompt = to_device([request.tokens[: request.encoder_len]], self.device).clamp(max=self.vocab_size - 1)
        states = self.model.get_encoder()(input_ids=prompt).last_hidden_state
        pages = CachedAttention(store, batch.causal_metadata(request.encoder_len))
        for projections, device in zip(self._cross_projections, self.kv_devices, strict=True):
            states = states.to(device)
            pages.store(*(p(states).unflatten(2, (self.kv_shape.heads, -1)).transpose(1, 2) for p in projections))

    def score(
        self, batch: Batch, tokens: Tensor, metadata: AttentionMetadata, store: KVStore, taps: Iterable[int] = ()
    ) -> dict[int, Tensor]:
        seen = metadata.bias(None, 1, self.dtype)[:, 0] == 0  # [B, N, entries]
        in_prompt = torch.arange(seen.shape[2], device=self.device) < batch.encoder_len[:, None, None]
        # A token sees one entry at each earlier position, in order, so counting them gives the distance in a tree too.
        distances = (seen.sum(2, keepdim=True) - seen.cumsum(2)).clamp(max=len(self._distance_bias) - 1)
        own = F.embedding(distances, self._distance_bias).masked_fill((in_prompt | ~seen)[..., None], -torch.inf)
        attend = _DecoderAttention(CachedAttention(store, metadata), own.permute(0, 3, 1, 2), in_prompt[:, None])
        return self.forward(tokens, metadata.positions, attend, taps)

    def read(self, tokens: Tensor, lengths: Sequence[int], taps: Iterable[int]) -> dict[int, Tensor]:
        raise NotImplementedError("packed texts do not say where their prompts end")

    def logits(self, final_states: Tensor) -> Tensor:
        return self.lm_head(final_states * self._state_scale)

    def _take_over_attention(self) -> None:
        self.model.get_decoder().set_attn_implementation(ATTENTION)

    def _inputs(self, tokens: Tensor, positions: Tensor) -> dict[str, Tensor]:
        """Without states of an encoder, the layers would leave cross-attention out. Nothing reads these."""
        config = self.source.config
        return {"encoder_hidden_states": self._distance_bias.new_zeros(len(tokens), 1, config.num_heads * config.d_kv)}


class _DecoderAttention:
    """The attention function of one pass. Each layer calls it for its own tokens, and then for the prompt."""

    def __init__(self, cached: CachedAttention, own_bias: Tensor, in_prompt: Tensor) -> None:
        self.num_computed_tokens, self.own_bias, self.in_prompt = cached, own_bias.contiguous(), in_prompt
        self.entries: list[Tensor] = []  # the layer's keys and values, between its two calls

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, *_: Any) -> Tensor:
        if self.entries:
            (keys, values), self.entries, mask = self.entries, [], self.in_prompt
        else:
            self.num_computed_tokens.store(keys, values)
            self.own_bias, self.in_prompt = self.own_bias.to(keys.device), self.in_prompt.to(keys.device)
            self.entries = [
                pages[self.num_computed_tokens.metadata.page_table].flatten(1, 2).transpose(1, 2)
                for pages in self.num_computed_tokens.pages
            ]
            (keys, values), mask = self.entries, self.own_bias
        return masked_attention(queries, keys, values, mask, scale).transpose(1, 2)
