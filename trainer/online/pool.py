"""Keeps the recorded requests that the learner works with, and draws each batch from them."""

import random
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from spec_common.recording import RecordedRequest
from trainer.config.learn_config import LearnConfig
from trainer.data.shards import FIRST_LABEL, Sample

SAMPLING_OPTIONS = ("temperature", "seed", "top_k", "top_p", "min_p")
MAX_REMEMBERED_KEYS = 100_000
# The prefill gives a reply's first token, so a reply needs a second one to have a decode step.
MIN_REPLY_TOKENS = 2


@dataclass(frozen=True, eq=False)
class ServedRequest:
    """Holds a prompt and the reply that a server gave to it."""

    tokens: Tensor  # [T] int32
    prompt_length: int
    sampling: dict[str, Any]  # the arguments of `SamplingParams` that a draft depends on

    @classmethod
    def of(cls, row: RecordedRequest, max_length: int) -> "ServedRequest":
        tokens = torch.tensor(row.tokens[:max_length], dtype=torch.int32)
        return cls(tokens, row.prompt_length, {name: getattr(row, name) for name in SAMPLING_OPTIONS})

    @property
    def sample(self) -> Sample:
        return Sample(self.tokens, torch.arange(len(self.tokens)) >= self.prompt_length)

    @property
    def reply(self) -> Tensor:
        return self.tokens[self.prompt_length :]

    @property
    def has_labels(self) -> bool:
        return len(self.reply) >= MIN_REPLY_TOKENS and len(self.tokens) > FIRST_LABEL

    @cached_property
    def key(self) -> str:
        """Returns a hash of the prompt."""
        return sha256(self.tokens[: self.prompt_length].numpy().tobytes()).hexdigest()[:16]


class RequestPool:
    """Moves each request from `held_out` to `recent`, and perhaps also to `reservoir`."""

    def __init__(self, config: LearnConfig, seed: int) -> None:
        self.config = config
        self.generator = random.Random(seed)
        self.held_out: deque[ServedRequest] = deque()
        self.recent: deque[ServedRequest] = deque(maxlen=config.recent)
        self.untrained: deque[ServedRequest] = deque(maxlen=config.recent)  # the recent ones that no batch has had
        self.reservoir: list[ServedRequest] = []
        self.known_keys: OrderedDict[str, None] = OrderedDict()
        self.num_released = 0  # the requests that have ever left `held_out`
        self.tokens_due = 0.0  # how many tokens are still to be trained on

    def add(self, request: ServedRequest) -> bool:
        """Holds a request out. Returns false if its prompt has come before, since the head may be trained on that."""
        if request.key in self.known_keys:
            self.known_keys.move_to_end(request.key)
            return False
        self.known_keys[request.key] = None
        if len(self.known_keys) > MAX_REMEMBERED_KEYS:
            self.known_keys.popitem(last=False)
        self.held_out.append(request)
        while len(self.held_out) > self.config.held_out:
            self._release(self.held_out.popleft())
        return True

    def _release(self, request: ServedRequest) -> None:
        self.recent.append(request)
        self.untrained.append(request)
        self.tokens_due += self.config.passes * len(request.tokens)
        self.num_released += 1
        if len(self.reservoir) < self.config.reservoir:
            self.reservoir.append(request)
            return
        place = self.generator.randrange(self.num_released)
        if place < len(self.reservoir):
            self.reservoir[place] = request

    def draw_batch(self, batch_tokens: int) -> list[ServedRequest]:
        """Returns requests of at most `batch_tokens` tokens in all, and counts them as trained on."""
        recent_due = self.config.passes * _num_tokens(self.recent)
        self.tokens_due = min(self.tokens_due, recent_due + self.config.passes * _num_tokens(self.reservoir))
        old_share = self.config.old_share
        # A learner that has fallen behind owes passes over requests that are no longer recent. New ones come first.
        if not self.untrained:
            old_share = max(old_share, 1 - recent_due / max(self.tokens_due, recent_due))

        batch: list[ServedRequest] = []
        room = batch_tokens
        while True:
            request = self._draw(old_share)
            if batch and len(request.tokens) > room:
                break
            if self.untrained and request is self.untrained[-1]:
                self.untrained.pop()
            batch.append(request)
            room -= len(request.tokens)
        self.tokens_due -= _num_tokens(batch)
        return batch

    def _draw(self, old_share: float) -> ServedRequest:
        if self.generator.random() < old_share:
            return self.generator.choice(self.reservoir)
        return self.untrained[-1] if self.untrained else self.generator.choice(self.recent)

    def state(self) -> dict[str, Any]:
        """Returns the pool as plain data and tensors. Each list names its requests by their keys."""
        lists = self._lists()
        requests = {request.key: request for requests in lists.values() for request in requests}
        return {
            "requests": {key: [getattr(each, field.name) for field in fields(each)] for key, each in requests.items()},
            "lists": {name: [request.key for request in requests] for name, requests in lists.items()},
            "known_keys": list(self.known_keys),
            "num_released": self.num_released,
            "tokens_due": self.tokens_due,
            "random": self.generator.getstate(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Fills an empty pool from what `state` returned."""
        requests = {key: ServedRequest(*values) for key, values in state["requests"].items()}
        for name, own in self._lists().items():
            own.extend(requests[key] for key in state["lists"][name])
        del self.reservoir[self.config.reservoir :]
        self.known_keys = OrderedDict.fromkeys(state["known_keys"])
        self.num_released = state["num_released"]
        self.tokens_due = state["tokens_due"]
        self.generator.setstate(state["random"])

    def _lists(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("held_out", "recent", "untrained", "reservoir")}


def _num_tokens(requests: Iterable[ServedRequest]) -> int:
    return sum(len(request.tokens) for request in requests)


def count_tokens(texts: Iterable[Tensor], vocab_size: int) -> Tensor:
    """Returns how often each token occurs in the texts, [V]."""
    return torch.cat(list(texts)).bincount(minlength=vocab_size)
