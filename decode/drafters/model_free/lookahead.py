"""Drafts by lookahead decoding: the pass that verifies also refines a window of guesses by Jacobi iteration.

Each refined column of the window yields an n-gram. A draft has two kinds of nodes:

- The stored n-grams that start with the request's last token vote (see match_voting.py), each with a length of 1 and
  a weight of AGE_DECAY ** age, where the newest has age 0.
- The window's cells are ordinary nodes, with P(cell is accepted | its parent was) = CELL_PROBABILITY. One that happens
  to be right is accepted like any other.
"""

import math
import random
from collections import defaultdict
from typing import Annotated

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.request import Request
from decode.core.tree import MAX_DEPTH, MAX_NODES, Tree
from decode.drafters.base import DecodingConfig, Drafter, DraftRequests
from decode.drafters.host import Branch, Draft, HostDrafter
from decode.drafters.model_free.match_voting import Match, vote
from decode.sampling.logits_processors import ScoredNodes
from heads import TargetSpec
from spec_common.errors import require
from spec_common.typed_config import Positive, Range, config

CELL_PROBABILITY = 0.04
AGE_DECAY = 0.7
MISS_WEIGHT = 2.5  # It is low because an n-gram is looked up by one token, but often matches more.


class Window:
    """Holds a request's columns of `ngram_size - 1` guesses each, and the n-grams found so far."""

    def __init__(self, prompt: list[int], width: int, ngram_size: int, max_ngrams: int) -> None:
        self.ngram_size = ngram_size
        self.max_ngrams = max_ngrams  # for each first token
        self.num_seen_tokens = 0
        rng = random.Random(0)
        self.columns = [rng.choices(prompt, k=ngram_size - 1) for _ in range(width)]
        # This maps a token to the rest of each n-gram that starts with it, the newest first.
        self.ngrams: defaultdict[int, list[Branch]] = defaultdict(list)

    def branches(self) -> list[Branch]:
        """Returns the path to each column's last cell. It runs through the first cells of the earlier columns."""
        first_cells = [column[0] for column in self.columns]
        # The first cell of the first column is the root, which a branch leaves out.
        return [(*first_cells[:index], *column)[1:] for index, column in enumerate(self.columns)]

    def refine(self, predictions: dict[Branch, int]) -> None:
        """Takes one Jacobi step, given the target's top token after each branch. A pruned column stays as it is."""
        for column, branch in zip(self.columns, self.branches(), strict=True):
            if branch in predictions:
                column.append(predictions[branch])
                self._add_ngram(column)
                del column[0]

    def advance(self, tokens: list[int]) -> None:
        """Stores the request's own new n-grams, and makes its last token the first cell."""
        for end in range(max(self.num_seen_tokens + 1, self.ngram_size), len(tokens) + 1):
            self._add_ngram(tokens[end - self.ngram_size : end])
        self.num_seen_tokens = len(tokens)
        self.columns[0][0] = tokens[-1]

    def _add_ngram(self, ngram: list[int]) -> None:
        first_token = ngram[0]
        newest = tuple(ngram[1:])
        older = [other for other in self.ngrams[first_token] if other != newest]
        self.ngrams[first_token] = [newest, *older][: self.max_ngrams]


class LookaheadDrafter(HostDrafter[Window]):
    label = "lookahead"
    can_replay = False

    def __init__(self, width: int, ngram_size: int, max_ngrams: int) -> None:
        depth = max(width - 1, 1) + ngram_size - 2
        tokens = (width + max_ngrams) * (ngram_size - 1) - 1  # One cell is the root.
        require(
            depth <= MAX_DEPTH and tokens < MAX_NODES,
            f"These lookahead settings give {tokens} draft tokens and a depth of {depth}, but the limits are "
            f"{MAX_NODES - 1} and {MAX_DEPTH}. Lower max_window_size, max_ngram_size or max_verification_set_size.",
        )
        super().__init__(depth, tokens)
        self.width = width
        self.ngram_size = ngram_size
        self.max_ngrams = max_ngrams
        self.drafting: dict[int, Request] = {}  # the requests of the latest step that drafted, by row
        # This holds that step's rows [B], and [B, N, 3]: each node's token, parent and predicted next token.
        self.last_step: tuple[Tensor, Tensor] | None = None

    def start(self, request: Request) -> Window:
        return Window(request.tokens, self.width, self.ngram_size, self.max_ngrams)

    def prepare_inputs(self, step: DraftRequests) -> Tree:
        self._refine_windows()
        self.drafting = {request.row: request for request in step.requests}
        return super().prepare_inputs(step)

    def draft(self, request: Request, state: Window) -> Draft:
        state.advance(request.tokens)
        ngrams = state.ngrams[request.tokens[-1]]
        matches = [Match(ngram, length=1, weight=AGE_DECAY**age) for age, ngram in enumerate(ngrams)]
        draft = vote(matches, self.shape.tokens, MISS_WEIGHT)
        for branch in state.branches():
            for depth in range(1, len(branch) + 1):
                parent_logprob = draft.get(branch[: depth - 1], 0.0)
                draft.setdefault(branch[:depth], parent_logprob + math.log(CELL_PROBABILITY))
        return draft

    def on_target_logits(self, batch: Batch, nodes: ScoredNodes, logits: Tensor) -> None:
        tree = nodes.tree
        tokens = tree.tokens.masked_fill(~tree.valid, -1)
        predictions = nodes.packing.unpack(logits.max(dim=1).indices)
        self.last_step = batch.rows, torch.stack([tokens, tree.parents, predictions], dim=2)

    def _refine_windows(self) -> None:
        if self.last_step is None:
            return
        rows, nodes = self.last_step
        self.last_step = None
        # That step has finished, so `tolist` does not wait for the device.
        for row, request_nodes in zip(rows.tolist(), nodes.tolist(), strict=True):
            request = self.drafting.get(row)
            if request in self.states:
                self.states[request].refine(_predictions_by_branch(request_nodes))


def _predictions_by_branch(nodes: list[list[int]]) -> dict[Branch, int]:
    """Maps each branch to the target's top token after it. Merging and pruning move nodes, so indices would not do."""
    branches: list[Branch] = [()]
    for token, parent, _ in nodes[1:]:
        branches.append((*branches[parent], token))
    return {branch: prediction for branch, (_, _, prediction) in zip(branches, nodes, strict=True)}


@config(kw_only=True)
class LookaheadDecodingConfig(DecodingConfig):
    """Configures lookahead decoding."""

    max_window_size: Positive[int] = 4  # the number of columns that are refined in a step
    max_ngram_size: Annotated[int, Range(ge=2)] = 3
    max_verification_set_size: Positive[int] = 4  # the number of n-grams that are drafted in a step

    def build(self, target: TargetSpec) -> Drafter:
        return LookaheadDrafter(self.max_window_size, self.max_ngram_size, self.max_verification_set_size)
