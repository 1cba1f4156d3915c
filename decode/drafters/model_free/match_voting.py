"""Makes a draft of what followed the places where a text ended as the request's does now."""

import math
from collections import defaultdict
from collections.abc import Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from decode.drafters.host import Branch, Draft

# A lone match of m tokens goes on for one more with odds of m ** GROWTH to DOUBT. Fitted to SmolLM2's greedy replies.
GROWTH, DOUBT = 1.25, 4.0
MAX_MATCH_LENGTH = 32  # a longer one is no surer


class Match(NamedTuple):
    continuation: Sequence[int]
    length: int  # how many tokens before the continuation agree with the end of the request's text
    weight: float = 1.0


def continuation(text: list[int], start: int, depth: int, loops: bool) -> list[int]:
    """A copy that reaches the end of the request's own text `loops`: it goes on into itself."""
    copied = text[start : start + depth]
    return (copied * depth)[:depth] if loops else copied


def vote(matches: Sequence[Match], nodes: int, doubt: float = DOUBT) -> Draft:
    """The likeliest branches. At each node, the matches that got there vote by their length, and `doubt` abstains."""
    draft: Draft = {}
    candidates: list[tuple[float, Branch, Sequence[Match]]] = []
    cost, branch = 0.0, Branch()
    while len(draft) < nodes:
        depth, sides = len(branch), defaultdict(list)
        for match in matches:
            if depth < len(match.continuation):
                sides[match.continuation[depth]].append(match)
        votes = {token: sum(m.weight * (m.length + depth) ** GROWTH for m in side) for token, side in sides.items()}
        total = doubt + sum(votes.values())
        for token, side in sides.items():
            heappush(candidates, (cost + math.log(total / votes[token]), (*branch, token), side))
        if not candidates:
            break
        cost, branch, matches = heappop(candidates)
        draft[branch] = -cost
    return draft
