"""Drives a head in training: EAGLE-3's training-time test, a draft chain from every position at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from heads import Head
from heads.base import Features


class ChainAttention:
    """The attention that a chain gets in decoding.

    The first pass is causal over the true features. In each later pass, the chain that began at
    row t sees the first pass's rows up to t, and its own entry from every pass since.
    """

    def __init__(self, anchors: Tensor, layers: int) -> None:
        self.anchors, self.layers = anchors, layers
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        # SDPA's fused CUDA kernels take grouped heads only without a mask.
        group = queries.shape[1] // keys.shape[1]
        self.keys.append(keys.repeat_interleave(group, dim=1))
        self.values.append(values.repeat_interleave(group, dim=1))
        passes, layer = divmod(len(self.keys) - 1, self.layers)
        keys, values = (torch.cat(kept[layer :: self.layers], dim=2) for kept in (self.keys, self.values))
        mask = self._mask(self.keys[layer].shape[2], passes) if passes else None
        out = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=not passes, scale=scale)
        return out.transpose(1, 2)

    def _mask(self, rows: int, passes: int) -> Tensor:
        (batch, chains), device = self.anchors.shape, self.anchors.device
        context = torch.arange(rows, device=device) <= self.anchors[:, :, None]
        own = torch.eye(chains, dtype=torch.bool, device=device).repeat(batch, 1, passes)
        return torch.cat([context, own], dim=2)[:, None]


def unroll(
    head: Head,
    features: Features,  # each [B, T - 1, D]
    embeddings: Tensor,  # [B, T, D]
    anchors: Tensor,  # [B, A]: the rows at which chains begin
    depth: int,
) -> list[Tensor]:  # `depth` of [B, A, D]
    """At depth j, from 1, the chain from row t has read tokens up to t + j, and scores token t + j + 1."""
    batch, length, _ = embeddings.shape
    attend = ChainAttention(anchors, head.kv_shape.layers)
    positions = torch.arange(length - 1, device=anchors.device).expand(batch, -1)
    every_row = head.read(features, embeddings[:, 1:], positions, attend)
    states = [every_row.take_along_dim(anchors[:, :, None], dim=1)]
    for step in range(1, depth):
        # Chains that run off the end read the last token again. They have no label.
        tokens = embeddings.take_along_dim((anchors + step + 1).clamp(max=length - 1)[:, :, None], dim=1)
        states.append(head.step(states[-1], tokens, anchors + step, attend))
    return states
