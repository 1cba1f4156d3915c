"""Applies a request's bias, penalties and `min_tokens` to the target's logits, at each node for that node's own path.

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
    """Adds each request's `logit_bias`."""

    def __init__(self, requests: Sequence[Request], stager: Stager) -> None:
        biases = [request.params.logit_bias or {} for request in requests]
        self.token_ids = stager.send(_pad_rows([list(bias) for bias in biases]), torch.int64)
        self.values = stager.send(_pad_rows([list(bias.values()) for bias in biases]), torch.float32)

    def apply(self, logits: Tensor, tree: Tree, positions: Tensor) -> None:
        _add(logits, self.token_ids, self.values[:, None])


class RepetitionPenalties:
    """Applies the repetition, presence and frequency penalties.

    The repetition penalty scales the logit of a token that occurs in the prompt or the reply. Then, for a token that
    the reply holds `count` times: logit -= presence * (count > 0) + frequency * count.
    """

    def __init__(self, requests: Sequence[Request], stager: Stager) -> None:
        all_params = [request.params for request in requests]
        strengths = [
            (params.repetition_penalty or 1, params.presence_penalty or 0, params.frequency_penalty or 0)
            for params in all_params
        ]
        self.strengths = stager.send(strengths, torch.float32)
        by_row = {row: request.token_counts() for row, request in enumerate(requests) if request.params.penalizes}
        longest = max(len(token_counts.token_ids) for token_counts in by_row.values())
        table = torch.zeros(3, len(requests), bucket_size(longest, MIN_TOKEN_COUNTS_WIDTH), dtype=torch.int32)
        token_ids, counts, present = table.numpy()
        for row, token_counts in by_row.items():
            width = len(token_counts.token_ids)
            token_ids[row, :width] = token_counts.token_ids
            counts[row, :width] = token_counts.reply_counts
            present[row, :width] = 1
        self.token_ids, self.counts, self.present = stager.send(table)

    def apply(self, logits: Tensor, tree: Tree, positions: Tensor) -> None:
        # A token may be listed twice, for the context and for the draft. It is given the same value both times.
        context_ids = self.token_ids.long()
        token_ids = torch.cat([context_ids, tree.tokens[:, 1:]], dim=1)

        def look_up(values: Tensor) -> Tensor:
            """Takes values for `context_ids`, and returns [B, 1, W] for `token_ids`."""
            by_token = values.new_zeros(len(values), logits.shape[2]).scatter_add_(1, context_ids, values)
            return by_token.gather(1, token_ids)[:, None]

        # This counts each token on the path to each node. The root is left out, since the context includes it.
        on_path = tree.ancestors[:, :, 1:].float() @ (tree.tokens[:, 1:, None] == token_ids[:, None]).float()
        counts = look_up(self.counts) + on_path
        present = look_up(self.present) + on_path > 0

        repetition, presence, frequency = self.strengths.T[:, :, None, None]
        index = token_ids[:, None].expand_as(counts)
        values = logits.gather(2, index)
        penalized = torch.where(values < 0, values * repetition, values / repetition)
        values = torch.where(present, penalized, values)
        logits.scatter_(2, index, values - presence * (counts > 0) - frequency * counts)


class MinTokens:
    """Bans a request's stop tokens until its reply has `min_tokens` tokens."""

    def __init__(self, requests: Sequence[Request], stager: Stager) -> None:
        stop_ids = [list(request.stop_ids) for request in requests]
        self.token_ids = stager.send(_pad_rows(stop_ids), torch.int64)
        # This is the first position at which each stop token is allowed. It is 0 for the padding.
        min_positions = [[request.min_length] * len(request.stop_ids) for request in requests]
        self.min_positions = stager.send(_pad_rows(min_positions), torch.int64)

    def apply(self, logits: Tensor, tree: Tree, positions: Tensor) -> None:
        vocab_size = logits.shape[2]
        too_early = positions[:, :, None] < self.min_positions[:, None]
        # A model's config may name an EOS id that it has no logit for.
        banned = too_early & (self.token_ids[:, None] < vocab_size)
        _add(logits, self.token_ids.clamp(0, vocab_size - 1), torch.where(banned, -torch.inf, 0.0))


LogitsProcessor = LogitBias | RepetitionPenalties | MinTokens


def build_logits_processors(requests: Sequence[Request], stager: Stager) -> list[LogitsProcessor]:
    """Returns the processors that any of the requests needs, in the order in which they apply."""
    processors: list[LogitsProcessor] = []
    if any(request.params.logit_bias for request in requests):
        processors.append(LogitBias(requests, stager))
    if any(request.params.penalizes for request in requests):
        processors.append(RepetitionPenalties(requests, stager))
    if any(len(request.tokens) < request.min_length for request in requests):
        processors.append(MinTokens(requests, stager))
    return processors


def _pad_rows(rows: list[list]) -> list[list]:
    """Pads the rows with zeros. The width is bucketed, so that few CUDA graphs are needed."""
    width = bucket_size(max(map(len, rows)), MIN_TOKEN_LIST_WIDTH)
    return [row + [0] * (width - len(row)) for row in rows]


def _add(logits: Tensor, token_ids: Tensor, values: Tensor) -> None:
    """Adds values [B, N or 1, W] to the logits of tokens [B, W]."""
    index = token_ids[:, None].expand(-1, logits.shape[1], -1)
    logits.scatter_add_(2, index, values.to(logits.dtype).expand_as(index))
