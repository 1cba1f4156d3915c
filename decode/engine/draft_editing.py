"""Rewrites one request's draft with what the request itself knows: its grammar, and its caller's prediction."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from decode.core.tree import MAX_DEPTH
from decode.grammar.matcher import Branch, GrammarMatcher

FORCED_PROBABILITY = 0.8  # that forced characters get their usual token, where a longer one is allowed too
MIN_ALLOWED_SHARE = 0.1  # A drafter that expected almost only forbidden tokens knows little of the others.

# This maps a branch to its children's tokens, and each of those to its probability if the branch is accepted.
Children = dict[Branch, dict[int, float]]


class Node(NamedTuple):
    branch: Branch
    parent: int
    probability: float


@dataclass(frozen=True)
class DraftLimits:
    max_nodes: int  # with the root
    max_depth: int
    min_probability: float  # for the drafter's nodes
    min_added_probability: float  # for the others


class TreeRow(NamedTuple):
    """Holds one request's part of a `Tree`, as lists."""

    tokens: list[int]
    parents: list[int]
    depths: list[int]
    cum_logprobs: list[float]

    @classmethod
    def of(cls, root: int, nodes: Sequence[Node]) -> "TreeRow":
        return cls(
            [node.branch[-1] if node.branch else root for node in nodes],
            [node.parent for node in nodes],
            [len(node.branch) for node in nodes],
            [math.log(max(node.probability, math.ulp(0.0))) for node in nodes],  # Only padding may have -inf.
        )

    def children(self) -> Children:
        tokens, parents, _, cum_logprobs = self
        children: Children = defaultdict(dict)
        branches: dict[int, Branch] = {0: ()}
        for node in range(1, len(tokens)):
            parent = parents[node]
            if cum_logprobs[node] > -math.inf and parent in branches:
                branches[node] = (*branches[parent], tokens[node])
                probability = math.exp(min(0.0, cum_logprobs[node] - cum_logprobs[parent]))
                children[branches[parent]].setdefault(tokens[node], probability)
        return children


def edit_draft(
    drafted: Children,
    predicted: Sequence[tuple[int, float]],
    matcher: GrammarMatcher | None,
    stop_ids: Collection[int],
    limits: DraftLimits,
) -> list[Node]:
    """Returns the likeliest nodes, in descending order, of the drafter's tree, the prediction and the forced tokens.

    No node is forbidden. None is a stop token either, which the target gives as the bonus token without a row.
    """
    predicted_tokens = tuple(token for token, _ in predicted)
    max_depth = min(limits.max_depth, MAX_DEPTH)
    nodes: list[Node] = []
    arrival = count(1)  # It breaks ties, so that the order depends on nothing else.
    candidates = [(-1.0, 0, Node((), 0, 1.0))]
    while candidates and len(nodes) < limits.max_nodes:
        node = heappop(candidates)[2]
        nodes.append(node)
        branch = node.branch
        depth = len(branch)
        if depth >= max_depth:
            continue
        own = drafted.get(branch, {})
        children = dict(own)
        if depth < len(predicted) and branch == predicted_tokens[:depth]:
            _offer(children, *predicted[depth])
        if matcher:
            children = _within_grammar(children, matcher, branch)
        for token, share in children.items():
            probability = node.probability * share
            min_probability = limits.min_probability if token in own else limits.min_added_probability
            if probability >= min_probability and token not in stop_ids:
                heappush(candidates, (-probability, next(arrival), Node((*branch, token), len(nodes) - 1, probability)))
    return nodes


def _within_grammar(children: dict[int, float], matcher: GrammarMatcher, branch: Branch) -> dict[int, float]:
    """Gives the probability of the forbidden children to the others, and adds the token that the grammar forces."""
    next_tokens = matcher.after(branch)
    allowed = {token: share for token, share in children.items() if next_tokens.allows(token)}
    if len(allowed) < len(children):
        allowed_share = sum(allowed.values())
        total = max(1 - sum(children.values()) + allowed_share, allowed_share, MIN_ALLOWED_SHARE)
        allowed = {token: share / total for token, share in allowed.items()}
    if next_tokens.forced is not None and next_tokens.allows(next_tokens.forced):
        _offer(allowed, next_tokens.forced, 1.0 if next_tokens.is_certain else FORCED_PROBABILITY)
    return allowed


def _offer(children: dict[int, float], token: int, probability: float) -> None:
    """Adds a guess that is right with this probability. Where it is wrong, the earlier guesses have their chance."""
    for other in children:
        children[other] *= 1 - probability
    children[token] = min(1.0, children.get(token, 0.0) + probability)
