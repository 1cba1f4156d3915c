"""Builds a draft tree from matches: places in some text that end with the same tokens as the request does.

At a node of depth d, each match whose continuation passes through that node votes for its own next token:

    vote(match) = match.weight * (match.length + d) ** LENGTH_EXPONENT
    P(token is accepted | its parent was) = sum of the votes for the token / (miss_weight + sum of all votes)

`miss_weight` is the vote for a token that no match predicts. So a single match of m tokens continues for one more with
odds of m ** LENGTH_EXPONENT to `miss_weight`. A node's score is the sum of the logs of P along its path.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from decode.core.prediction import LENGTH_EXPONENT, MISS_WEIGHT
from decode.drafters.host import Branch, Draft

MAX_MATCH_LENGTH = 32  # A longer match predicts no better.


class Match(NamedTuple):
    continuation: Sequence[int]
    length: int  # how many tokens before the continuation equal the request's last tokens
    weight: float = 1.0


def continuation(text: list[int], start: int, depth: int, loops: bool) -> list[int]:
    """Returns up to `depth` tokens of `text` from `start`.

    Set `loops` if `text` is the request's own. A copy that reaches its end then repeats, as the text would.
    """
    copied = text[start : start + depth]
    return (copied * depth)[:depth] if loops else copied


def vote(matches: Sequence[Match], max_nodes: int, miss_weight: float = MISS_WEIGHT) -> Draft:
    """Returns the `max_nodes` likeliest branches, which it finds by best-first search."""
    draft: Draft = {}
    # The heap holds each candidate's negative logprob, its branch, and the matches that pass through it.
    candidates: list[tuple[float, Branch, Sequence[Match]]] = []
    neg_logprob = 0.0
    branch: Branch = ()
    while len(draft) < max_nodes:
        depth = len(branch)
        matches_by_token = defaultdict(list)
        for match in matches:
            if depth < len(match.continuation):
                matches_by_token[match.continuation[depth]].append(match)
        votes = {
            token: sum(match.weight * (match.length + depth) ** LENGTH_EXPONENT for match in voters)
            for token, voters in matches_by_token.items()
        }
        total = miss_weight + sum(votes.values())
        for token, voters in matches_by_token.items():
            heappush(candidates, (neg_logprob + math.log(total / votes[token]), (*branch, token), voters))
        if not candidates:
            break
        neg_logprob, branch, matches = heappop(candidates)
        draft[branch] = -neg_logprob
    return draft
