"""Calls a drafter object that the user supplies, with TensorRT-LLM's protocol and attribute names."""

import logging
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from decode.core.request import Request
from spec_common.errors import InputError, require


class RequestView:
    """Shows a request to the user's code. It is the same object in every step."""

    def __init__(self, request: Request, request_id: int) -> None:
        self._request = request
        self.request_id = self.py_request_id = request_id
        self.py_batch_idx = request.row
        self.py_orig_prompt_len = request.prompt_length
        self.py_max_new_tokens = request.max_length - request.prompt_length
        self.py_draft_tokens: Any = []  # The user's code sets this.

    def get_tokens(self, beam: int = 0) -> list[int]:
        """Returns a copy of the prompt and the reply so far."""
        return list(self._request.tokens)


@dataclass
class ScheduledRequests:
    """Holds the batch that the user's code drafts for."""

    generation_requests: list[RequestView]
    context_requests: list[RequestView] = field(default_factory=list)  # always empty: a prefill has no draft


class UserDrafter:
    """Wraps the user's drafter, so that an error or a bad draft fails only the requests that it concerns."""

    def __init__(self, drafter: Any, resource_manager: Any, depth: int, vocab_size: int) -> None:
        require(
            callable(getattr(drafter, "prepare_draft_tokens", None)) and not isinstance(drafter, type),
            f"drafter is {drafter!r}. Give an object that has prepare_draft_tokens(scheduled_requests, "
            "resource_manager).",
        )
        self.drafter = drafter
        self.resource_manager = resource_manager
        self.depth = depth
        self.vocab_size = vocab_size
        self.views: dict[Request, RequestView] = {}
        self.next_id = 0

    def drafts(self, requests: Sequence[Request]) -> dict[Request, list[int]]:
        """Returns each request's draft tokens. A request whose drafting fails is ended and left out."""
        views = [self._reset_view(request) for request in requests]
        try:
            if hasattr(self.resource_manager, "prepare_resources"):
                self.resource_manager.prepare_resources(ScheduledRequests(list(views)))
            self.drafter.prepare_draft_tokens(ScheduledRequests(list(views)), self.resource_manager)
        except Exception as error:
            if len(requests) == 1:
                requests[0].fail(error)
                return {}
            return self._draft_one_by_one(requests)
        drafts = {}
        for request, view in zip(requests, views, strict=True):
            try:
                drafts[request] = self._check_draft(view.py_draft_tokens)
            except InputError as error:
                request.fail(error)
        return drafts

    def release(self, request: Request) -> None:
        view = self.views.pop(request, None)
        if view and hasattr(self.resource_manager, "free_resources"):
            try:
                self.resource_manager.free_resources(view)
            except Exception:  # The request has already ended, so the error can only be logged.
                logging.getLogger(__name__).exception("The resource manager's free_resources raised an error.")

    def _draft_one_by_one(self, requests: Sequence[Request]) -> dict[Request, list[int]]:
        """Calls the user's code for each request alone, which is the only way to tell which one caused an error."""
        drafts = {}
        for request in requests:
            drafts.update(self.drafts([request]))
        return drafts

    def _reset_view(self, request: Request) -> RequestView:
        if request not in self.views:
            self.views[request] = RequestView(request, self.next_id)
            self.next_id += 1
        view = self.views[request]
        view.py_batch_idx = request.row
        view.py_draft_tokens = []
        return view

    def _check_draft(self, draft: Any) -> list[int]:
        try:
            tokens = [] if draft is None else list(map(operator.index, draft))
        except Exception as error:  # If `draft` is a generator, the user's code runs here and may raise anything.
            raise InputError(f"py_draft_tokens are not token ids: {error}. Give a list of ints.") from error
        require(
            len(tokens) <= self.depth,
            f"The drafter gave {len(tokens)} tokens, and max_draft_len is {self.depth}. Raise it, or draft fewer.",
        )
        for token in tokens:
            require(
                0 <= token < self.vocab_size,
                f"The drafter gave the id {token}, and the model's are 0 to {self.vocab_size - 1}. "
                "Draft with this model's tokenizer.",
            )
        return tokens
