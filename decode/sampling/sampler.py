"""Samples the target's token at each node of a tree, and lets drafters predict that sample.

The token at position i is argmax(logits / T + noise(seed, i, token)). That does not depend on the
draft, so any tree is lossless, and a head that adds the same noise guesses well at any temperature.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.core.staging import Stager, bucket_size
from decode.core.tree import Tree
from decode.sampling.logits_processors import build_logits_processors
from spec_kernels import Noise, argmax, draft_logprobs, gumbel_argmax

# This limits how many logits are sorted in one call. Top-p without top-k sorts the whole vocabulary at every node,
# which for a batch of trees would take gigabytes.
SORTED_AT_ONCE = 2**23
NO_TOP_K = 2**31
MIN_SORT_WIDTH = 16
MIN_TEMPERATURE = 1e-20  # stands for a temperature of 0 in a divisor


def to_float32(logits: Tensor) -> Tensor:
    """Widens half precision to float32, and leaves float64 as it is."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class _Filters(NamedTuple):
    """Holds one request's filters."""

    top_k: int
    top_p: float
    min_p: float


_NO_FILTERS = _Filters(NO_TOP_K, 1.0, 0.0)


def _filters_of(params: SamplingParams) -> _Filters:
    if not params.effective_temperature:  # A greedy request has no filters, whatever the rest of its batch has.
        return _NO_FILTERS
    return _Filters(min(params.top_k or NO_TOP_K, NO_TOP_K), params.top_p or 1.0, params.min_p or 0.0)


class Sampler:
    """Holds the sampling parameters of one batch as tensors, and applies them to logits."""

    def __init__(self, requests: Sequence[Request], stager: Stager) -> None:
        all_params = [request.params for request in requests]
        temperatures = [params.effective_temperature for params in all_params]
        self.greedy = not any(temperatures)
        self.logits_processors = build_logits_processors(requests, stager)
        self.logprobs = max((params.logprobs for params in all_params if params.logprobs is not None), default=None)

        filters = [_filters_of(params) for params in all_params]
        top_k, top_p, min_p = zip(*filters, strict=True)
        max_top_k = max((row.top_k for row in filters if row.top_k < NO_TOP_K or row.top_p < 1), default=0)
        # This many logits are sorted at each node. It is bucketed, or every top_k would need CUDA graphs of its own.
        self.sort_width = bucket_size(max_top_k, MIN_SORT_WIDTH) if max_top_k else 0
        self.min_p = stager.send(min_p, torch.float32) if any(min_p) else None
        if self.sort_width:
            self.top_k = stager.send(top_k)
            self.top_p = stager.send(top_p, torch.float32)
        if not self.greedy:
            self.temperatures = stager.send(temperatures, torch.float32)
            self.seeds = stager.send([request.seed for request in requests])

    @property
    def graph_key(self) -> Hashable:
        """Returns everything beside its tensors that decides what the sampler does in a step."""
        return self.greedy, self.sort_width, self.min_p is None, self.logprobs, *map(type, self.logits_processors)

    @property
    def has_filters(self) -> bool:
        """Tells whether any request has top-k, top-p or min-p."""
        return bool(self.sort_width) or self.min_p is not None

    def penalize(self, logits: Tensor, tree: Tree, positions: Tensor) -> Tensor:
        """Returns the logits [B, N, V] after the bias, the penalties and `min_tokens`. It may overwrite them."""
        for processor in self.logits_processors:
            logits = to_float32(logits)  # bfloat16 would round a small penalty away.
            processor.apply(logits, tree, positions)
        return logits

    def filter(self, logits: Tensor) -> Tensor:
        """Sets the logits that top-k, top-p and min-p rule out to -inf, in place."""
        if self.sort_width:
            sorted_per_row = logits.shape[1] * min(self.sort_width, logits.shape[2])
            num_rows = max(1, SORTED_AT_ONCE // sorted_per_row)
            starts = range(0, len(logits), num_rows)
            floors = [self._min_kept_logit(logits, slice(start, start + num_rows)) for start in starts]
            logits.masked_fill_(logits < torch.cat(floors), -torch.inf)
        if self.min_p is not None:
            # p >= min_p * max(p) is the same as logit >= max(logit) + temperature * log(min_p).
            gaps = torch.xlogy(self.temperatures, self.min_p)[:, None, None]
            logits.masked_fill_(logits < logits.amax(dim=2, keepdim=True) + gaps, -torch.inf)
        return logits

    def choose(self, logits: Tensor, positions: Tensor) -> Tensor:
        """Filters the logits [B, N, V] in place, and samples the tokens [B, N] for `positions` [B, N]."""
        return self.draw(self.filter(logits), positions)

    def draw(self, logits: Tensor, positions: Tensor) -> Tensor:
        """Samples as `choose` does, but applies no filters."""
        if self.greedy:
            return argmax(logits.flatten(0, 1)).view(logits.shape[:2])
        temperatures = self.temperatures[:, None].expand_as(positions).flatten()
        seeds = self.seeds[:, None].expand_as(positions).flatten()
        return gumbel_argmax(logits.flatten(0, 1), temperatures, seeds, positions.flatten()).view_as(positions)

    def probs(self, logits: Tensor) -> Tensor:
        """Returns the distribution [B, N, V] that `draw` samples.

        The tokens that `draft_logprobs` ranks highest are samples from it without replacement, in the order drawn.
        """
        top, best = to_float32(logits).max(dim=2, keepdim=True)
        if self.greedy:
            return torch.zeros_like(logits, dtype=top.dtype).scatter_(2, best, 1)
        # At temperature 0, the best token and those that tie with it get 0 / 0. Only the best one is then set to 0.
        scaled = ((logits - top) / self.temperatures[:, None, None]).nan_to_num_(nan=-torch.inf)
        return scaled.scatter_(2, best, 0).softmax(dim=2)

    def draft_logprobs(self, logits: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
        """Estimates from a drafter's logits [B, N, Vd] the logprob that each token is chosen at `positions` [B]."""
        return draft_logprobs(logits, self.noise(positions, token_ids))

    def noise(self, positions: Tensor, token_ids: Tensor) -> Noise | None:
        """Describes the noise that `draw` will add to the logits of `token_ids` [Vd] at `positions` [B]."""
        return None if self.greedy else Noise(self.temperatures, self.seeds, positions, token_ids)

    def _min_kept_logit(self, logits: Tensor, rows: slice) -> Tensor:
        """Returns [rows, N, 1]: the lowest logit that top-k, and then top-p, lets through."""
        top = logits[rows].topk(min(self.sort_width, logits.shape[2]), dim=2).values
        top_k = self.top_k[rows, None, None]
        top_p = self.top_p[rows, None, None]
        temperatures = self.temperatures[rows, None, None]
        kept = torch.arange(top.shape[2], device=top.device) < top_k
        scaled = (top - top[:, :, :1]) / temperatures.clamp(min=MIN_TEMPERATURE)
        probs = scaled.masked_fill(~kept, -torch.inf).softmax(dim=2)
        kept = kept & ((probs.cumsum(dim=2) - probs < top_p) | (top_p == 1))
        floors = torch.where(kept, top, top[:, :, :1]).amin(dim=2, keepdim=True)
        return floors.masked_fill((top_k == NO_TOP_K) & (top_p == 1), -torch.inf)
