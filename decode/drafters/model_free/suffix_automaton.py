"""Drafts what followed the longest earlier occurrence of the text's end, however long it is: SAM decoding."""

from dataclasses import dataclass

from decode.core.request import Request
from decode.drafters.base import DecodingConfig, Drafter
from decode.drafters.host import Draft, HostDrafter
from decode.drafters.model_free.match_voting import MAX_MATCH_LENGTH, Match, continuation, vote
from heads import TargetSpec
from spec_common.errors import require_positive

DRAFTED_PER_MATCHED = 4  # beyond this, the tokens after a short match are not worth their place in the pass


class SuffixAutomaton:
    """Takes a token in amortised constant time. A state is the substrings that end at the same places."""

    def __init__(self) -> None:
        # For each state. State 0 is the empty string.
        self.edges: list[dict[int, int]] = [{}]
        self.links = [-1]  # to the state of the longest suffix that ends at more places
        self.lengths = [0]  # of its longest substring
        self.ends = [0]  # the position after its first occurrence
        self.whole = 0  # the state of the whole text

    def __len__(self) -> int:
        return self.lengths[self.whole]

    def append(self, token: int) -> None:
        state, size = self.whole, len(self) + 1
        self.whole = self._add({}, 0, size, size)
        while state >= 0 and token not in self.edges[state]:
            self.edges[state][token] = self.whole
            state = self.links[state]
        if state >= 0:
            self.links[self.whole] = self._split(state, token)

    def longest_repeat(self) -> tuple[int, int]:
        """Of the longest suffix that occurred before: the position after its first occurrence, and its length."""
        state = self.links[self.whole]
        return self.ends[state], self.lengths[state]

    def _split(self, state: int, token: int) -> int:
        """The state whose longest substring is that of `state` and then `token`. It is made if there is none."""
        longer, length = self.edges[state][token], self.lengths[state] + 1
        if self.lengths[longer] == length:
            return longer
        shorter = self._add(self.edges[longer].copy(), self.links[longer], length, self.ends[longer])
        self.links[longer] = shorter
        while state >= 0 and self.edges[state][token] == longer:
            self.edges[state][token] = shorter
            state = self.links[state]
        return shorter

    def _add(self, edges: dict[int, int], link: int, length: int, end: int) -> int:
        self.edges.append(edges)
        self.links.append(link)
        self.lengths.append(length)
        self.ends.append(end)
        return len(self.edges) - 1


class SuffixAutomatonDrafter(HostDrafter[SuffixAutomaton]):
    def start(self, request: Request) -> SuffixAutomaton:
        return SuffixAutomaton()

    def draft(self, request: Request, state: SuffixAutomaton) -> Draft:
        for token in request.tokens[len(state) :]:
            state.append(token)
        end, length = state.longest_repeat()
        depth = min(self.shape.depth, DRAFTED_PER_MATCHED * length)
        return vote([Match(continuation(request.tokens, end, depth, loops=True), min(length, MAX_MATCH_LENGTH))], depth)


@dataclass(kw_only=True)
class SuffixAutomatonDecodingConfig(DecodingConfig):
    max_draft_len: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_draft_len")

    def build(self, target: TargetSpec) -> Drafter:
        return SuffixAutomatonDrafter(self.max_draft_len, self.max_draft_len)
