"""The base of drafters that work on the host, which already has the tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, TypeVar

import torch

from decode.batch import Batch
from decode.core.request import Request
from decode.core.staging import Staged, Stager
from decode.core.tree import Tree, TreeShape
from decode.drafters.base import Drafter
from spec_kernels.inference.tree.tree_ops import PADDING

Branch = tuple[int, ...]  # the tokens from below the root down to a node
# The log chance that each branch is accepted. A branch comes after its parent, and never outscores it.
Draft = dict[Branch, float]
State = TypeVar("State")


class HostDrafter(Drafter, ABC, Generic[State]):
    needs_tokens = True

    def __init__(self, depth: int, tokens: int) -> None:
        self.shape = TreeShape(depth, 1, tokens)
        self.size = self.num_lookahead_slots = tokens + 1
        # Not by row: a request that is pre-empted keeps its tokens, and so its state.
        self.states: dict[Request, State] = {}

    @abstractmethod
    def start(self, request: Request) -> State:
        """What to keep for a request until it ends."""

    @abstractmethod
    def draft(self, request: Request, state: State) -> Draft:
        """The request may have gained any number of tokens since the last call, for drafting can pause."""

    def state(self, request: Request) -> State:
        if request not in self.states:
            self.states[request] = self.start(request)
        return self.states[request]

    def prepare_inputs(self, batch: Batch, stager: Stager) -> Staged:
        """Drafts for every request, and stages the drafts as one `Tree`."""
        rows = []
        for request in batch.requests:
            draft = self.draft(request, self.state(request))
            rows.append(_nodes(request, draft, batch.draft_size))
        rows += [[(0, 0, 0, 0.0)]] * batch.num_pad_rows
        if batch.for_graph:
            width = min(self.size, batch.draft_size)
            max_depth = min(self.shape.depth, batch.draft_size - 1)
        else:  # The tree is no wider than it must be, since the target pays for padding as for any node.
            width = max(map(len, rows))
            max_depth = max(depth for row in rows for _, _, depth, _ in row)
        rows = [row + [(0, 0, 1, PADDING)] * (width - len(row)) for row in rows]
        tokens, parents, depths = stager.send([[[node[field] for node in row] for row in rows] for field in range(3)])
        cum_logprobs = stager.send([[node[3] for node in row] for row in rows], torch.float32)
        return Staged(Tree(tokens, parents, depths, cum_logprobs, max_depth), graph_key=max_depth)

    def capturable(self, requests: Sequence[Request]) -> bool:
        return True

    def propose(self, batch: Batch) -> Tree:
        # A step runs a second time to be captured. This copy keeps it from finding the first run's cached properties.
        return replace(batch.draft_inputs.value)

    def release(self, request: Request) -> None:
        self.states.pop(request, None)


def _nodes(request: Request, draft: Draft, size: int) -> list[tuple[int, int, int, float]]:
    """The token, parent, depth and score of the root and of the likeliest branches that the reply has room for."""
    room = request.max_length - len(request.tokens)
    kept = sorted((branch for branch in draft if len(branch) < room), key=lambda branch: -draft[branch])[: size - 1]
    places = {branch: place for place, branch in enumerate([(), *kept])}
    return [(request.tokens[-1], 0, 0, 0.0), *((b[-1], places[b[:-1]], len(b), draft[b]) for b in kept)]
