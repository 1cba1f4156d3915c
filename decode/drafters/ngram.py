"""Drafts what followed the last time that the text ended as it does now."""

import math
from dataclasses import dataclass, field

import torch

from decode.batch import Batch, padded
from decode.drafters.base import DecodingConfig, Drafter
from decode.request import Request
from decode.tree import PADDING, Tree, TreeShape
from heads import TargetSpec
from heads.errors import require_positive

# A match of m tokens goes on for one more with a chance of about m / (m + DOUBT).
DOUBT = 2.5


@dataclass
class Index:
    """For each n-gram of a request's tokens, the position after its latest occurrence."""

    request: Request
    followers: dict[tuple[int, ...], int] = field(default_factory=dict)
    indexed: int = 1


class NGramDrafter(Drafter):
    """Works on the host, which already has the tokens, at a bounded cost for each."""

    needs_tokens = True

    def __init__(self, depth: int, max_ngram: int) -> None:
        self.depth, self.max_ngram = depth, max_ngram
        self.size = self.scratch = depth + 1
        self.indexes: dict[int, Index] = {}

    def stage(self, batch: Batch) -> None:
        chains, scores = zip(*map(self._draft, batch.requests), strict=True)
        device = batch.roots.device
        self.staged = Tree.chain(padded(chains, self.size, 0, device), torch.tensor(scores, device=device))

    def propose(self, batch: Batch) -> Tree:
        return self.staged

    def _draft(self, request: Request) -> tuple[list[int], list[float]]:
        tokens, (source, matched) = request.tokens, self._longest_match(request)
        chain, scores = [tokens[-1]], [0.0]
        if not matched:
            return chain, scores + [PADDING] * self.depth
        for step in range(self.depth):
            # A copy that reaches the end of the text goes on into itself, as a loop does.
            chain.append(tokens[source + step % (len(tokens) - source)])
            scores.append(scores[-1] - math.log1p(DOUBT / (matched + step)))
        return chain, scores

    def _longest_match(self, request: Request) -> tuple[int, int]:
        """Where the continuation begins, and how many tokens before it match the end of the text."""
        index, tokens = self.indexes.get(request.row), request.tokens
        if index is None or index.request is not request:
            index = self.indexes[request.row] = Index(request)
        for end in range(index.indexed, len(tokens)):
            for start in range(max(0, end - self.max_ngram), end):
                index.followers[tuple(tokens[start:end])] = end
        index.indexed = len(tokens)
        for size in range(min(self.max_ngram, len(tokens)), 0, -1):
            if source := index.followers.get(tuple(tokens[-size:])):
                while size < min(source, 32) and tokens[source - size - 1] == tokens[-size - 1]:
                    size += 1
                return source, size
        return 0, 0


@dataclass(kw_only=True)
class NGramDecodingConfig(DecodingConfig):
    max_draft_len: int = 10
    max_matching_ngram_size: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_draft_len", "max_matching_ngram_size")

    def build(self, target: TargetSpec) -> Drafter:
        chain = TreeShape(self.max_draft_len, 1, self.max_draft_len)
        return NGramDrafter(chain.depth, self.max_matching_ngram_size)
