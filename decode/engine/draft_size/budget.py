"""Spends a step's verify budget on the likeliest nodes of the whole batch.

So a request whose draft is confident is verified deeply, in the same pass in which a doubtful one gets only its root.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.core.packing import Packing
from decode.core.request import Request
from decode.core.staging import float_vector
from decode.core.tree import Tree
from spec_kernels.dispatch import can_read
from spec_kernels.inference.tree.budget import share_budget

SHARED_DECAY = 0.99  # the share of its weight that a past step keeps in the batch's calibration after each step
SHARED_PRIOR = 8.0  # That calibration starts as if this many tokens had been both predicted and accepted.
MIN_SHARED_TOKENS = 1.0  # Neither of its counts decays below this, so their ratio stays finite and positive.
REQUEST_DECAY = 0.9  # the same for one request's calibration, which has to follow the stretches of its text
REQUEST_PRIOR = 4.0  # For one request, the batch's calibration counts as this many predicted tokens.


@dataclass(frozen=True)
class Selection:
    """Holds the trees that a step verifies. Each request's nodes are the first ones of its tree."""

    tree: Tree
    packing: Packing
    counts: Tensor  # [B]: each request's nodes that are not padding, the root included
    # Where there was a budget, these are as `share_budget` returns them.
    predicted: Tensor | None = None  # [B]: how many of the verified draft tokens the drafter expects to be accepted
    ranks: Tensor | None = None  # [B, at least N]: the least budget that keeps each node, in draft tokens per request

    @classmethod
    def whole(cls, tree: Tree) -> "Selection":
        """Keeps every node. Where it can be seen, the padding at the end of a tree takes no rows."""
        batch_size, size = tree.tokens.shape
        packing = Packing.dense(batch_size, size, tree.tokens.device)
        if size == 1:
            return cls(tree, packing, packing.counts)
        valid = tree.valid
        if batch_size > 1 and can_read(valid):
            packing = Packing.of((valid * torch.arange(1, size + 1)).amax(dim=1), size, packing.num_rows)
        return cls(tree, packing, valid.sum(dim=1))

    @classmethod
    def whole_and_ranked(cls, tree: Tree) -> "Selection":
        """Keeps every node, and says what a budget would have said of them."""
        return replace(cls.whole(tree), predicted=tree.cum_logprobs[:, 1:].exp().sum(dim=1), ranks=tree.ranks)

    def below_roots(self, roots: Tensor) -> "Selection":
        """Returns a larger batch, which begins with a tree of only the root for each of `roots` [P]."""
        above = len(roots), 0
        nodes = self.packing
        return Selection(
            self.tree.below_roots(roots),
            Packing(F.pad(nodes.counts, above, value=1), nodes.width, nodes.num_rows + len(roots), nodes.width == 1),
            F.pad(self.counts, above, value=1),
            None if self.predicted is None else F.pad(self.predicted, above),
            None if self.ranks is None else F.pad(self.ranks, (0, 0, *above)),
        )


@dataclass(frozen=True)
class VerifyBudget:
    """Chooses among the nodes by their calibrated probabilities. It is plain data, and runs inside the step."""

    max_nodes: int  # of all the requests together, without their roots
    log_calibrations: Tensor  # [B]: added to each request's logprobs
    # [max_nodes + 1], on a CPU: what verifying n nodes costs, as the tokens that later steps would give in that time.
    # Elsewhere the rows of a pass are fixed before the drafts are known, and so are all used.
    costs: Tensor | None = None

    def select(self, tree: Tree) -> Selection:
        # Keeping samples only when they are likely would bias rejection sampling.
        if tree.draft_probs is not None or tree.size == 1:
            return Selection.whole_and_ranked(tree)
        counts, predicted, ranks = share_budget(tree.cum_logprobs, self.log_calibrations, self.costs, self.max_nodes)
        max_rows = min(len(counts) + self.max_nodes, tree.tokens.numel())
        tree = tree.likeliest_first(counts)
        return Selection(tree, Packing.of(counts, tree.size, max_rows), counts, predicted, ranks)


@dataclass(frozen=True)
class DraftOutcome:
    """Says what became of one request's draft."""

    request: Request
    num_verified: int  # the draft tokens
    num_predicted: float  # how many of them should have been accepted, by the drafter's probabilities
    accepted_ranks: Sequence[int]  # the `Selection.ranks` of those that were


class Calibration:
    """Corrects a drafter that is over- or underconfident, by the ratio of accepted tokens to predicted ones.

    Each request has a ratio of its own, which starts at that of all requests together.
    """

    def __init__(self) -> None:
        self.accepted = SHARED_PRIOR
        self.predicted = SHARED_PRIOR
        self._by_request: WeakKeyDictionary[Request, tuple[float, float]] = WeakKeyDictionary()

    @property
    def shared_ratio(self) -> float:
        return self.accepted / self.predicted

    def log_ratios(self, requests: Sequence[Request]) -> Tensor:
        prior = REQUEST_PRIOR * self.shared_ratio
        counts = (self._by_request.get(request, (0.0, 0.0)) for request in requests)
        ratios = [(accepted + prior) / (predicted + REQUEST_PRIOR) for accepted, predicted in counts]
        return float_vector(map(math.log, ratios))

    def update(self, outcomes: Sequence[DraftOutcome]) -> None:
        for outcome in outcomes:
            accepted, predicted = self._by_request.get(outcome.request, (0.0, 0.0))
            accepted = accepted * REQUEST_DECAY + len(outcome.accepted_ranks)
            self._by_request[outcome.request] = accepted, predicted * REQUEST_DECAY + outcome.num_predicted
        self.accepted = _decayed_sum(self.accepted, sum(len(outcome.accepted_ranks) for outcome in outcomes))
        self.predicted = _decayed_sum(self.predicted, sum(outcome.num_predicted for outcome in outcomes))


def _decayed_sum(total: float, tokens: float) -> float:
    return max(MIN_SHARED_TOKENS, total * SHARED_DECAY + tokens)
