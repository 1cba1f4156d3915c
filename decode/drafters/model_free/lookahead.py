"""Lookahead decoding: the pass that verifies also refines a window of guesses, whose columns are n-grams to draft.

The window's cells are ordinary nodes of the tree. One that happens to be right is accepted like any other.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.request import Request
from decode.core.staging import Staged, Stager
from decode.core.tree import MAX_DEPTH, MAX_NODES, Tree
from decode.drafters.base import DecodingConfig, Drafter
from decode.drafters.host import Branch, Draft, HostDrafter
from decode.drafters.model_free.match_voting import Match, vote
from heads import TargetSpec
from spec_common.errors import require, require_positive

CELL_CHANCE = 0.04  # that a cell is right, if the one above it is
DOUBT = 2.5  # an n-gram is found by one token, but often matches more
PREFERENCE = 0.7  # the weight of an n-gram against that of the next newer one


class Window:
    """A request's columns of N - 1 guesses, and the n-grams found so far."""

    def __init__(self, prompt: list[int], width: int, ngram_size: int, kept: int) -> None:
        self.ngram_size, self.kept, self.read_until = ngram_size, kept, 0
        chooser = random.Random(0)
        self.columns = [chooser.choices(prompt, k=ngram_size - 1) for _ in range(width)]
        self.ngrams: defaultdict[int, list[Branch]] = defaultdict(list)  # by their first token, the newest first

    def branches(self) -> Iterator[Branch]:
        """Down to each column's last cell. A column hangs under the first cells of those before it."""
        firsts = [column[0] for column in self.columns]
        return ((*firsts[:place], *column)[1:] for place, column in enumerate(self.columns))

    def refine(self, choices: dict[Branch, int]) -> None:
        """One Jacobi step, from the target's choice after each branch. A column that was pruned waits."""
        for column, branch in zip(self.columns, list(self.branches()), strict=True):
            if branch in choices:
                column.append(choices[branch])
                self._keep(column)
                del column[0]

    def read(self, tokens: list[int]) -> None:
        """Takes the text's own n-grams too, and its last token as the first cell."""
        for end in range(max(self.read_until + 1, self.ngram_size), len(tokens) + 1):
            self._keep(tokens[end - self.ngram_size : end])
        self.read_until, self.columns[0][0] = len(tokens), tokens[-1]

    def _keep(self, ngram: list[int]) -> None:
        known, rest = self.ngrams[ngram[0]], tuple(ngram[1:])
        known[:] = [rest, *(other for other in known if other != rest)][: self.kept]


class LookaheadDrafter(HostDrafter[Window]):
    def __init__(self, width: int, ngram_size: int, guesses: int) -> None:
        depth, tokens = max(width - 1, 1) + ngram_size - 2, (width + guesses) * (ngram_size - 1) - 1
        require(
            depth <= MAX_DEPTH and tokens < MAX_NODES,
            f"This lookahead has {tokens} draft tokens, {depth} deep, and the engine allows {MAX_NODES - 1}, "
            f"{MAX_DEPTH} deep. Lower max_window_size, max_ngram_size or max_verification_set_size.",
        )
        super().__init__(depth, tokens)
        self.width, self.ngram_size, self.guesses = width, ngram_size, guesses
        self.reviewed: tuple[Sequence[Request], Tensor] | None = None

    def start(self, request: Request) -> Window:
        return Window(request.tokens, self.width, self.ngram_size, self.guesses)

    def prepare_inputs(self, batch: Batch, stager: Stager) -> Staged:
        if self.reviewed:  # that step has landed, so the read does not wait
            (requests, nodes), self.reviewed = self.reviewed, None
            for request, its_nodes in zip(requests, nodes.tolist(), strict=True):
                if request in self.states:
                    self.states[request].refine(_choices_by_branch(its_nodes))
        return super().prepare_inputs(batch, stager)

    def capturable(self, requests: Sequence[Request]) -> bool:
        return False  # `review` keeps its tensor for the host

    def draft(self, request: Request, state: Window) -> Draft:
        state.read(request.tokens)
        matches = [Match(rest, 1, PREFERENCE**age) for age, rest in enumerate(state.ngrams[request.tokens[-1]])]
        draft = vote(matches, self.shape.tokens, DOUBT)
        for branch in state.branches():
            for depth in range(1, len(branch) + 1):
                draft.setdefault(branch[:depth], draft.get(branch[: depth - 1], 0.0) + math.log(CELL_CHANCE))
        return draft

    def on_target_logits(self, batch: Batch, tree: Tree, logits: Tensor) -> None:
        tokens = tree.tokens.masked_fill(~tree.valid, -1)
        self.reviewed = batch.requests, torch.stack([tokens, tree.parents, logits.max(dim=2).indices], dim=2)


def _choices_by_branch(nodes: list[list[int]]) -> dict[Branch, int]:
    """From each node's token, parent and choice. Merging and pruning move nodes, so only its path names one."""
    branches: list[Branch] = [()]
    for token, parent, _ in nodes[1:]:
        branches.append((*branches[parent], token))
    return {branch: choice for branch, (_, _, choice) in zip(branches, nodes, strict=True)}


@dataclass(kw_only=True)
class LookaheadDecodingConfig(DecodingConfig):
    max_window_size: int = 4  # the columns that are refined in a step
    max_ngram_size: int = 3
    max_verification_set_size: int = 4  # the n-grams that are drafted in a step

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_window_size", "max_verification_set_size")
        require(self.max_ngram_size > 1, f"max_ngram_size is {self.max_ngram_size}. Set it to 2 or more.")

    def build(self, target: TargetSpec) -> Drafter:
        return LookaheadDrafter(self.max_window_size, self.max_ngram_size, self.max_verification_set_size)
