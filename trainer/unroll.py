"""Drives a head in training: a draft chain from every anchor at once, along the true tokens.

For a sequential head this is EAGLE-3's training-time test.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from heads import Head, ParallelHead, SequentialHead
from heads.base import Features


class ChainAttention:
    """The attention that a chain gets in decoding.

    The first pass is causal over the true features. In each later pass, the chain that began at
    row t sees the first pass's rows up to t, and its own entries from this pass and every one since.
    """

    def __init__(self, anchors: Tensor, layers: int) -> None:
        self.anchors, self.layers = anchors, layers
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def store(self, keys: Tensor, values: Tensor) -> None:
        self.keys.append(keys)
        self.values.append(values)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        self.store(keys, values)
        passes, layer = divmod(len(self.keys) - 1, self.layers)
        # SDPA's fused CUDA kernels take grouped heads only without a mask.
        group = queries.shape[1] // keys.shape[1]
        keys, values = (
            torch.cat(kept[layer :: self.layers], dim=2).repeat_interleave(group, dim=1)
            for kept in (self.keys, self.values)
        )
        mask = self._mask(self.keys[layer].shape[2], queries.shape[2], passes) if passes else None
        out = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=not passes, scale=scale)
        return out.transpose(1, 2)

    def _mask(self, rows: int, new: int, passes: int) -> Tensor:
        (batch, chains), device = self.anchors.shape, self.anchors.device
        owners = torch.arange(new, device=device) // (new // chains)  # a block has several tokens a chain
        context = torch.arange(rows, device=device) <= self.anchors[:, owners, None]
        own = (owners[:, None] == owners).repeat(batch, 1, passes)
        return torch.cat([context, own], dim=2)[:, None]


def unroll(
    head: Head,
    features: Features,  # each [B, T - 1, D]
    tokens: Tensor,  # [B, T]
    embeddings: Tensor,  # [B, T, D]
    anchors: Tensor,  # [B, A]: the rows at which chains begin
    depth: int,
) -> list[Tensor]:  # `depth` readouts [B, A, ...]
    """At depth j, from 1, the chain from row t may know tokens up to t + j, and scores token t + j + 1."""
    batch, length = tokens.shape
    attend = ChainAttention(anchors, head.kv_shape.layers)
    positions = torch.arange(length - 1, device=anchors.device).expand(batch, -1)
    states = head.read(features, embeddings[:, 1:], positions, attend).take_along_dim(anchors[:, :, None], dim=1)
    # Chains that run off the end read the last token again. They have no label.
    newest = [(anchors + j).clamp(max=length - 1) for j in range(1, depth + 1)]

    if isinstance(head, ParallelHead):
        block = head.block(states, anchors, attend).unbind(2)
        return [head.readout(vectors, tokens.gather(1, at)) for vectors, at in zip(block, newest, strict=False)]

    assert isinstance(head, SequentialHead)
    readouts = [head.readout(states, 1)]
    for j, at in enumerate(newest[1:], start=2):
        states = head.step(states, embeddings.take_along_dim(at[:, :, None], dim=1), anchors + j - 1, attend)
        readouts.append(head.readout(states, j))
    return readouts
