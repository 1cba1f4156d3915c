"""Applies a request's bias, penalties and `min_tokens` to the target's logits, at each node for that node's own path.

Only the logits of the tokens concerned are touched. A processor is plain data, which is made on the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from decode.core.packing import Packing
from decode.core.request import Request
from decode.core.staging import int_table
from decode.core.tree import Tree


@dataclass(frozen=True)
class ScoredNodes:
    """Says which node each row of the target's logits [R, V] follows."""

    tree: Tree
    packing: Packing
    context_lens: Tensor  # [B]: the position of each root
    # [B, any], padded with -1: with overlap, the tokens that the step before emitted, which the host had not yet read
    unread_tokens: Tensor | None = None

    @property
    def positions(self) -> Tensor:
        """Returns [B, N]: the position of the token after each node."""
        return self.context_lens[:, None] + self.tree.depths + 1

    def new_tokens(self) -> Tensor:
        """Returns [R, any], padded with -1: the tokens up to each row that `Request.tokens` did not have."""
        on_path = self.packing.pack(self.tree.ancestors)[:, 1:]
        drafted = torch.where(on_path, self.packing.repeat(self.tree.tokens)[:, 1:], -1)
        if self.unread_tokens is None:
            return drafted
        return torch.cat([self.packing.repeat(self.unread_tokens), drafted], dim=1)


class LogitsProcessor(Protocol):
    def apply(self, logits: Tensor, nodes: ScoredNodes) -> None:
        """Changes the logits [R, V] in place."""


@dataclass(frozen=True)
class LogitBias:
    """Adds each request's `logit_bias`."""

    token_ids: Tensor  # [B, W]
    values: Tensor  # [B, W], padded with 0

    @classmethod
    def of(cls, requests: Sequence[Request]) -> "LogitBias":
        biases = [request.params.logit_bias or {} for request in requests]
        token_ids = int_table([list(bias) for bias in biases])
        values = [[*bias.values(), *[0.0] * (token_ids.shape[1] - len(bias))] for bias in biases]
        return cls(token_ids, torch.tensor(values, dtype=torch.float32))

    def apply(self, logits: Tensor, nodes: ScoredNodes) -> None:
        repeat = nodes.packing.repeat
        logits.scatter_add_(1, repeat(self.token_ids), repeat(self.values).to(logits.dtype))


@dataclass(frozen=True)
class RepetitionPenalties:
    """Applies the repetition, presence and frequency penalties.

    The repetition penalty scales the logit of a token that occurs in the prompt or the reply. Then, for a token that
    the reply holds `count` times: logit -= presence * (count > 0) + frequency * count.
    """

    strengths: Tensor  # [B, 3]: the three penalties
    token_ids: Tensor  # [B, W] int32: the distinct tokens of each text, padded with 0
    marks: Tensor  # [B, W] int32: 1 plus each one's count in the reply, and 0 for the padding

    @classmethod
    def of(cls, requests: Sequence[Request]) -> "RepetitionPenalties":
        all_params = [request.params for request in requests]
        strengths = [
            (params.repetition_penalty or 1, params.presence_penalty or 0, params.frequency_penalty or 0)
            for params in all_params
        ]
        by_row = {row: request.token_counts() for row, request in enumerate(requests) if request.params.penalizes}
        longest = max(len(token_counts.token_ids) for token_counts in by_row.values())
        table = torch.zeros(2, len(requests), longest, dtype=torch.int32)
        token_ids, marks = table.numpy()
        for row, token_counts in by_row.items():
            width = len(token_counts.token_ids)
            token_ids[row, :width] = token_counts.token_ids
            marks[row, :width] = token_counts.reply_counts
            marks[row, :width] += 1
        return cls(torch.tensor(strengths, dtype=torch.float32), *table)

    def apply(self, logits: Tensor, nodes: ScoredNodes) -> None:
        packing = nodes.packing
        known_ids = self.token_ids.long()
        marks_by_token = self.marks.new_zeros(len(known_ids), logits.shape[1]).scatter_add_(1, known_ids, self.marks)
        repetition, presence, frequency = packing.repeat(self.strengths).T[:, :, None]

        def penalized(token_ids: Tensor, new_counts: Tensor | int) -> Tensor:
            marks = marks_by_token[packing.owners[:, None], token_ids]
            counts = (marks - 1).clamp(min=0) + new_counts
            values = logits.gather(1, token_ids)
            scaled = torch.where(values < 0, values * repetition, values / repetition)
            values = torch.where(marks + new_counts > 0, scaled, values)
            return values - presence * (counts > 0) - frequency * counts

        # The padding stands for token 0, which then gets its true value. So does every token that is listed twice.
        new_tokens = nodes.new_tokens()
        new_ids = new_tokens.clamp(min=0)
        new_values = penalized(new_ids, (new_ids[:, :, None] == new_tokens[:, None]).sum(2))
        known_ids = packing.repeat(known_ids)
        logits.scatter_(1, known_ids, penalized(known_ids, 0))
        logits.scatter_(1, new_ids, new_values)


@dataclass(frozen=True)
class MinTokens:
    """Bans a request's stop tokens until its reply has `min_tokens` tokens."""

    token_ids: Tensor  # [B, W]
    min_positions: Tensor  # [B, W]: the first position at which each stop token is allowed; 0 for the padding

    @classmethod
    def of(cls, requests: Sequence[Request]) -> "MinTokens":
        min_positions = [[request.min_length] * len(request.stop_ids) for request in requests]
        return cls(int_table([list(request.stop_ids) for request in requests]), int_table(min_positions))

    def apply(self, logits: Tensor, nodes: ScoredNodes) -> None:
        packing = nodes.packing
        vocab_size = logits.shape[1]
        token_ids = packing.repeat(self.token_ids)
        too_early = packing.pack(nodes.positions)[:, None] < packing.repeat(self.min_positions)
        # A model's config may name an EOS id that it has no logit for.
        penalties = torch.where(too_early & (token_ids < vocab_size), -torch.inf, 0.0)
        logits.scatter_add_(1, token_ids.clamp(0, vocab_size - 1), penalties.to(logits.dtype))


def build_logits_processors(requests: Sequence[Request]) -> list[LogitsProcessor]:
    """Returns the processors that any of the requests needs, in the order in which they apply."""
    processors: list[LogitsProcessor] = []
    if any(request.params.logit_bias for request in requests):
        processors.append(LogitBias.of(requests))
    if any(request.params.penalizes for request in requests):
        processors.append(RepetitionPenalties.of(requests))
    if any(len(request.tokens) < request.min_length for request in requests):
        processors.append(MinTokens.of(requests))
    return processors
