"""The target's choice at each node, and the drafters' best guess at it.

The token at position i is argmax(logits / T + noise(seed, i, token)). That does not depend on the
draft, so any tree is lossless, and a head that adds the same noise guesses well at any temperature.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from decode.core.request import Request
from decode.core.staging import Stager, bucket_size
from decode.core.tree import Tree
from decode.sampling.logits_processors import build_logits_processors
from spec_kernels import Noise, argmax, draft_logprobs, gumbel_argmax

# Top-p alone sorts the whole vocabulary at every node, which for a batch of trees would take gigabytes.
SORTED_AT_ONCE = 2**23
NO_LIMIT = 2**31
MIN_TEMPERATURE = 1e-20  # stands for a temperature of 0 in a divisor


def to_float32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class Sampler:
    def __init__(self, requests: Sequence[Request], stager: Stager) -> None:
        params = [request.params for request in requests]
        temperatures = [p.effective_temperature for p in params]
        self.greedy = not any(temperatures)
        self.penalties = build_logits_processors(requests, stager)
        self.logprobs = max((p.logprobs for p in params if p.logprobs is not None), default=None)
        # A greedy request has no filters, whatever the rest of its batch has.
        filters = [
            (min(p.top_k or NO_LIMIT, NO_LIMIT), p.top_p or 1.0, p.min_p or 0.0) if hot else (NO_LIMIT, 1.0, 0.0)
            for p, hot in zip(params, temperatures, strict=True)
        ]
        top_k, top_p, min_p = zip(*filters, strict=True)
        most_kept = max((k for k, p, _ in filters if k < NO_LIMIT or p < 1), default=0)
        self.most_kept = most_kept and bucket_size(most_kept, 16)  # or every top_k would need graphs of its own
        self.min_p = stager.send(min_p, torch.float32) if any(min_p) else None
        if self.most_kept:
            self.top_k, self.top_p = stager.send(top_k), stager.send(top_p, torch.float32)
        if not self.greedy:
            self.temperatures = stager.send(temperatures, torch.float32)
            self.seeds = stager.send([request.seed for request in requests])

    @property
    def graph_key(self) -> Hashable:
        """All that decides, beside its tensors, what it does in a step."""
        return self.greedy, self.most_kept, self.min_p is None, self.logprobs, *map(type, self.penalties)

    def penalize(self, logits: Tensor, tree: Tree, positions: Tensor) -> Tensor:
        """Logits [B, N, V], which it may overwrite, after the bias, the penalties and `min_tokens`."""
        for penalty in self.penalties:
            logits = to_float32(logits)  # bf16 would round a small penalty away
            penalty.apply(logits, tree, positions)
        return logits

    def filter(self, logits: Tensor) -> Tensor:
        """Sets what top-k, top-p and min-p rule out to -inf, in place."""
        if self.most_kept:
            size = max(1, SORTED_AT_ONCE // (logits.shape[1] * min(self.most_kept, logits.shape[2])))
            floors = [self._floor(logits, slice(start, start + size)) for start in range(0, len(logits), size)]
            logits.masked_fill_(logits < torch.cat(floors), -torch.inf)
        if self.min_p is not None:
            gaps = torch.xlogy(self.temperatures, self.min_p)[:, None, None]
            logits.masked_fill_(logits < logits.amax(dim=2, keepdim=True) + gaps, -torch.inf)
        return logits

    def choose(self, logits: Tensor, positions: Tensor) -> Tensor:
        """Tokens [B, N] for `positions` [B, N], from logits [B, N, V], which it filters in place."""
        return self.draw(self.filter(logits), positions)

    def draw(self, logits: Tensor, positions: Tensor) -> Tensor:
        """`choose`, with no filters."""
        if self.greedy:
            return argmax(logits.flatten(0, 1)).view(logits.shape[:2])
        temperatures, seeds = (x[:, None].expand_as(positions).flatten() for x in (self.temperatures, self.seeds))
        return gumbel_argmax(logits.flatten(0, 1), temperatures, seeds, positions.flatten()).view_as(positions)

    def probs(self, logits: Tensor) -> Tensor:
        """[B, N, V]: the distribution that `draw` samples, and whose samples `chances` ranks in the order drawn."""
        top, best = to_float32(logits).max(dim=2, keepdim=True)
        if self.greedy:
            return torch.zeros_like(logits, dtype=top.dtype).scatter_(2, best, 1)
        # At temperature 0 the best token's 0 / 0 is mended, and the tokens that tie with it lose.
        scaled = ((logits - top) / self.temperatures[:, None, None]).nan_to_num_(nan=-torch.inf)
        return scaled.scatter_(2, best, 0).softmax(dim=2)

    def chances(self, logits: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
        """From a head's logits [B, N, Vd]: the log chance that each token is chosen at `positions` [B]."""
        return draft_logprobs(logits, self.noise(positions, token_ids))

    def noise(self, positions: Tensor, token_ids: Tensor) -> Noise | None:
        """What `draw` will add to the logits of `token_ids` [Vd] at `positions` [B]."""
        return None if self.greedy else Noise(self.temperatures, self.seeds, positions, token_ids)

    def _floor(self, logits: Tensor, rows: slice) -> Tensor:
        """[rows, N, 1]: the lowest logit that top-k, and then top-p, lets through."""
        top = logits[rows].topk(min(self.most_kept, logits.shape[2]), dim=2).values
        top_k, top_p, temperatures = (x[rows, None, None] for x in (self.top_k, self.top_p, self.temperatures))
        kept = torch.arange(top.shape[2], device=top.device) < top_k
        scaled = (top - top[:, :, :1]) / temperatures.clamp(min=MIN_TEMPERATURE)
        probs = scaled.masked_fill(~kept, -torch.inf).softmax(dim=2)
        kept = kept & ((probs.cumsum(dim=2) - probs < top_p) | (top_p == 1))
        floors = torch.where(kept, top, top[:, :, :1]).amin(dim=2, keepdim=True)
        return floors.masked_fill((top_k == NO_LIMIT) & (top_p == 1), -torch.inf)
