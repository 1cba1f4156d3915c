"""Spends a step's verify budget on the likeliest nodes of the whole batch.

So a request whose draft is confident is verified deeply, in the same pass in which a doubtful one gets only its root.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from decode.core.packing import Packing
from decode.core.request import Request
from decode.core.tree import Tree
from spec_kernels.dispatch import can_read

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
    # [B, N]: the least mean draft size, less one, at which a budget keeps each node. None where there was no budget.
    ranks: Tensor | None = None

    @classmethod
    def whole(cls, tree: Tree, ranks: Tensor | None = None) -> "Selection":
        """Keeps every node. Where it can be seen, the padding at the end of a tree takes no rows."""
        batch_size, size = tree.tokens.shape
        if min(batch_size, size) == 1 or not can_read(tree.tokens):
            return cls(tree, Packing.dense(batch_size, size, tree.tokens.device), ranks)
        counts = (tree.valid * torch.arange(1, size + 1)).amax(dim=1)
        return cls(tree, Packing.of(counts, size, batch_size * size), ranks)

    def below_roots(self, roots: Tensor) -> "Selection":
        """Returns a larger batch, which begins with a tree of only the root for each of `roots` [P]."""
        packing = self.packing
        counts = F.pad(packing.counts, (len(roots), 0), value=1)
        packing = Packing(counts, packing.width, packing.num_rows + len(roots), is_dense=packing.width == 1)
        ranks = None if self.ranks is None else F.pad(self.ranks, (0, 0, len(roots), 0))
        return Selection(self.tree.below_roots(roots), packing, ranks)


@dataclass(frozen=True)
class VerifyBudget:
    """Chooses among the nodes by their calibrated probabilities. It is plain data, and runs inside the step."""

    max_nodes: int  # of all the requests together, without their roots
    log_calibrations: Tensor  # [B]: added to each request's logprobs
    # [max_nodes + 1], on a CPU: what verifying n nodes costs, as the tokens that later steps would give in that time.
    # Elsewhere the rows of a pass are fixed before the drafts are known, and so are all used.
    costs: np.ndarray | None = None

    def select(self, tree: Tree) -> Selection:
        if tree.size == 1:
            return Selection.whole(tree)
        if tree.draft_probs is not None:  # Keeping samples only when they are likely would bias rejection sampling.
            return Selection.whole(tree, tree.ranks)
        tree = tree.likeliest_first()
        batch_size = len(tree.tokens)
        # The sort is stable, so each request's nodes stay in their order, and it keeps a prefix of them.
        scores = tree.cum_logprobs[:, 1:] + self.log_calibrations[:, None]
        sorted_scores, order = scores.flatten().sort(descending=True, stable=True)
        num_nodes = self._num_nodes(sorted_scores[: self.max_nodes])
        places = order.argsort().view_as(scores)
        counts = 1 + (places < num_nodes).sum(dim=1)
        tree = tree.first_nodes(counts)
        ranks = F.pad(1 + places[:, : tree.size - 1] // batch_size, (1, 0))
        return Selection(tree, Packing.of(counts, tree.size, batch_size + num_nodes), ranks)

    def _num_nodes(self, sorted_scores: Tensor) -> int:
        """Returns the n that maximises the tokens that the n likeliest nodes should give, less what they cost."""
        if self.costs is None:
            return len(sorted_scores)
        gains = np.exp(np.minimum(sorted_scores.numpy(), 0)).cumsum()
        profits = np.concatenate([[0], gains]) - self.costs[: len(gains) + 1]
        return int(profits.argmax())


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
        return torch.tensor([math.log(ratio) for ratio in ratios], dtype=torch.float32)

    def update(self, outcomes: Sequence[DraftOutcome]) -> None:
        for outcome in outcomes:
            accepted, predicted = self._by_request.get(outcome.request, (0.0, 0.0))
            accepted = accepted * REQUEST_DECAY + len(outcome.accepted_ranks)
            self._by_request[outcome.request] = accepted, predicted * REQUEST_DECAY + outcome.num_predicted
        self.accepted = _decayed_sum(self.accepted, sum(len(outcome.accepted_ranks) for outcome in outcomes))
        self.predicted = _decayed_sum(self.predicted, sum(outcome.num_predicted for outcome in outcomes))


def _decayed_sum(total: float, tokens: float) -> float:
    return max(MIN_SHARED_TOKENS, total * SHARED_DECAY + tokens)
