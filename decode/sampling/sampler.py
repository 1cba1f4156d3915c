"""Samples the target's token at each node of a tree, and lets drafters predict that sample.

The token at position i is argmax(logits / T + noise(seed, i, token)). That does not depend on the
draft, so any tree is lossless, and a head that adds the same noise guesses well at any temperature.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from decode.core.packing import Packing
from decode.core.plain_data import map_tensors
from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.core.staging import float_vector, int_vector
from spec_kernels import Noise, argmax, draft_logprobs, filter_logits, gumbel_argmax

NO_TOP_K = 2**31
NO_FILTERS = NO_TOP_K, 1.0, 0.0
MIN_TEMPERATURE = 1e-20  # stands for a temperature of 0 in a divisor


def to_float32(logits: Tensor) -> Tensor:
    """Widens half precision to float32, and leaves float64 as it is."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _filters_of(params: SamplingParams) -> tuple[int, float, float]:
    if not params.effective_temperature:  # A greedy request has no filters, whatever the rest of its batch has.
        return NO_FILTERS
    return min(params.top_k or NO_TOP_K, NO_TOP_K), params.top_p or 1.0, params.min_p or 0.0


@dataclass(frozen=True)
class Sampler:
    """Holds the sampling parameters of one batch as tensors [B], and applies them to logits."""

    temperatures: Tensor
    seeds: Tensor
    filters: tuple[Tensor, Tensor, Tensor] | None  # top-k, top-p and min-p; None if no request has any
    greedy: bool  # whether every temperature is known to be 0

    @classmethod
    def of(cls, requests: Sequence[Request], for_graph: bool = False) -> "Sampler":
        """A graph's sampler takes no short cuts, so that one graph serves every kind of sampling."""
        temperatures = [request.params.effective_temperature for request in requests]
        all_filters = [_filters_of(request.params) for request in requests]
        filters = None
        if for_graph or any(row != NO_FILTERS for row in all_filters):
            top_k, top_p, min_p = zip(*all_filters, strict=True)
            filters = int_vector(top_k), float_vector(top_p), float_vector(min_p)
        seeds = int_vector([request.seed for request in requests])
        return cls(float_vector(temperatures), seeds, filters, greedy=not for_graph and not any(temperatures))

    def for_rows(self, packing: Packing) -> "Sampler":
        """Returns a sampler that treats each packed row as a request of its own."""
        return self if self.greedy else map_tensors(packing.repeat, self)

    def filter(self, logits: Tensor) -> Tensor:
        """Sets the logits [B, N, V] that top-k, top-p and min-p rule out to -inf. It may overwrite them."""
        if self.filters is None:
            return logits
        by_node = [_for_each_node(values, logits) for values in (self.temperatures, *self.filters)]
        return filter_logits(logits.flatten(0, 1), *by_node).view_as(logits)

    def choose(self, logits: Tensor, positions: Tensor) -> Tensor:
        """Filters the logits [B, N, V] in place, and samples the tokens [B, N] for `positions` [B, N]."""
        return self.draw(self.filter(logits), positions)

    def draw(self, logits: Tensor, positions: Tensor) -> Tensor:
        """Samples as `choose` does, but applies no filters."""
        if self.greedy:
            return argmax(logits.flatten(0, 1)).view(logits.shape[:2])
        temperatures = _for_each_node(self.temperatures, logits)
        seeds = _for_each_node(self.seeds, logits)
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


def _for_each_node(values: Tensor, logits: Tensor) -> Tensor:
    """Turns a value for each request [B] into one for each node [B * N] of `logits`."""
    return values[:, None].expand(logits.shape[:2]).flatten()
