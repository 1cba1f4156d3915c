"""The target's choice at each node, and the drafters' best guess at it.

The token at position i is argmax(logits / T + noise(seed, i, token)). That does not depend on the
draft, so any tree is lossless, and a head that adds the same noise guesses well at any temperature.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from decode.request import Request
from decode.transfer import to_device
from spec_kernels import gumbel_argmax, gumbel_noise

# Top-p alone sorts the whole vocabulary at every node, which for a batch of trees would take gigabytes.
SORTED_AT_ONCE = 2**23


class Sampler:
    def __init__(self, requests: Sequence[Request], device: torch.device) -> None:
        params = [request.params for request in requests]
        temperatures = [p.effective_temperature for p in params]
        self.greedy = not any(temperatures)
        self.filtered = any(p.effective_temperature and (p.top_k or (p.top_p or 1) < 1) for p in params)
        if not self.greedy:
            self.temperatures = to_device(temperatures, device, torch.float32)
            self.seeds = to_device([request.seed for request in requests], device)
        if self.filtered:
            limits = [min(p.top_k or 2**31, 2**31) for p in params]
            self.most_kept = max(limits)
            self.top_k = to_device(limits, device)
            self.top_p = to_device([p.top_p or 1.0 for p in params], device)

    def choose(self, logits: Tensor, positions: Tensor) -> Tensor:
        """Tokens [B, N] for `positions` [B, N], from logits [B, N, V], which it may overwrite."""
        if self.greedy:
            return logits.max(dim=2).indices
        if self.filtered:
            size = max(1, SORTED_AT_ONCE // (logits.shape[1] * min(self.most_kept, logits.shape[2])))
            floors = [self._floor(logits, slice(start, start + size)) for start in range(0, len(logits), size)]
            logits = logits.masked_fill_(logits < torch.cat(floors), -torch.inf)
        temperatures, seeds = (x[:, None].expand_as(positions).flatten() for x in (self.temperatures, self.seeds))
        return gumbel_argmax(logits.flatten(0, 1), temperatures, seeds, positions.flatten()).view_as(positions)

    def chances(self, logits: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
        """From a head's logits [B, N, Vd]: the log chance that each token is chosen at `positions` [B]."""
        logits = logits.float()
        if not self.greedy:
            temperatures = self.temperatures[:, None, None]
            noise = gumbel_noise(self.seeds, positions, token_ids)[:, None]
            # With the noise known, the winner is surer than a softmax says. At temperature 0 this is 1.
            logits = (logits + noise * temperatures) * (1 + temperatures.clamp(max=1))
        return logits.log_softmax(dim=2)

    def _floor(self, logits: Tensor, rows: slice) -> Tensor:
        """[rows, N, 1]: the lowest logit that top-k, and then top-p, lets through."""
        top = logits[rows].topk(min(self.most_kept, logits.shape[2]), dim=2).values
        kept = torch.arange(top.shape[2], device=top.device) < self.top_k[rows, None, None]
        temperatures, top_p = self.temperatures[rows, None, None], self.top_p[rows, None, None]
        scaled = (top - top[:, :, :1]) / temperatures.clamp(min=1e-20)
        probs = scaled.masked_fill(~kept, -torch.inf).softmax(dim=2)
        kept = kept & ((probs.cumsum(dim=2) - probs < top_p) | (top_p == 1))
        return top.masked_fill(~kept, torch.inf).amin(dim=2, keepdim=True)
