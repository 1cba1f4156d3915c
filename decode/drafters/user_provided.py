"""Drafts from outside: the tokens that a request brings, and then those of the user's own drafter object."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from decode.batch import Batch
from decode.core.request import Request
from decode.core.staging import Staged, Stager
from decode.core.tree import Tree
from decode.drafters.base import DecodingConfig, Drafter
from decode.drafters.host import Draft, HostDrafter
from decode.drafters.user_drafter import UserDrafter
from heads import TargetSpec
from spec_common.errors import require, require_positive


@dataclass
class Record:
    """A request's latest draft, and how its drafts have fared. Nothing else tells how good a caller's are."""

    tokens: list[int] = field(default_factory=list)
    start: int = 0  # the position of the first of them
    right: int = 3  # the counts begin with a fair opinion
    judged: int = 4

    def replace_draft(self, tokens: list[int], text: list[int]) -> None:
        for drafted, emitted in zip(self.tokens, text[self.start :], strict=False):
            self.judged += 1
            if drafted != emitted:
                break
            self.right += 1
        self.tokens, self.start = tokens, len(text)


class ExternalDrafter(HostDrafter[Record]):
    def __init__(self, depth: int, vocab_size: int, user: UserDrafter | None = None) -> None:
        super().__init__(depth, depth)
        self.max_request_draft_tokens, self.vocab_size, self.user = depth, vocab_size, user

    def start(self, request: Request) -> Record:
        return Record()

    def prepare_inputs(self, batch: Batch, stager: Stager) -> Staged:
        given = {request: tokens for request in batch.requests if (tokens := _still_open(request))}
        others = [request for request in batch.requests if request not in given]
        drafts = given | (self.user.drafts(others) if self.user and others else {})
        for request in batch.requests:
            self.state(request).replace_draft(drafts.get(request, []), request.tokens)
        staged = super().prepare_inputs(batch, stager)
        sampled = {request for request in given if request.params.draft_logits is not None}
        if batch.needs_draft_probs and sampled:
            tree = staged.value
            return Staged(replace(tree, draft_probs=self._draft_probs(batch, tree, sampled)))
        return staged

    def capturable(self, requests: Sequence[Request]) -> bool:
        return all(request.params.draft_logits is None for request in requests)

    def draft(self, request: Request, state: Record) -> Draft:
        draft: Draft = {}
        score = 0.0
        for above in range(len(state.tokens)):  # a token matters only if those above it were right too
            score += math.log((state.right + above) / (state.judged + above))
            draft[tuple(state.tokens[: above + 1])] = score
        return draft

    def release(self, request: Request) -> None:
        super().release(request)
        if self.user:
            self.user.release(request)

    def _draft_probs(self, batch: Batch, tree: Tree, sampled: set[Request]) -> Tensor:
        """Each chain's own tokens as certainties, which is lossless for any draft, unless it came with logits.

        Those stay valid when a draft is resumed in a later step. A rejection ends the agreement, since the token
        that replaces a rejected one is never that token. So all that has happened depended on earlier tokens
        alone, and the next is still a fresh sample of its row.
        """
        draft_probs = tree.cum_logprobs.new_zeros((*tree.tokens.shape, self.vocab_size))
        draft_probs.scatter_(2, tree.tokens.roll(-1, dims=1)[:, :, None], 1.0)
        for row, request in zip(draft_probs, batch.requests, strict=True):
            if request in sampled:
                logits = request.params.draft_logits[len(request.reply) :][: tree.size - 1]
                row[: len(logits)] = logits.to(row.device, non_blocking=True).softmax(dim=1)
        return draft_probs


def _still_open(request: Request) -> list[int]:
    """What is left of the caller's draft, if the reply has agreed with it so far."""
    given, written = list(request.params.draft_tokens or ()), len(request.tokens) - request.prompt_length
    return given[written:] if written < len(given) and given[:written] == request.reply else []


@dataclass(kw_only=True)
class UserProvidedDecodingConfig(DecodingConfig):
    """Lets requests bring `SamplingParams.draft_tokens`. Where they have none left, `drafter` is asked."""

    max_draft_len: int
    drafter: Any = None  # has prepare_draft_tokens(scheduled_requests, resource_manager)
    resource_manager: Any = None  # its prepare_resources and free_resources are called, if it has them

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_draft_len")
        require(
            self.drafter is not None or self.resource_manager is None,
            "resource_manager serves a drafter, and there is none. Add drafter, or drop it.",
        )

    def build(self, target: TargetSpec) -> Drafter:
        depth, vocab_size = self.max_draft_len, target.vocab_size
        user = None if self.drafter is None else UserDrafter(self.drafter, self.resource_manager, depth, vocab_size)
        return ExternalDrafter(depth, vocab_size, user)
