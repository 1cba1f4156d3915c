"""Runs an engine on a background thread, for callers on any other thread.

The thread lives only while there are requests. So an idle engine is plain data, which is freed when it is dropped.
"""

import atexit
import ctypes
import logging
import operator
import os
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from dataclasses import replace
from hashlib import blake2b
from threading import Lock, Thread, current_thread
from typing import Any
from weakref import WeakSet

from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.engine.engine import Engine
from decode.engine.outputs import RequestOutput
from decode.parallel.lifeline import RankFailure
from spec_common.errors import InputError, require

Prompt = str | list[int] | Mapping[str, Any]

SHUT_DOWN = "This LLM has been shut down. Make another."
OMP_PAUSE_SOFT = 1
SETTLE_SECONDS = 5  # how long a fork waits for a thread that has no requests left to end
_engine_threads: WeakSet["EngineThread"] = WeakSet()


class EngineThread:
    """Takes requests from any thread, steps the engine while there are any, and publishes their outputs."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.max_batch_size = engine.config.max_batch_size
        self.closed = False
        self.failures = 0  # the iterations that have raised since a decode step last gave tokens
        self._outputs: dict[Request, RequestOutput] = {}  # of the requests that have not ended
        self._arrivals: list[Request] = []
        self._cancellations: deque[Request] = deque()
        self._calls: deque[tuple[Callable[[], None], Future[None]]] = deque()  # to be made between two steps
        self._lock = Lock()
        self._thread: Thread | None = None
        self._fork_refusal: str | None = None  # why this process, a forked child, cannot use the engine
        _engine_threads.add(self)
        _release_openmp_threads()

    @property
    def load(self) -> int:
        """Returns the number of requests that are running or waiting."""
        return len(self._outputs)

    @property
    def rank_failure(self) -> str | None:
        """Says why a sharded target's ranks have ended, after which every request fails."""
        return self.engine.runner.rank_failure

    def prepare(self, prompt: Prompt, params: SamplingParams, streaming: bool = False) -> RequestOutput:
        """Tokenises and checks a prompt, on the caller's thread. Nothing runs before `submit`."""
        self._check_process()
        if not isinstance(params, SamplingParams):
            raise InputError(f"sampling_params is {params!r:.80}. Give a SamplingParams.")
        text, ids = self.encode(prompt, params.add_special_tokens)
        checked = replace(params)  # The caller may have changed it since it was made, and may change it again.
        return self.prepare_ids(ids, checked, streaming, text)

    def prepare_ids(
        self, ids: list[int], params: SamplingParams, streaming: bool = False, text: str | None = None
    ) -> RequestOutput:
        """Makes a request of each reply. The prompt and `params` are checked once, however many replies there are."""
        first = self.engine.request(ids, _reply_params(params, 0))
        others = [first.with_params(_reply_params(params, index)) for index in range(1, params.n)]
        return RequestOutput(text, ids, [first, *others], streaming, self._cancellations)

    def encode(self, prompt: Any, add_special_tokens: bool) -> tuple[str | None, list[int]]:
        """Returns a prompt's text, or None if it was given as token ids, and its token ids."""
        require(
            not (isinstance(prompt, Mapping) and "multi_modal_data" in prompt),
            "The prompt has multi_modal_data, and only text is supported, also by a vision-language model. Remove it.",
        )
        if isinstance(prompt, Mapping) and set(prompt) in ({"prompt"}, {"prompt_token_ids"}):
            (prompt,) = prompt.values()
        if isinstance(prompt, str):
            try:
                prompt.encode()
            except UnicodeEncodeError:
                raise InputError("The prompt has a lone surrogate, which is not valid Unicode. Remove it.") from None
            return prompt, self.engine.target.source.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        try:
            return None, list(map(operator.index, prompt))
        except TypeError:
            raise InputError(
                f"The prompt is {prompt!r:.80}. Give a text, a list of token ids, "
                'or a dict with just "prompt" or "prompt_token_ids".'
            ) from None

    def submit(self, outputs: Sequence[RequestOutput]) -> None:
        """Queues the requests, which reach the engine in order and in one iteration. Starts the thread if needed."""
        self._check_process()
        arrivals = {request: output for output in outputs for request in output.requests}
        with self._lock:
            require(not self.closed, SHUT_DOWN)
            self._outputs |= arrivals
            self._arrivals += arrivals
            self._ensure_thread()

    def call_between_steps(self, function: Callable[[], None]) -> None:
        """Runs a function on the engine's thread while no step is under way. It waits, and raises what that raises."""
        self._check_process()
        _release_openmp_threads()  # The caller may have computed what the function needs.
        done: Future[None] = Future()
        with self._lock:
            require(not self.closed, SHUT_DOWN)
            require(self._thread is not current_thread(), "This cannot be done during a step. Use another thread.")
            self._calls.append((function, done))
            self._ensure_thread()
        done.result()

    def shutdown(self) -> None:
        """Cancels every request, and waits for the step under way."""
        with self._lock:
            self.closed = True
            thread = self._thread
            self._cancellations.extend(self._outputs)
        if thread and thread is not current_thread():
            thread.join()

    def before_fork(self) -> None:
        """Lets a thread end whose last reply has just been delivered, so that the child finds an idle engine."""
        thread = self._thread
        if thread and thread is not current_thread() and not self._outputs:
            thread.join(SETTLE_SECONDS)

    def after_fork_in_child(self) -> None:
        """Forgets the parent's thread, which does not exist here and may have been halfway through a step."""
        if self.engine.target.device.type != "cpu":
            self._fork_refusal = "This LLM is on a GPU, which a forked process cannot use."
        elif self.engine.target.source.tensor_parallel is not None:
            self._fork_refusal = "This LLM has other ranks, which follow only the process that made it."
        elif self._thread or self._lock.locked():
            self._fork_refusal = "This process was forked while the LLM was generating, so its copy is unusable."
        self._lock = Lock()
        self._thread = None

    def _check_process(self) -> None:
        if self._fork_refusal:
            raise InputError(f'{self._fork_refusal} Start the process with "spawn", and make an LLM in it.')

    def _ensure_thread(self) -> None:
        """Starts the thread if it is not running. The caller holds the lock."""
        if self._thread is None:
            _release_openmp_threads()
            thread = Thread(target=self._run, name="headstart-engine", daemon=True)
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        while True:
            with self._lock:
                if self._thread is not current_thread():  # Ctrl-C came while this thread was being started.
                    return
                if not self._outputs and not self._calls:
                    self._thread = None
                    return
                arrivals = self._arrivals
                self._arrivals = []
                num_cancellations = len(self._cancellations)  # A later one may be for a request that has not arrived.
            try:
                self._run_iteration(arrivals, num_cancellations)
            except BaseException as error:  # A user's drafter may raise anything, and callers are waiting.
                self._fail_all(error)

    def _run_iteration(self, arrivals: list[Request], num_cancellations: int) -> None:
        for request in arrivals:
            self.engine.submit(request)
        for _ in range(num_cancellations):
            request = self._cancellations.popleft()  # If a drafter raises below, the others stay queued.
            if request in self._outputs:
                self.engine.cancel(request)
                self._report(request)
        if self._calls:
            self._make_call()
            return
        for request in self.engine.step():
            if request.acceptance.steps:  # A successful prefill does not show that decode steps work.
                self.failures = 0
            self._report(request)

    def _make_call(self) -> None:
        for request in self.engine.settle():
            self._report(request)
        function, done = self._calls.popleft()
        try:
            function()
        except BaseException as error:  # It is the caller's, and no fault of the requests.
            traceback.clear_frames(error.__traceback__)
            done.set_exception(error)
        else:
            done.set_result(None)

    def _report(self, request: Request, with_text: bool = True) -> None:
        output = self._outputs[request]
        text = request.settled_text if with_text and (output.streaming or request.finish_reason) else None
        if request.error and not output.step_failed:
            logging.getLogger(__name__).error("Request %d failed: %r", output.request_id, request.error)
        if request.finish_reason:
            with self._lock:
                del self._outputs[request]
        try:
            output.publish(request, text)
        except Exception as error:  # The request may have left `_outputs`, so `_fail_all` would not end the waiting.
            logging.getLogger(__name__).error("Request %d could not be delivered.", output.request_id, exc_info=error)
            output.abandon(error)

    def _fail_all(self, error: Any) -> None:
        """Fails the running requests, since the error cannot be traced to one. This empties the batch."""
        if not isinstance(error, RankFailure):  # That says its own cause, and recurs with every request.
            logging.getLogger(__name__).error("A step failed, and with it the requests under way.", exc_info=error)
        traceback.clear_frames(error.__traceback__)  # The frames hold the step's tensors.
        self.failures += 1
        self.engine.discard_pending_step()
        scheduler = self.engine.scheduler
        with self._lock:
            spared = set(self._arrivals)
            # Waiting requests are not at fault, unless nothing ran: then the next iteration would fail in the same way.
            if scheduler.running:
                spared.update(scheduler.waiting)
            failed = [(request, output) for request, output in self._outputs.items() if request not in spared]
        for request, output in failed:
            request.fail(error)
            with suppress(Exception):  # The drafter may raise again, but by then the pages are free.
                self.engine.cancel(request)
            output.step_failed = True
            self._report(request, with_text=False)


def _reply_params(params: SamplingParams, index: int) -> SamplingParams:
    """Returns the parameters of one of the `n` replies. They share their lists with `params`."""
    own = copy(params)
    own.n = 1
    own.seed = _reply_seed(params.seed, index)
    if params.n > 1:  # Replies that shared one sampled draft would each be valid samples, but would be correlated.
        own.draft_logits = None
    return own


def _reply_seed(seed: int | None, index: int) -> int | None:
    """Derives the seed of one of `n` replies. It hashes, since with seed + index nearby seeds would share replies."""
    if seed is None or index == 0:
        return seed
    return int.from_bytes(blake2b(f"{seed} {index}".encode(), digest_size=8).digest())


def _release_openmp_threads() -> None:
    """Ends the calling thread's OpenMP worker threads, which come back when it next needs them.

    GNU OpenMP keeps a team for each thread that has run parallel work. Once the teams together outnumber the
    cores, its threads sleep at every barrier instead of spinning, and a step has hundreds of barriers.
    """
    with suppress(AttributeError, OSError, TypeError):  # no OpenMP 5 in this process
        ctypes.CDLL(None).omp_pause_resource_all(OMP_PAUSE_SOFT)


def _before_fork() -> None:
    for engine_thread in list(_engine_threads):
        engine_thread.before_fork()
    # A child inherits the record of this thread's OpenMP team but not its threads, and would wait for them for ever.
    _release_openmp_threads()


def _after_fork_in_child() -> None:
    for engine_thread in list(_engine_threads):
        engine_thread.after_fork_in_child()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


@atexit.register
def _shut_down_all() -> None:
    """A daemon thread that is inside torch when Python ends aborts the process."""
    for engine_thread in list(_engine_threads):
        engine_thread.shutdown()
