"""Defines the base class of drafters that compute their drafts in Python, from the requests' tokens."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import torch

from decode.batch import DraftBatch
from decode.core.request import Request
from decode.core.staging import int_table
from decode.core.tree import Tree, TreeShape
from decode.drafters.base import Drafter, DraftRequests
from spec_kernels.inference.tree.tree_ops import PADDING

Branch = tuple[int, ...]  # the tokens on the path to a node, without the root
# A draft maps each branch to the logprob that it is accepted. A branch comes after its parent, and never outscores it.
Draft = dict[Branch, float]
State = TypeVar("State")
# A node is its token, its parent's index, its depth and its cumulative logprob. Plain tuples are the quickest to make.
Node = tuple[int, int, int, float]
PADDING_ROOT: Node = (0, 0, 0, 0.0)
PADDING_NODE: Node = (0, 0, 1, PADDING)


class HostDrafter(Drafter, ABC, Generic[State]):
    """Turns a `Draft` for each request into a batch of trees. A subclass implements `start` and `draft`."""

    needs_tokens = True
    capturable = True

    def __init__(self, depth: int, tokens: int) -> None:
        self.shape = TreeShape(depth, 1, tokens)
        self.size = self.num_lookahead_slots = tokens + 1
        # States are kept by request and not by row, because a preempted request keeps its tokens but not its row.
        self.states: dict[Request, State] = {}

    @abstractmethod
    def start(self, request: Request) -> State:
        """Returns the state to keep for a request until it ends."""

    @abstractmethod
    def draft(self, request: Request, state: State) -> Draft:
        """Returns a request's draft. It may have gained any number of tokens since the last call."""

    def state(self, request: Request) -> State:
        if request not in self.states:
            self.states[request] = self.start(request)
        return self.states[request]

    def prepare_inputs(self, step: DraftRequests) -> Tree:
        """Drafts for every request, and returns the drafts as one `Tree` on the host."""
        rows = []
        for request in step.requests:
            draft = self.draft(request, self.state(request))
            rows.append(_best_nodes(request, draft, step.draft_size))
        rows += [[PADDING_ROOT]] * (step.batch_size - len(rows))
        if step.for_graph or not step.requests:  # The warm-up has to meet the widest tree.
            width = min(self.size, step.draft_size)
            max_depth = self.shape.depth_for(step.draft_size)
        else:
            width = max(map(len, rows))
            max_depth = max(depth for row in rows for _, _, depth, _ in row)
        rows = [row + [PADDING_NODE] * (width - len(row)) for row in rows]
        columns = [list(zip(*row, strict=True)) for row in rows]  # For each request, this has each field of its nodes.
        tokens, parents, depths = (int_table([fields[index] for fields in columns]) for index in range(3))
        cum_logprobs = torch.tensor([fields[3] for fields in columns], dtype=torch.float32)
        return Tree(tokens, parents, depths, cum_logprobs, max_depth)

    def propose(self, batch: DraftBatch) -> Tree:
        return batch.draft_inputs

    def release(self, request: Request) -> None:
        self.states.pop(request, None)


def _best_nodes(request: Request, draft: Draft, size: int) -> list[Node]:
    """Returns at most `size` nodes: the root, and the likeliest branches that fit in the rest of the reply."""
    remaining_tokens = request.max_length - len(request.tokens)
    branches = [branch for branch in draft if len(branch) < remaining_tokens]
    branches.sort(key=lambda branch: -draft[branch])  # The sort is stable, so a parent stays before its children.
    nodes = [(request.tokens[-1], 0, 0, 0.0)]
    indices: dict[Branch, int] = {(): 0}
    for branch in branches[: size - 1]:
        indices[branch] = len(nodes)
        nodes.append((branch[-1], indices[branch[:-1]], len(branch), draft[branch]))
    return nodes
