"""Drafts by prompt lookup: it copies what followed earlier occurrences of the request's last few tokens.

It finds the longest n-gram at the end of the request that has occurred before. Each stored occurrence then votes
(see match_voting.py) with

    length = how many tokens before it equal the request's last tokens, up to MAX_MATCH_LENGTH
    weight = RANK_DECAY ** rank, where the preferred occurrence (the oldest or the newest) has rank 0
"""

from collections import deque
from dataclasses import dataclass

from pydantic import SkipValidation

from decode.core.request import Request
from decode.drafters.base import DecodingConfig, Drafter
from decode.drafters.host import Draft, HostDrafter
from decode.drafters.model_free.match_voting import MAX_MATCH_LENGTH, Match, continuation, vote
from heads import TargetSpec
from spec_common.typed_config import Positive, config

Occurrence = tuple[list[int], int]  # a text, and the position in it just after the n-gram

RANK_DECAY = 0.4
MAX_OCCURRENCES = 8  # This many are stored for each n-gram. Further ones would weigh too little to matter.
PUBLIC_NGRAMS = 2**18  # A public pool holds the latest occurrences: between this many and twice as many.


class NGramPool:
    """Maps each n-gram to its occurrences, the preferred one first."""

    def __init__(self, max_occurrences: int, prefer_oldest: bool, capacity: int | None = None) -> None:
        self.max_occurrences = max_occurrences
        self.prefer_oldest = prefer_oldest
        self.capacity = capacity  # of one generation
        self.num_added = 0  # to the latest generation
        # A whole generation is evicted at once. With eviction by n-gram, the common ones would keep old texts alive.
        self.generations: deque[dict[tuple[int, ...], tuple[Occurrence, ...]]] = deque([{}], maxlen=2)

    def add(self, ngram: tuple[int, ...], occurrence: Occurrence) -> None:
        if self.num_added == self.capacity:
            self.generations.append({})
            self.num_added = 0
        latest = self.generations[-1]
        latest[ngram] = self._join(latest.get(ngram, ()), (occurrence,))
        self.num_added += 1

    def find(self, ngram: tuple[int, ...]) -> tuple[Occurrence, ...]:
        occurrences: tuple[Occurrence, ...] = ()
        for generation in self.generations:
            occurrences = self._join(occurrences, generation.get(ngram, ()))
        return occurrences

    def _join(self, older: tuple[Occurrence, ...], newer: tuple[Occurrence, ...]) -> tuple[Occurrence, ...]:
        joined = older + newer if self.prefer_oldest else newer + older
        return joined[: self.max_occurrences]


@dataclass
class NGramState:
    """Holds the pool that a request uses, and how much of the request is in it."""

    pool: NGramPool
    position: int = 1  # The request's n-grams that end before this position are in the pool.


class NGramDrafter(HostDrafter[NGramState]):
    label = "ngram"

    def __init__(
        self, depth: int, max_ngram: int, *, keep_all: bool = True, oldest: bool = False, public: bool = False
    ) -> None:
        super().__init__(depth, depth)
        self.max_ngram = max_ngram
        self.max_occurrences = MAX_OCCURRENCES if keep_all else 1
        self.prefer_oldest = oldest
        self.public_pool = NGramPool(self.max_occurrences, oldest, PUBLIC_NGRAMS) if public else None

    def start(self, request: Request) -> NGramState:
        return NGramState(self.public_pool or NGramPool(self.max_occurrences, self.prefer_oldest))

    def draft(self, request: Request, state: NGramState) -> Draft:
        tokens = request.tokens
        depth = self.shape.depth
        self._add_new_ngrams(tokens, state)
        matches = []
        for rank, (text, end) in enumerate(self._find_longest_ngram(tokens, state.pool)):
            following = continuation(text, end, depth, loops=text is tokens)
            matches.append(Match(following, _match_length(text, end, tokens), RANK_DECAY**rank))
        return vote(matches, depth)

    def release(self, request: Request) -> None:
        if self.public_pool and request in self.states:  # No draft has added the last step's tokens to the pool.
            self._add_new_ngrams(request.tokens, self.states[request])
        super().release(request)

    def _add_new_ngrams(self, tokens: list[int], state: NGramState) -> None:
        for end in range(state.position, len(tokens)):
            occurrence = (tokens, end)
            for start in range(max(0, end - self.max_ngram), end):
                state.pool.add(tuple(tokens[start:end]), occurrence)
        state.position = len(tokens)

    def _find_longest_ngram(self, tokens: list[int], pool: NGramPool) -> tuple[Occurrence, ...]:
        """Returns the occurrences of the longest suffix of `tokens` that is in the pool."""
        for size in range(min(self.max_ngram, len(tokens)), 0, -1):
            if occurrences := pool.find(tuple(tokens[-size:])):
                return occurrences
        return ()


def _match_length(text: list[int], end: int, tokens: list[int]) -> int:
    """Returns the length of the common suffix of `text[:end]` and `tokens`, up to MAX_MATCH_LENGTH."""
    max_length = min(end, len(tokens), MAX_MATCH_LENGTH)
    for length in range(max_length):
        if text[end - length - 1] != tokens[-length - 1]:
            return length
    return max_length


@config(kw_only=True)
class NGramDecodingConfig(DecodingConfig):
    """Configures prompt lookup. The three flags have TensorRT-LLM's defaults."""

    max_draft_len: Positive[int] = 10
    max_matching_ngram_size: Positive[int] = 4
    is_keep_all: SkipValidation[bool] = True  # whether an n-gram's other occurrences vote too, and may branch the draft
    is_use_oldest: SkipValidation[bool] = True  # whether its oldest occurrence is preferred, or its newest
    # If true, requests draft from each other's text, which their timing can reveal.
    is_public_pool: SkipValidation[bool] = True

    def build(self, target: TargetSpec) -> Drafter:
        return NGramDrafter(
            self.max_draft_len,
            self.max_matching_ngram_size,
            keep_all=self.is_keep_all,
            oldest=self.is_use_oldest,
            public=self.is_public_pool,
        )
