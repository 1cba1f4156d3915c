"""Lets the first rank of a sharded target make calls on the others, which only follow.

    if is_first_rank:
        with leading(target):
            ...  # Build and run any engines.
    else:
        follow(target)

A call names its function as pickle does, by its module. So the followers need no knowledge of what will be run.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import Any, TypeVar
from weakref import WeakMethod, finalize

import torch

from decode.core.hardware import OUT_OF_MEMORY
from decode.model.target import Target
from decode.parallel.group import RankGroup
from decode.parallel.lifeline import Lifeline, RankFailure, describe_error
from spec_kernels.cpu_build import one_thread_if_contended

Result = TypeVar("Result")
Call = tuple[Callable[..., Any], tuple]  # a method of `_Follower`, and its arguments

_leaders: dict[Target, "Leader"] = {}


class Leader:
    """Queues calls for the followers, and sends them in one message when the ranks next have to work together."""

    def __init__(self, target: Target, lifeline: Lifeline | None) -> None:
        self.target = target
        self.group = _group_of(target)
        self._lifeline = lifeline
        self._failure: str | None = None
        self._calls: deque[Call] = deque()  # The garbage collector may append to it, on any thread.
        self._keys = count()
        self._closing_hooks: list[WeakMethod] = []

    @property
    def failure(self) -> str | None:
        """Says why the ranks can no longer work together, or is None while they can."""
        return self._failure or (self._lifeline.reason if self._lifeline else None)

    def create(self, owner: object, factory: Callable[..., Any], *args: Any) -> int:
        """Has each follower keep `factory(target, *args)` for as long as `owner` lives. Returns that object's key."""
        key = next(self._keys)
        self._calls.append((_Follower.create, (key, factory, args)))
        finalize(owner, self._calls.append, (_Follower.delete, (key,)))
        return key

    def queue(self, key: int, method: Callable[..., Any], *args: Any) -> None:
        """Queues a call on each follower's object. Its tensors must not change before it is sent."""
        self._calls.append((_Follower.call, (key, method, args)))

    def ask(self, key: int, method: Callable[..., Result], *args: Any) -> list[Result]:
        """Makes a call on each follower's object, and waits for the results."""
        self._calls.append((_Follower.answer, (key, method, args)))
        with self.together():
            answers: list[Any] = self.group.gather(None)
        return answers[1:]

    def run_on_all(self, function: Callable[..., Result], *args: Any) -> Result:
        """Runs `function(target, group, *args)` on every rank at once, and returns this rank's result."""
        self._calls.append((_Follower.run, (function, args)))
        with self.together():
            return function(self.target, self.group, *args)

    def flush(self) -> None:
        """Sends the queued calls, of which none may use a collective."""
        with self.together():
            pass

    @contextmanager
    def together(self) -> Iterator[None]:
        """Sends the queued calls. The block runs the same collectives as they do, so an error in it is final."""
        if failure := self.failure:
            raise RankFailure(failure)
        try:
            self.group.send([self._calls.popleft() for _ in range(len(self._calls))])
            yield
        except BaseException as error:
            self._failure = self._lifeline.end_with_error(error) if self._lifeline else describe_error(0, error)
            # An engine would try to recover from running out of memory.
            if isinstance(error, OUT_OF_MEMORY) or (self._lifeline and isinstance(error, Exception)):
                raise RankFailure(self._failure) from error
            raise

    def on_closing(self, method: Callable[[], None]) -> None:
        """Has `close` call a method, if its object still lives by then."""
        self._closing_hooks = [hook for hook in self._closing_hooks if hook()]
        self._closing_hooks.append(WeakMethod(method))

    def close(self) -> None:
        try:
            if not self.failure:
                self.group.send(None)
        except RuntimeError as error:  # A follower has just died.
            if self._lifeline is None:
                raise
            self._lifeline.end_with_error(error)
        finally:
            self._failure = self.failure or "The other ranks no longer follow this engine."
            for hook in self._closing_hooks:
                if method := hook():
                    method()
            self._calls.clear()


@contextmanager
def leading(target: Target, lifeline: Lifeline | None = None) -> Iterator[None]:
    """Inside this block, on the first rank, every engine that is built for `target` runs it on all its ranks."""
    _leaders[target] = Leader(target, lifeline)
    try:
        yield
    finally:
        _leaders.pop(target).close()


def leader_of(target: Target) -> Leader | None:
    """Returns None outside `leading`."""
    return _leaders.get(target)


@torch.inference_mode()
def follow(target: Target) -> None:
    """Makes the first rank's calls until that leaves its `leading` block."""
    follower = _Follower(target)
    while (calls := follower.group.receive()) is not None:
        with one_thread_if_contended() if target.device.type == "cpu" else nullcontext():
            for method, args in calls:
                method(follower, *args)


class _Follower:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.group = _group_of(target)
        self.objects: dict[int, Any] = {}

    def create(self, key: int, factory: Callable[..., Any], args: tuple) -> None:
        self.objects[key] = factory(self.target, *args)

    def delete(self, key: int) -> None:
        del self.objects[key]

    def call(self, key: int, method: Callable[..., Any], args: tuple) -> None:
        method(self.objects[key], *args)

    def answer(self, key: int, method: Callable[..., Any], args: tuple) -> None:
        self.group.gather(method(self.objects[key], *args))

    def run(self, function: Callable[..., Any], args: tuple) -> None:
        function(self.target, self.group, *args)


def _group_of(target: Target) -> RankGroup:
    mesh = target.source.tensor_parallel
    assert mesh is not None, "only a sharded target has ranks"
    return RankGroup(mesh, target.device)
