"""Writes finished replies to a recording, on a thread of its own, so that no disk can hold up or fail a request."""

import logging
from queue import SimpleQueue
from threading import Thread
from typing import Self

from decode.core.request import Request
from decode.engine.outputs import RequestOutput
from decode.server.metrics import Metrics
from spec_common.recording import RecordedRequest, RecordingWriter

MAX_UNWRITTEN = 4096  # Beyond this many, replies are dropped, or a disk that hangs would fill the memory.
CLOSING_SECONDS = 2

logger = logging.getLogger(__name__)


class Recorder:
    """Runs its thread inside a `with` block, and writes what is still queued when that ends."""

    def __init__(self, writer: RecordingWriter, metrics: Metrics) -> None:
        self.writer = writer
        self.replies = metrics.counter("recorded_replies", "Finished replies, by whether they were recorded.", "result")
        for result in ("written", "too_large", "failed"):
            self.replies.labels(result)
        self._num_lost = 0  # since a write last succeeded
        self._is_dropping = False
        metrics.gauge("recording_failing", "1 while replies cannot be recorded.", self._is_failing)
        self._has_met_large_reply = False
        self._unwritten: SimpleQueue[RecordedRequest | None] = SimpleQueue()
        self._thread = Thread(target=self._run, name="headstart-recorder", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._unwritten.put(None)
        self._thread.join(CLOSING_SECONDS)

    def add(self, output: RequestOutput) -> None:
        """Queues those of a prompt's replies that were neither cancelled nor failed. The engine's thread calls this."""
        for request in output.requests:
            if request.finish_reason not in ("stop", "length"):
                continue
            is_full = self._unwritten.qsize() >= MAX_UNWRITTEN
            if is_full and not self._is_dropping:
                logger.error("Writing to %s cannot keep up, so replies are not being recorded.", self.writer.folder)
            self._is_dropping = is_full
            if is_full:
                self.replies.labels("failed").inc()
            else:
                self._unwritten.put(_recorded(request))

    def _is_failing(self) -> bool:
        return self._num_lost > 0 or self._is_dropping

    def _run(self) -> None:
        while request := self._unwritten.get():
            self.replies.labels(self._write(request)).inc()

    def _write(self, request: RecordedRequest) -> str:
        """Returns the result's label. It logs a problem once, when it begins."""
        folder = self.writer.folder
        try:
            number = self.writer.append(request)
        except OSError as error:
            if not self._num_lost:
                logger.error(
                    "Cannot record in %s: %s. Serving goes on, and so will recording once that is fixed.",
                    folder,
                    error.strerror,
                )
            self._num_lost += 1
            return "failed"
        if number is None:
            if not self._has_met_large_reply:
                logger.warning("A request alone exceeds --max-record-bytes. Such requests are not recorded.")
            self._has_met_large_reply = True
            return "too_large"
        if self._num_lost:
            logger.warning("Recording in %s has resumed. Replies that were lost: %d.", folder, self._num_lost)
            self._num_lost = 0
        return "written"


def _recorded(request: Request) -> RecordedRequest:
    params = request.params
    return RecordedRequest(
        tokens=request.tokens,
        prompt_length=request.prompt_length,
        temperature=params.effective_temperature,
        seed=request.seed,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        finish_reason=str(request.finish_reason),
    )
