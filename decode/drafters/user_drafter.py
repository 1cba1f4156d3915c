"""Calls a drafter object of the user's own, by TensorRT-LLM's convention and under its names."""

import logging
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from decode.core.request import Request
from spec_common.errors import InputError, require


class RequestView:
    """What the user's code sees of a request. It is the same object in every step."""

    def __init__(self, request: Request, request_id: int) -> None:
        self._request = request
        self.request_id = self.py_request_id = request_id
        self.py_batch_idx = request.row
        self.py_orig_prompt_len = request.prompt_length
        self.py_max_new_tokens = request.max_length - request.prompt_length
        self.py_draft_tokens: Any = []  # the user's code sets it

    def get_tokens(self, beam: int = 0) -> list[int]:
        """A copy of the prompt and the reply so far."""
        return list(self._request.tokens)


@dataclass
class ScheduledRequests:
    generation_requests: list[RequestView]
    context_requests: list[RequestView] = field(default_factory=list)  # nothing is drafted while a prompt is read


class UserDrafter:
    """Whatever the user's code does wrong ends the requests concerned, and no others."""

    def __init__(self, drafter: Any, resource_manager: Any, depth: int, vocab_size: int) -> None:
        require(
            callable(getattr(drafter, "prepare_draft_tokens", None)) and not isinstance(drafter, type),
            f"drafter is {drafter!r}. Give an object that has prepare_draft_tokens(scheduled_requests, "
            "resource_manager).",
        )
        self.drafter, self.resource_manager, self.depth, self.vocab_size = drafter, resource_manager, depth, vocab_size
        self.views: dict[Request, RequestView] = {}
        self.next_id = 0

    def drafts(self, requests: Sequence[Request]) -> dict[Request, list[int]]:
        """For those that it did not fail."""
        views = list(map(self._fresh_view, requests))
        try:
            if hasattr(self.resource_manager, "prepare_resources"):
                self.resource_manager.prepare_resources(ScheduledRequests(list(views)))
            self.drafter.prepare_draft_tokens(ScheduledRequests(list(views)), self.resource_manager)
        except Exception as error:
            if len(requests) == 1:
                requests[0].fail(error)
                return {}
            # Only a call for each alone tells whom the error concerns.
            return {request: draft for alone in requests for request, draft in self.drafts([alone]).items()}
        drafts = {}
        for request, view in zip(requests, views, strict=True):
            try:
                drafts[request] = self._checked(view.py_draft_tokens)
            except InputError as error:
                request.fail(error)
        return drafts

    def release(self, request: Request) -> None:
        if (view := self.views.pop(request, None)) and hasattr(self.resource_manager, "free_resources"):
            try:
                self.resource_manager.free_resources(view)
            except Exception:  # the reply is whole, so there is nothing left to fail
                logging.getLogger(__name__).exception("The resource manager's free_resources raised an error.")

    def _fresh_view(self, request: Request) -> RequestView:
        if request not in self.views:
            self.views[request] = RequestView(request, self.next_id)
            self.next_id += 1
        view = self.views[request]
        view.py_batch_idx, view.py_draft_tokens = request.row, []
        return view

    def _checked(self, draft: Any) -> list[int]:
        try:
            tokens = [] if draft is None else list(map(operator.index, draft))
        except Exception as error:  # a generator runs the user's code only now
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
