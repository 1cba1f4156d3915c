"""Drafts what followed the text's last few tokens where they occurred before: prompt lookup."""

from collections import deque
from dataclasses import dataclass

from decode.core.request import Request
from decode.drafters.base import DecodingConfig, Drafter
from decode.drafters.host import Draft, HostDrafter
from decode.drafters.model_free.match_voting import MAX_MATCH_LENGTH, Match, continuation, vote
from heads import TargetSpec
from spec_common.errors import require_positive

Place = tuple[list[int], int]  # a text, and the position after an occurrence in it

MAX_PLACES = 8  # of one n-gram: with these weights, further ones would decide nothing
PREFERENCE = 0.4  # the weight of a place against that of the one before it
PUBLIC_NGRAMS = 2**18  # a public pool holds the latest one to two times as many occurrences


class Pool:
    """For each n-gram, the places where it occurred, the preferred one first."""

    def __init__(self, kept: int, oldest: bool, capacity: int | None = None) -> None:
        self.kept, self.oldest, self.capacity, self.added = kept, oldest, capacity, 0
        # It forgets a generation at a time. Evicting n-grams singly would let the common ones pin old texts.
        self.generations: deque[dict[tuple[int, ...], tuple[Place, ...]]] = deque([{}], maxlen=2)

    def add(self, ngram: tuple[int, ...], place: Place) -> None:
        if self.added == self.capacity:
            self.generations.append({})
            self.added = 0
        latest = self.generations[-1]
        latest[ngram] = self._join(latest.get(ngram, ()), (place,))
        self.added += 1

    def find(self, ngram: tuple[int, ...]) -> tuple[Place, ...]:
        places: tuple[Place, ...] = ()
        for generation in self.generations:
            places = self._join(places, generation.get(ngram, ()))
        return places

    def _join(self, older: tuple[Place, ...], newer: tuple[Place, ...]) -> tuple[Place, ...]:
        return (older + newer if self.oldest else newer + older)[: self.kept]


@dataclass
class Reader:
    pool: Pool
    position: int = 1  # the n-grams that end before it are in the pool


class NGramDrafter(HostDrafter[Reader]):
    def __init__(
        self, depth: int, max_ngram: int, *, keep_all: bool = True, oldest: bool = False, public: bool = False
    ) -> None:
        super().__init__(depth, depth)
        self.max_ngram, self.kept, self.oldest = max_ngram, MAX_PLACES if keep_all else 1, oldest
        self.public_pool = Pool(self.kept, oldest, PUBLIC_NGRAMS) if public else None

    def start(self, request: Request) -> Reader:
        return Reader(self.public_pool or Pool(self.kept, self.oldest))

    def draft(self, request: Request, state: Reader) -> Draft:
        tokens, depth = request.tokens, self.shape.depth
        self._read(tokens, state)
        found = (state.pool.find(tuple(tokens[-size:])) for size in range(min(self.max_ngram, len(tokens)), 0, -1))
        matches = [
            Match(continuation(text, end, depth, loops=text is tokens), _agreement(text, end, tokens), PREFERENCE**rank)
            for rank, (text, end) in enumerate(next(filter(None, found), ()))
        ]
        return vote(matches, depth)

    def release(self, request: Request) -> None:
        if self.public_pool and request in self.states:  # the end of the reply, which no step has read
            self._read(request.tokens, self.states[request])
        super().release(request)

    def _read(self, tokens: list[int], reader: Reader) -> None:
        for end in range(reader.position, len(tokens)):
            place = (tokens, end)
            for start in range(max(0, end - self.max_ngram), end):
                reader.pool.add(tuple(tokens[start:end]), place)
        reader.position = len(tokens)


def _agreement(text: list[int], end: int, tokens: list[int]) -> int:
    """How many tokens before `end` equal the last of `tokens`."""
    most = min(end, len(tokens), MAX_MATCH_LENGTH)
    return next((size for size in range(most) if text[end - size - 1] != tokens[-size - 1]), most)


@dataclass(kw_only=True)
class NGramDecodingConfig(DecodingConfig):
    """The three flags have TensorRT-LLM's defaults."""

    max_draft_len: int = 10
    max_matching_ngram_size: int = 4
    is_keep_all: bool = True  # whether an n-gram's other occurrences are kept too, and may branch the draft
    is_use_oldest: bool = True  # whether its oldest occurrence is preferred, or its newest
    is_public_pool: bool = True  # whether requests draft from each other's text, which shows in their timing

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_draft_len", "max_matching_ngram_size")

    def build(self, target: TargetSpec) -> Drafter:
        return NGramDrafter(
            self.max_draft_len,
            self.max_matching_ngram_size,
            keep_all=self.is_keep_all,
            oldest=self.is_use_oldest,
            public=self.is_public_pool,
        )
