"""Holds the results that a caller waits for or streams, while the engine's thread generates them."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from threading import Lock
from time import monotonic
from typing import Any, NamedTuple, Self

from decode.core.request import Logprob, Request
from decode.core.stats import SpecDecodeStats
from spec_common.errors import require

_request_ids = count()


class Progress(NamedTuple):
    """Records how far a request had got. Its tokens and logprobs only grow, so a length stands for them."""

    text: str = ""
    length: int = 0
    finish_reason: str | None = None


@dataclass
class CompletionOutput:
    """Holds one reply so far. Each `_diff` field is what has been added since the caller last iterated."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # up to and including the token that ended the reply
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
    stop_reason: str | int | None = None  # the stop string or id that was met; None for the model's own EOS
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)  # for each token, if they are asked for
    text_diff: str = field(default="", compare=False, repr=False)
    token_ids_diff: list[int] = field(default_factory=list, compare=False, repr=False)
    logprobs_diff: list[dict[int, Logprob]] = field(default_factory=list, compare=False, repr=False)
    cumulative_logprob: float | None = field(default=None, compare=False)
    # If they are asked for, entry i is for the token after the prompt's token i. So the last is for the reply's first.
    prompt_logprobs: list[dict[int, Logprob]] = field(default_factory=list, repr=False)

    @property
    def length(self) -> int:
        return len(self.token_ids)

    def _advance(self, progress: Progress, request: Request) -> None:
        start = self.length
        end = progress.length
        offset = request.prompt_length
        self.text_diff = progress.text[len(self.text) :]
        self.text = progress.text
        self.token_ids_diff = request.tokens[offset + start : offset + end]
        self.logprobs_diff = request.logprobs[start:end]
        # These are new lists, so that any which a caller has kept stay as they were.
        self.token_ids = self.token_ids + self.token_ids_diff
        self.logprobs = self.logprobs + self.logprobs_diff
        for token, entries in zip(self.token_ids_diff, self.logprobs_diff, strict=False):
            self.cumulative_logprob = (self.cumulative_logprob or 0.0) + entries[token].logprob
        if end:
            self.prompt_logprobs = request.prompt_logprobs
        if progress.finish_reason:
            self.finish_reason = progress.finish_reason
            self.stop_reason = request.stop_reason


class RequestOutput:
    """Holds the replies to one prompt.

    Without streaming, they are filled in once, when all have ended. With it, they change only when the caller
    iterates or takes the result, and a caller that is slow gets several steps at once.
    """

    def __init__(
        self,
        prompt: str | None,
        prompt_token_ids: list[int],
        requests: Sequence[Request],
        streaming: bool,
        cancellations: deque[Request],  # the engine thread's queue; holding the thread would keep the model alive
    ) -> None:
        self.request_id = next(_request_ids)
        self.prompt = prompt
        self.prompt_token_ids = prompt_token_ids
        self.outputs = [CompletionOutput(index) for index in range(len(requests))]
        self.finished = False
        self.error: BaseException | None = None
        # The rest is for the engine's thread and the server.
        self.requests = requests
        self.streaming = streaming
        self.first_token_at: float | None = None
        self.step_failed = False  # whether `error` is the engine's, and not this request's own
        self.on_end: Callable[[RequestOutput], None] | None = None  # called on the engine's thread
        self.ended = _signal()
        self._update = _signal()  # It is set when there is progress that the caller has not read.
        self._lock = Lock()
        self._cancellations = cancellations
        self._progress = dict.fromkeys(requests, Progress())
        self._exhausted = False
        self._process_id = os.getpid()

    def __repr__(self) -> str:
        names = ("request_id", "prompt", "prompt_token_ids", "outputs", "finished", "error")
        return f"RequestOutput({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @property
    def avg_decoded_tokens_per_iter(self) -> float:
        """Returns the acceptance length, which is the mean number of tokens per decode step."""
        stats = SpecDecodeStats()
        for request in self.requests:
            # `dict` copies in one operation, so the engine's thread cannot add a key halfway.
            stats.steps.update(dict(request.acceptance.steps))
        return stats.length

    def result(self, timeout: float | None = None) -> Self:
        """Waits for the end, and raises `error` if there is one. After a TimeoutError the request goes on."""
        self._check_process()
        try:
            self.ended.result(timeout)
        except TimeoutError:
            raise TimeoutError(f"The reply has not ended after {timeout} s. Wait again, or call abort().") from None
        return self._read()

    async def aresult(self) -> Self:
        """Awaits the end, and raises `error` if there is one."""
        self._check_process()
        await asyncio.wrap_future(self.ended)
        return self._read()

    def abort(self) -> None:
        """Ends the replies after the step under way, as "cancelled". It does not wait for that."""
        if os.getpid() == self._process_id and not self.ended.done():
            self._cancellations.extend(self.requests)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Self:
        if self._exhausted:
            raise StopIteration
        self._check_process()
        self._update.result()
        return self._next()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Self:
        if self._exhausted:
            raise StopAsyncIteration
        self._check_process()
        await asyncio.wrap_future(self._update)
        return self._next()

    def publish(self, request: Request, text: str | None) -> None:
        """Records a request's progress, on the engine's thread. If `text` is None, the last text is kept."""
        length = len(request.tokens) - request.prompt_length
        if length and self.first_token_at is None:
            self.first_token_at = monotonic()
        if not (self.streaming or request.finish_reason):  # Waking a caller takes the GIL from the engine.
            return
        with self._lock:
            if self.ended.done():  # It has been abandoned.
                return
            text = self._progress[request].text if text is None else text
            self._progress[request] = Progress(text, length, request.finish_reason)
            self.error = self.error or request.error
            ended = all(progress.finish_reason for progress in self._progress.values())
            if ended and not self.streaming:
                self._catch_up()
            if ended:
                self.ended.set_result(None)
            if (ended or self.streaming) and not self._update.done():
                self._update.set_result(None)
            if ended and self.on_end:
                self.on_end(self)

    def abandon(self, error: BaseException) -> None:
        """Ends all the replies with an error that `publish` has raised, so that no caller waits for ever."""
        self.abort()
        with self._lock:
            if self.ended.done():  # Only `on_end` has failed, and the replies are whole.
                return
            self.error = self.error or error
            self.finished = True
            for output in self.outputs:
                output.finish_reason = output.finish_reason or "error"
            self.ended.set_result(None)
            if not self._update.done():
                self._update.set_result(None)
            if self.on_end:
                with suppress(Exception):
                    self.on_end(self)

    def _check_process(self) -> None:
        """Refuses to wait in a forked child, where no thread would ever end the wait."""
        if os.getpid() != self._process_id:
            ended = all(progress.finish_reason for progress in self._progress.values())
            require(
                ended and not self._lock.locked(),
                "This request was under way when the process was forked. Read its result in the parent process.",
            )

    def _next(self) -> Self:
        self._read()
        self._exhausted = self.finished
        return self

    def _read(self) -> Self:
        with self._lock:
            if not self.finished:
                self._catch_up()
        if self.finished and self.error:
            raise self.error
        return self

    def _catch_up(self) -> None:
        for output, (request, progress) in zip(self.outputs, self._progress.items(), strict=True):
            output._advance(progress, request)
        self.finished = all(output.finish_reason for output in self.outputs)
        if not self.finished:
            self._update = _signal()


def _signal() -> Future[None]:
    """Makes an event for both threads and asyncio. It is marked as running, so no waiter can cancel it for others."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
