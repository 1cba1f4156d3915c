"""Drafts tokens that come from outside: first a request's own `draft_tokens`, then those of the user's drafter."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from decode.core.request import Request
from decode.core.tree import Tree
from decode.drafters.base import DecodingConfig, Drafter, DraftRequests
from decode.drafters.host import Draft, HostDrafter
from decode.drafters.user_drafter import UserDrafter
from heads import TargetSpec
from spec_common.errors import require
from spec_common.typed_config import Positive, config

# Each request starts as if 3 of 4 earlier draft tokens had been correct.
PRIOR_CORRECT = 3
PRIOR_CHECKED = 4


@dataclass
class DraftHistory:
    """Holds a request's latest draft, and counts how many of its earlier draft tokens were correct."""

    tokens: list[int] = field(default_factory=list)
    start: int = 0  # the position of `tokens[0]` in the request
    num_correct: int = PRIOR_CORRECT
    num_checked: int = PRIOR_CHECKED

    def replace_draft(self, tokens: list[int], request_tokens: list[int]) -> None:
        """Checks the previous draft against what was generated, up to its first error, and stores the new one."""
        for drafted, emitted in zip(self.tokens, request_tokens[self.start :], strict=False):
            self.num_checked += 1
            if drafted != emitted:
                break
            self.num_correct += 1
        self.tokens = tokens
        self.start = len(request_tokens)


class ExternalDrafter(HostDrafter[DraftHistory]):
    """Drafts a chain of given tokens. They come with no scores, so it scores them by the request's history:

        P(token i is accepted | the i tokens before it were) = (num_correct + i) / (num_checked + i)

    The earlier tokens count as correct, because token i matters only if they are.
    """

    label = "external"

    def __init__(self, depth: int, vocab_size: int, user: UserDrafter | None = None) -> None:
        super().__init__(depth, depth)
        self.max_request_draft_tokens = depth
        self.vocab_size = vocab_size
        self.user = user

    def start(self, request: Request) -> DraftHistory:
        return DraftHistory()

    def prepare_inputs(self, step: DraftRequests) -> Tree:
        drafts = {}
        for request in step.requests:
            if tokens := _remaining_draft_tokens(request):
                drafts[request] = tokens
        with_logits = {request for request in drafts if request.params.draft_logits is not None}
        without_draft = [request for request in step.requests if request not in drafts]
        if self.user and without_draft:
            drafts.update(self.user.drafts(without_draft))
        for request in step.requests:
            self.state(request).replace_draft(drafts.get(request, []), request.tokens)

        tree = super().prepare_inputs(step)
        if step.needs_draft_probs and with_logits:  # No graph was captured for such inputs, so none is used.
            return replace(tree, draft_probs=self._draft_probs(step, tree, with_logits))
        return tree

    def draft(self, request: Request, state: DraftHistory) -> Draft:
        draft: Draft = {}
        cum_logprob = 0.0
        for index in range(len(state.tokens)):
            cum_logprob += math.log((state.num_correct + index) / (state.num_checked + index))
            draft[tuple(state.tokens[: index + 1])] = cum_logprob
        return draft

    def release(self, request: Request) -> None:
        super().release(request)
        if self.user:
            self.user.release(request)

    def _draft_probs(self, step: DraftRequests, tree: Tree, with_logits: set[Request]) -> Tensor:
        """Returns the draft probabilities [B, N, V] of the token after each node, for rejection sampling.

        They are the softmax of a request's `draft_logits`. Without logits they are one-hot, which is lossless for any
        draft.

        The logits stay valid when a draft is resumed in a later step. A rejected token is never replaced by itself, so
        a reply that still agrees with the draft has had no rejection. All that has happened therefore depended only on
        earlier draft tokens, and the next one is still an independent sample from its row of logits.
        """
        draft_probs = tree.cum_logprobs.new_zeros((*tree.tokens.shape, self.vocab_size))
        draft_probs.scatter_(2, tree.tokens.roll(-1, dims=1)[:, :, None], 1.0)
        for row, request in zip(draft_probs, step.requests, strict=False):
            if request in with_logits:
                logits = request.params.draft_logits[len(request.reply) :][: tree.size - 1]
                row[: len(logits)] = logits.cpu().softmax(dim=1)
        return draft_probs


def _remaining_draft_tokens(request: Request) -> list[int]:
    """Returns the rest of the request's own `draft_tokens`, or none if the reply has diverged from them."""
    draft_tokens = list(request.params.draft_tokens or ())
    num_generated = len(request.tokens) - request.prompt_length
    if num_generated < len(draft_tokens) and draft_tokens[:num_generated] == request.reply:
        return draft_tokens[num_generated:]
    return []


@config(kw_only=True)
class UserProvidedDecodingConfig(DecodingConfig):
    """Lets requests bring `SamplingParams.draft_tokens`. `drafter` drafts for those that have none left."""

    max_draft_len: Positive[int]
    drafter: Any = None  # an object with prepare_draft_tokens(scheduled_requests, resource_manager)
    resource_manager: Any = None  # Its prepare_resources and free_resources are called, if it has them.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.drafter is not None or self.resource_manager is None,
            "resource_manager is set, but drafter is not. Set drafter, or remove resource_manager.",
        )

    def build(self, target: TargetSpec) -> Drafter:
        user = None
        if self.drafter is not None:
            user = UserDrafter(self.drafter, self.resource_manager, self.max_draft_len, target.vocab_size)
        return ExternalDrafter(self.max_draft_len, target.vocab_size, user)
