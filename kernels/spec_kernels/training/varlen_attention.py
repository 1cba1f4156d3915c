"""Attention over texts that lie end to end, for training: no padding, and no cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels.attention_options import AttentionOptions
from spec_kernels.dispatch import has_kernel


@dataclass
class VarlenMetadata:
    """What C chains see of R rows: each its own text, up to the row at which it is anchored."""

    rows: Sequence[int]  # how many each text has
    chains: Sequence[int]  # likewise
    starts: Tensor  # [C] int64: the first row of the chain's text
    anchors: Tensor  # [C] int64, strictly ascending

    @classmethod
    def causal(cls, rows: Sequence[int], device: torch.device) -> "VarlenMetadata":
        """A chain at every row."""
        counts = torch.tensor(rows)
        starts = (counts.cumsum(0) - counts).repeat_interleave(counts, output_size=sum(rows))
        return cls(rows, rows, starts.to(device), torch.arange(sum(rows), device=device))

    @property
    def positions(self) -> Tensor:
        """[C]: of the anchors, each in its text."""
        return self.anchors - self.starts


@has_kernel
def varlen_attention(
    queries: Tensor,  # [H, C * Q, E]: Q for each chain, side by side
    keys: Tensor,  # [Hkv, R, E]
    values: Tensor,  # [Hkv, R, Ev]
    spans: VarlenMetadata,
    options: AttentionOptions,
    own: tuple[Tensor, Tensor] | None = None,  # [Hkv, C, S, E] and [Hkv, C, S, Ev]: seen by their chain alone
) -> Tensor:  # [C * Q, H, Ev]
    """A query sees its chain's span, or the last `window` rows of it, and all its chain's own keys.

    Only frozen targets have a window or a soft cap, so with either the kernel gives no gradient.
    """
    by_chain = queries.unflatten(1, (len(spans.anchors), -1))
    by_text = [keys.split(spans.rows, 1), values.split(spans.rows, 1), spans.positions.split(spans.chains)]
    by_text += [x.split(spans.chains, 1) for x in own or ()]
    outs = []
    for q, k, v, positions, *own_kv in zip(by_chain.split(spans.chains, 1), *by_text, strict=True):
        rows = k.shape[1]
        if q.shape[1:3] == (rows, 1) and not own and not options.softcap and rows <= (options.window or rows):
            q, k, v = q[None, :, :, 0], k[None], v[None]
            outs.append(
                F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=options.scale, enable_gqa=True)[0]
            )
        elif len(positions):
            outs.append(_one_text(q * options.scale, k, v, positions, own_kv, options.window or rows, options.softcap))
    return torch.cat([out.transpose(0, 1) for out in outs])


def _one_text(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, own: list[Tensor], window: int, softcap: float | None
) -> Tensor:  # [H, C * Q, Ev]
    # Heads that share keys become rows of one product: [Hkv, C, G * Q, E].
    block, rows = q.shape[2], k.shape[1]
    q = q.unflatten(0, (len(k), -1)).transpose(1, 2).flatten(2, 3)
    scores = (q.flatten(1, 2) @ k.mT).unflatten(1, q.shape[1:3])
    if own:
        scores = torch.cat([scores, q @ own[0].mT], dim=3)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    behind = positions[:, None] - torch.arange(rows, device=positions.device)
    hidden = F.pad((behind < 0) | (behind >= window), (0, scores.shape[3] - rows))
    weights = scores.masked_fill(hidden[:, None], -torch.inf).softmax(3)
    out = (weights[..., :rows].flatten(1, 2) @ v).unflatten(1, q.shape[1:3])
    if own:
        out = out + weights[..., rows:] @ own[1]
    return out.unflatten(2, (-1, block)).transpose(1, 2).flatten(0, 1).flatten(1, 2)
