"""What a request changes in the target's logits before a token is chosen, at each node for that node's own path.

Only the logits of the tokens concerned are touched, so the device's work does not grow with the vocabulary.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from decode.core.request import Request
from decode.core.staging import Stager, bucket_size
from decode.core.tree import Tree

MIN_TOKEN_COUNTS_WIDTH = 256
MIN_TOKEN_LIST_WIDTH = 16


class LogitBias:
    def __init__(self, requests: Sequence[Request], stager: Stager) -> None:
        biases = [request.params.logit_bias or {} for request in requests]
        self.token_ids = stager.send(_filled([list(bias) for bias in biases]), torch.int64)
        self.values = stager.send(_filled([list(bias.values()) for bias in biases]), torch.float32)

    def apply(self, logits: Tensor, tree: Tree, positions: Tensor) -> None:
        _add(logits, self.token_ids, self.values[:, None])


class RepetitionPenalties:
    """The repetition, presence and frequency penalties."""

    def __init__(self, requests: Sequence[Request], stager: Stager) -> None:
        params = [request.params for request in requests]
        strengths = [(p.repetition_penalty or 1, p.presence_penalty or 0, p.frequency_penalty or 0) for p in params]
        self.strengths = stager.send(strengths, torch.float32)
        tallies = {row: request.tally() for row, request in enumerate(requests) if request.params.penalizes}
        longest = max(len(tally.token_ids) for tally in tallies.values())
        table = torch.zeros(3, len(requests), bucket_size(longest, MIN_TOKEN_COUNTS_WIDTH), dtype=torch.int32)
        token_ids, counts, present = table.numpy()
        for row, tally in tallies.items():
            width = len(tally.token_ids)
            token_ids[row, :width], counts[row, :width], present[row, :width] = tally.token_ids, tally.in_reply, 1
        self.token_ids, self.counts, self.present = stager.send(table)

    def apply(self, logits: Tensor, tree: Tree, positions: Tensor) -> None:
        # A token may be listed twice. It is given the same value both times.
        known = self.token_ids.long()
        token_ids = torch.cat([known, tree.tokens[:, 1:]], dim=1)
        counts, present = (
            x.new_zeros(len(x), logits.shape[2]).scatter_add_(1, known, x).gather(1, token_ids)[:, None]
            for x in (self.counts, self.present)
        )
        # The root is in the tally already.
        drafted = tree.ancestors[:, :, 1:].float() @ (tree.tokens[:, 1:, None] == token_ids[:, None]).float()
        counts, present = counts + drafted, present + drafted > 0

        repetition, presence, frequency = self.strengths.T[:, :, None, None]
        index = token_ids[:, None].expand_as(counts)
        values = logits.gather(2, index)
        values = torch.where(present, torch.where(values < 0, values * repetition, values / repetition), values)
        logits.scatter_(2, index, values - presence * (counts > 0) - frequency * counts)


class MinTokens:
    def __init__(self, requests: Sequence[Request], stager: Stager) -> None:
        stops = [list(request.stop_ids) for request in requests]
        self.token_ids = stager.send(_filled(stops), torch.int64)
        # The first position that each may take. It is 0 for the padding.
        firsts = [[request.min_length] * len(request.stop_ids) for request in requests]
        self.firsts = stager.send(_filled(firsts), torch.int64)

    def apply(self, logits: Tensor, tree: Tree, positions: Tensor) -> None:
        # A model's config may name an EOS id that it has no logit for.
        early = (positions[:, :, None] < self.firsts[:, None]) & (self.token_ids[:, None] < logits.shape[2])
        _add(logits, self.token_ids.clamp(0, logits.shape[2] - 1), torch.where(early, -torch.inf, 0.0))


def build_logits_processors(
    requests: Sequence[Request], stager: Stager
) -> list[LogitBias | RepetitionPenalties | MinTokens]:
    """Those that any of the requests needs, in the order in which they apply."""
    penalties: list[LogitBias | RepetitionPenalties | MinTokens] = []
    if any(request.params.logit_bias for request in requests):
        penalties.append(LogitBias(requests, stager))
    if any(request.params.penalizes for request in requests):
        penalties.append(RepetitionPenalties(requests, stager))
    if any(len(request.tokens) < request.min_length for request in requests):
        penalties.append(MinTokens(requests, stager))
    return penalties


def _filled(rows: list[list]) -> list[list]:
    """Pads the rows with zeros, to a width that few graphs differ in."""
    width = bucket_size(max(map(len, rows)), MIN_TOKEN_LIST_WIDTH)
    return [row + [0] * (width - len(row)) for row in rows]


def _add(logits: Tensor, token_ids: Tensor, values: Tensor) -> None:
    """Adds values [B, N or 1, W] to the logits of tokens [B, W]."""
    index = token_ids[:, None].expand(-1, logits.shape[1], -1)
    logits.scatter_add_(2, index, values.to(logits.dtype).expand_as(index))
