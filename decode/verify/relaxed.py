"""Relaxed acceptance, for the span in which a reasoning model thinks."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.request import Request
from decode.core.sampling_params import number
from decode.core.staging import Staged, Stager
from decode.core.tree import Tree
from decode.sampling.sampler import to_float32
from decode.verify.base import Verifier, VerifyOutput
from decode.verify.paths import at_parents, follow_longest
from spec_common.errors import require


@dataclass
class RelaxedAcceptance(Verifier):
    """While a request thinks, also accepts drafts that are nearly the target's best. This changes the text.

    Such a draft is among the `relaxed_topk` likeliest, and its probability at temperature 1 is within `relaxed_delta`
    of the highest. Thinking lasts from a begin token, in the prompt or the reply, to an end token. Outside it, this
    is the default rule.
    """

    relaxed_topk: int = 1
    relaxed_delta: float = 0.0
    begin_thinking_phase_token: int = 128798  # DeepSeek-R1's <think>
    end_thinking_phase_token: int = 128799

    depends_on_draft = lossy = needs_tokens = True

    def __post_init__(self) -> None:
        self.relaxed_topk = number("relaxed_topk", self.relaxed_topk, int, 1)
        self.relaxed_delta = number("relaxed_delta", self.relaxed_delta, float, 0, 1)
        self._begin = number("begin_thinking_phase_token", self.begin_thinking_phase_token, int, 0)
        self._end = number("end_thinking_phase_token", self.end_thinking_phase_token, int, 0)
        require(
            self._begin != self._end,
            f"begin_thinking_phase_token and end_thinking_phase_token are both {self._end}. Give two different ids.",
        )
        # How many of each request's tokens have been read, and whether it thinks after them.
        self._read: WeakKeyDictionary[Request, tuple[int, bool]] = WeakKeyDictionary()

    def prepare(self, vocab_size: int) -> None:
        require(
            max(self._begin, self._end) < vocab_size,
            f"begin_thinking_phase_token and end_thinking_phase_token are {self._begin} and {self._end}, and this "
            f"model's ids end at {vocab_size - 1}. Set them to its ids for <think> and </think>.",
        )
        super().prepare(vocab_size)

    def prepare_inputs(self, batch: Batch, stager: Stager) -> Staged:
        """Stages [B] bool, which says whether each request is thinking at its root."""
        is_thinking = [self._thinks(request) for request in batch.requests]
        return Staged(stager.send(is_thinking + [False] * batch.num_pad_rows))

    def accept(self, batch: Batch, tree: Tree, logits: Tensor, positions: Tensor) -> VerifyOutput:
        probs = to_float32(logits).softmax(dim=2)
        top = probs.topk(min(self.relaxed_topk, probs.shape[2]), dim=2).values
        bars = torch.maximum(top[:, :, -1], top[:, :, 0] - self.relaxed_delta)
        drafted = at_parents(tree, probs)
        choices = batch.sampler.choose(logits, positions)
        # What the request has banned or filtered out stays out.
        near = (drafted >= bars.gather(1, tree.parents)) & (at_parents(tree, logits) > -torch.inf)
        chosen = tree.tokens == choices.gather(1, tree.parents)
        passed = chosen | (near & self._thinking(tree, batch.verifier_inputs.value).gather(1, tree.parents))
        return follow_longest(batch, tree, passed, drafted.log(), choices)

    def _thinks(self, request: Request) -> bool:
        start, thinks = self._read.get(request, (request.encoder_len, False))
        for token in request.tokens[start:]:
            thinks = token == self._begin or (thinks and token != self._end)
        self._read[request] = len(request.tokens), thinks
        return thinks

    def _thinking(self, tree: Tree, at_roots: Tensor) -> Tensor:
        """[B, N]: whether the text thinks after each node. The deepest marker on its path decides."""
        begun, ended = (
            torch.where(tree.ancestors & (tree.tokens == marker)[:, None], tree.depths[:, None], -1).amax(dim=2)
            for marker in (self._begin, self._end)
        )
        return torch.where(begun == ended, at_roots[:, None], begun > ended)
