"""Computes attention for training over sequences that are packed end to end, with no padding and no KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels.attention_options import AttentionOptions, softmax_with_sinks
from spec_kernels.dispatch import has_kernel


@dataclass
class VarlenMetadata:
    """Says which of R packed rows each of C chains attends to.

    A chain is a group of queries that drafts from one row, its anchor. It attends to its span: the rows of its own
    sequence up to and including that anchor.
    """

    rows: Sequence[int]  # the number of rows of each sequence
    chains: Sequence[int]  # the number of chains of each sequence
    starts: Tensor  # [C] int64: the first row of the chain's sequence
    anchors: Tensor  # [C] int64, strictly ascending

    @classmethod
    def causal(cls, rows: Sequence[int], device: torch.device) -> "VarlenMetadata":
        """Returns the metadata of ordinary causal attention, which has a chain at every row."""
        counts = torch.tensor(rows)
        starts = (counts.cumsum(0) - counts).repeat_interleave(counts, output_size=sum(rows))
        return cls(rows, rows, starts.to(device), torch.arange(sum(rows), device=device))

    @property
    def positions(self) -> Tensor:
        """Returns each anchor's position [C] within its sequence."""
        return self.anchors - self.starts


@has_kernel
def varlen_attention(
    queries: Tensor,  # [H, C * Q, E]: Q for each chain, side by side
    keys: Tensor,  # [Hkv, R, E]
    values: Tensor,  # [Hkv, R, Ev]
    metadata: VarlenMetadata,
    options: AttentionOptions,
    own: tuple[Tensor, Tensor] | None = None,  # [Hkv, C, S, E] and [Hkv, C, S, Ev]: keys and values of one chain alone
) -> Tensor:  # [C * Q, H, Ev]
    """Lets each query attend to its chain's span, or the last `window` rows of it, and to all its chain's own keys.

    Only frozen targets have a soft cap, so with one the kernel gives no gradient.
    """
    by_chain = queries.unflatten(1, (len(metadata.anchors), -1))
    by_sequence = [
        keys.split(metadata.rows, 1),
        values.split(metadata.rows, 1),
        metadata.positions.split(metadata.chains),
    ]
    by_sequence += [tensor.split(metadata.chains, 1) for tensor in own or ()]
    outs = []
    for q, k, v, positions, *own_kv in zip(by_chain.split(metadata.chains, 1), *by_sequence, strict=True):
        rows = k.shape[1]
        window = options.window or rows
        is_plain = not own and not options.softcap and options.sinks is None and rows <= window
        is_plain_causal = is_plain and q.shape[1:3] == (rows, 1)
        if is_plain_causal:
            q = q[None, :, :, 0]
            k = k[None]
            v = v[None]
            outs.append(
                F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=options.scale, enable_gqa=True)[0]
            )
        elif len(positions):
            outs.append(_attend_in_sequence(q * options.scale, k, v, positions, own_kv, window, options))
    return torch.cat([out.transpose(0, 1) for out in outs])


def _attend_in_sequence(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, own: list[Tensor], window: int, options: AttentionOptions
) -> Tensor:  # [H, C * Q, Ev]
    """Computes attention for the chains of one sequence. The queries are already scaled."""
    # Heads that share keys become rows of one product: [Hkv, C, G * Q, E].
    block = q.shape[2]
    rows = k.shape[1]
    q = q.unflatten(0, (len(k), -1)).transpose(1, 2).flatten(2, 3)
    scores = (q.flatten(1, 2) @ k.mT).unflatten(1, q.shape[1:3])
    if own:
        scores = torch.cat([scores, q @ own[0].mT], dim=3)
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    distances = positions[:, None] - torch.arange(rows, device=positions.device)
    masked = F.pad((distances < 0) | (distances >= window), (0, scores.shape[3] - rows))
    sinks = None if options.sinks is None else options.sinks[:, None].expand(-1, block).reshape(len(k), 1, -1)
    weights = softmax_with_sinks(scores.masked_fill(masked[:, None], -torch.inf), sinks)
    out = (weights[..., :rows].flatten(1, 2) @ v).unflatten(1, q.shape[1:3])
    if own:
        out = out + weights[..., rows:] @ own[1]
    return out.unflatten(2, (-1, block)).transpose(1, 2).flatten(0, 1).flatten(1, 2)
