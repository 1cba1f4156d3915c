"""Drafts by SAM decoding: it copies what followed the longest suffix of the request that occurred earlier in it.

For a suffix of m tokens it drafts a chain of min(max_draft_len, DRAFTED_PER_MATCHED * m) tokens. The chain is scored as
a single match (see match_voting.py) of length min(m, MAX_MATCH_LENGTH).
"""

from decode.core.request import Request
from decode.drafters.base import DecodingConfig, Drafter
from decode.drafters.host import Draft, HostDrafter
from decode.drafters.model_free.match_voting import MAX_MATCH_LENGTH, Match, continuation, vote
from heads import TargetSpec
from spec_common.typed_config import Positive, config

DRAFTED_PER_MATCHED = 4  # Further tokens after a short match are too unlikely to be worth verifying.


class SuffixAutomaton:
    """Indexes all substrings of a text, in amortised constant time for each appended token.

    A state stands for the substrings that end at the same set of positions.
    """

    def __init__(self) -> None:
        # Each list has one entry for each state. State 0 is the empty string.
        self.edges: list[dict[int, int]] = [{}]
        self.links = [-1]  # the state of the longest suffix that ends at more positions
        self.lengths = [0]  # the length of its longest substring
        self.ends = [0]  # the position after its first occurrence
        self.last_state = 0  # the state of the whole text

    def __len__(self) -> int:
        return self.lengths[self.last_state]

    def append(self, token: int) -> None:
        state = self.last_state
        size = len(self) + 1
        self.last_state = self._add_state(edges={}, link=0, length=size, end=size)
        while state >= 0 and token not in self.edges[state]:
            self.edges[state][token] = self.last_state
            state = self.links[state]
        if state >= 0:
            self.links[self.last_state] = self._split(state, token)

    def longest_repeat(self) -> tuple[int, int]:
        """Finds the longest suffix that occurred before. Returns the end of its first occurrence, and its length."""
        state = self.links[self.last_state]
        return self.ends[state], self.lengths[state]

    def _split(self, state: int, token: int) -> int:
        """Returns the state whose longest substring is that of `state` plus `token`, and creates it if necessary."""
        longer = self.edges[state][token]
        length = self.lengths[state] + 1
        if self.lengths[longer] == length:
            return longer
        shorter = self._add_state(self.edges[longer].copy(), self.links[longer], length, self.ends[longer])
        self.links[longer] = shorter
        while state >= 0 and self.edges[state][token] == longer:
            self.edges[state][token] = shorter
            state = self.links[state]
        return shorter

    def _add_state(self, edges: dict[int, int], link: int, length: int, end: int) -> int:
        self.edges.append(edges)
        self.links.append(link)
        self.lengths.append(length)
        self.ends.append(end)
        return len(self.edges) - 1


class SuffixAutomatonDrafter(HostDrafter[SuffixAutomaton]):
    label = "suffix"

    def start(self, request: Request) -> SuffixAutomaton:
        return SuffixAutomaton()

    def draft(self, request: Request, state: SuffixAutomaton) -> Draft:
        for token in request.tokens[len(state) :]:
            state.append(token)
        end, length = state.longest_repeat()
        depth = min(self.shape.depth, DRAFTED_PER_MATCHED * length)
        following = continuation(request.tokens, end, depth, loops=True)
        return vote([Match(following, min(length, MAX_MATCH_LENGTH))], depth)


@config(kw_only=True)
class SuffixAutomatonDecodingConfig(DecodingConfig):
    """Configures drafting with a suffix automaton."""

    max_draft_len: Positive[int] = 16

    def build(self, target: TargetSpec) -> Drafter:
        return SuffixAutomatonDrafter(self.max_draft_len, self.max_draft_len)
