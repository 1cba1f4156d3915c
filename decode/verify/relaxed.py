"""Implements relaxed acceptance, which applies while a reasoning model is in its thinking phase."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from decode.batch import VerifyBatch
from decode.core.request import Request
from decode.core.tree import Tree
from decode.sampling.logits_processors import ScoredNodes
from decode.sampling.sampler import to_float32
from decode.verify.base import Verifier, VerifyOutput
from decode.verify.paths import at_parents, follow_longest
from spec_common.errors import require
from spec_common.typed_config import NonNegative, Positive, Probability, config


@config
class RelaxedAcceptance(Verifier):
    """While a request thinks, also accepts drafts that are nearly the target's best. This changes the text.

    Such a draft is among the `relaxed_topk` likeliest, and its probability at temperature 1 is within `relaxed_delta`
    of the highest. Thinking lasts from a begin token, in the prompt or the reply, to an end token. Outside it, this
    is the default verifier.
    """

    relaxed_topk: Positive[int] = 1
    relaxed_delta: Probability = 0.0
    begin_thinking_phase_token: NonNegative[int] = 128798  # DeepSeek-R1's <think>
    end_thinking_phase_token: NonNegative[int] = 128799

    depends_on_draft = True
    lossy = True
    needs_tokens = True

    def __post_init__(self) -> None:
        self._begin = self.begin_thinking_phase_token
        self._end = self.end_thinking_phase_token
        require(
            self._begin != self._end,
            f"begin_thinking_phase_token and end_thinking_phase_token are both {self._end}. Give two different ids.",
        )
        # This holds how many of each request's tokens have been scanned, and whether it is thinking after them.
        self._scanned: WeakKeyDictionary[Request, tuple[int, bool]] = WeakKeyDictionary()

    def prepare(self, vocab_size: int) -> None:
        require(
            max(self._begin, self._end) < vocab_size,
            f"begin_thinking_phase_token and end_thinking_phase_token are {self._begin} and {self._end}, and this "
            f"model's ids end at {vocab_size - 1}. Set them to its ids for <think> and </think>.",
        )
        super().prepare(vocab_size)

    def prepare_inputs(self, requests: Sequence[Request]) -> Tensor:
        """Returns [B] bool, which says whether each request is thinking at its root."""
        return torch.tensor([self._is_thinking(request) for request in requests])

    def accept(self, batch: VerifyBatch, nodes: ScoredNodes, logits: Tensor) -> VerifyOutput:
        tree = nodes.tree
        positions = nodes.positions
        logits = nodes.packing.unpack(logits)
        probs = to_float32(logits).softmax(dim=2)
        top = probs.topk(min(self.relaxed_topk, probs.shape[2]), dim=2).values
        min_probs = torch.maximum(top[:, :, -1], top[:, :, 0] - self.relaxed_delta)
        node_probs = at_parents(tree, probs)
        logits = batch.sampler.filter(logits)
        choices = batch.sampler.draw(logits, positions)
        is_allowed = at_parents(tree, logits) > -torch.inf  # Tokens that were banned or filtered out stay out.
        is_near_best = (node_probs >= min_probs.gather(1, tree.parents)) & is_allowed
        is_exact = tree.tokens == choices.gather(1, tree.parents)
        is_thinking = self._thinking_after_nodes(tree, batch.verifier_inputs).gather(1, tree.parents)
        passed = is_exact | (is_near_best & is_thinking)
        return follow_longest(batch, tree, passed, node_probs.log(), choices)

    def _is_thinking(self, request: Request) -> bool:
        """Tells whether a request is in its thinking phase after its last token."""
        start, is_thinking = self._scanned.get(request, (request.encoder_len, False))
        for token in request.tokens[start:]:
            if token == self._begin:
                is_thinking = True
            elif token == self._end:
                is_thinking = False
        self._scanned[request] = len(request.tokens), is_thinking
        return is_thinking

    def _thinking_after_nodes(self, tree: Tree, at_roots: Tensor) -> Tensor:
        """Returns [B, N]: whether the request is thinking after each node. The deepest marker on its path decides."""
        begin_depths = _deepest_on_path(tree, self._begin)
        end_depths = _deepest_on_path(tree, self._end)
        return torch.where(begin_depths == end_depths, at_roots[:, None], begin_depths > end_depths)


def _deepest_on_path(tree: Tree, token: int) -> Tensor:
    """Returns [B, N]: the greatest depth at which `token` occurs on the path to each node, or -1."""
    return torch.where(tree.ancestors & (tree.tokens == token)[:, None], tree.depths[:, None], -1).amax(dim=2)
