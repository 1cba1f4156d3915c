"""The routes, and a request's way from its socket to the engine and back."""

import asyncio
import hashlib
import hmac
import json
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from decode.outputs import RequestOutput
from decode.server.answers import Answer, ChatAnswer, CompletionAnswer
from decode.server.command import Settings
from decode.server.errors import ApiError
from decode.server.intake import Intake
from decode.server.metrics import Metrics
from decode.server.schema import Body, ChatBody, CompletionBody
from decode.server.spelling import Spelling
from decode.worker import Worker
from heads.errors import InputError

# One step may fail for want of memory. This many in a row means a lost device, which only a restart brings back.
FAILURES_WHEN_BROKEN = 3


class Service:
    def __init__(self, worker: Worker, settings: Settings) -> None:
        self.worker, self.settings = worker, settings
        self.capacity = worker.max_batch_size + settings.max_queue
        self.intake = Intake(worker, settings.served_model_name, self.capacity)
        self.spelling, self.metrics = Spelling(self.intake.source.tokenizer), Metrics(worker)
        self.card = {
            "id": settings.served_model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "headstart",
            "max_model_len": self.intake.context,
        }
        self.preparing = 0
        self.watchers: set[asyncio.Task] = set()  # the event loop holds its tasks only weakly

    def app(self) -> FastAPI:
        app, keyed = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(self.check_key)])
        app.add_api_route("/health", self.health, methods=["GET", "HEAD"])
        keyed.get("/metrics")(self.read_metrics)
        keyed.get("/v1/models")(self.models)
        keyed.get("/v1/models/{name:path}")(self.model)
        keyed.post("/v1/chat/completions")(self.chat)
        keyed.post("/v1/completions")(self.complete)
        app.include_router(keyed)
        for kind in (ApiError, InputError, HTTPException, Exception):
            app.add_exception_handler(kind, self.refuse)
        return app

    async def check_key(self, request: Request) -> None:
        if self.settings.api_key is None:
            return
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        # Digests have one length, so the time of the comparison does not tell even that of the key.
        given, needed = (hashlib.sha256(text.encode()).digest() for text in (key.strip(), self.settings.api_key))
        if not hmac.compare_digest(given, needed) or scheme.lower() != "bearer":
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    async def health(self) -> Response:
        if self.worker.failures >= FAILURES_WHEN_BROKEN:
            raise ApiError(503, f"The last {self.worker.failures} steps failed. Read the log, and restart the server.")
        return _json({"status": "ok"})

    async def read_metrics(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return _json({"object": "list", "data": [self.card]})

    async def model(self, name: str) -> Response:
        self.intake.check_model(name)
        return _json(self.card)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody, ChatAnswer)

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody, CompletionAnswer)

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            asked, headers = f"{request.method} {request.scope['path']:.80}", dict(error.headers or {})
            advice = f"Use {allowed}" if (allowed := headers.get("Allow")) else "Use a base URL that ends in /v1"
            error = ApiError(error.status_code, f"{error.detail}: {asked}. {advice}.")
            error.headers = headers
        refusal = self._counted(error, request)
        return _json(refusal.body, refusal.status, refusal.headers)

    async def _answer(self, request: Request, body_kind: type[Body], answer_kind: type[Answer]) -> Response:
        arrived_at, raw = time.monotonic(), await self._read(request)
        self._check_room(1)  # before the work of tokenizing, and again when the number of replies is known
        self.preparing += 1
        try:
            body, outputs = await asyncio.to_thread(self.intake.prepare, body_kind, raw)
        finally:
            self.preparing -= 1
        self._check_room(len(outputs) * body.n)
        self._start(outputs, request, arrived_at)

        answer = answer_kind(body, outputs, self.settings.served_model_name, self.spelling)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or a proxy would gather the chunks
            return StreamingResponse(self._events(answer, request), headers=headers, media_type="text/event-stream")
        try:
            for output in outputs:
                await output
        except Exception as error:  # the worker has logged it
            raise ApiError.of(error) from None
        return await asyncio.to_thread(lambda: _json(answer.whole()))  # with logprobs it may be megabytes

    async def _read(self, request: Request) -> bytearray:
        raw, limit = bytearray(), self.settings.max_body_bytes

        def check(size: int) -> None:
            if size > limit:
                raise ApiError(413, f"The body is over {limit} bytes. Send less, or raise --max-body-bytes.")

        check(int(request.headers.get("Content-Length", 0)))
        try:
            async for part in request.stream():
                raw += part
                check(len(raw))
        except ClientDisconnect:
            request.state.over = True
            raise ApiError(400, "The connection closed before the body ended.") from None
        return raw

    def _check_room(self, replies: int) -> None:
        if self.worker.closed:
            raise ApiError.stopping()
        if self.worker.load + self.preparing + replies > self.capacity:
            message = f"The queue is full: the server holds {self.capacity} replies at once. Try again shortly."
            raise ApiError(429, message, code="queue_full")

    def _start(self, outputs: Sequence[RequestOutput], request: Request, arrived_at: float) -> None:
        async def watch() -> None:
            try:
                await request.receive()  # after the body, the one message is that the client left or the answer ended
                request.state.over = True
            finally:
                for output in outputs:
                    output.abort()

        for output in outputs:
            output.on_end = partial(self.metrics.record, arrived_at=arrived_at)
        self.worker.submit(outputs)
        self.watchers.add(watcher := asyncio.create_task(watch()))
        watcher.add_done_callback(self.watchers.discard)

    async def _events(self, answer: Answer, request: Request) -> AsyncIterator[str]:
        try:
            async for chunk in answer.chunks():
                yield f"data: {_dumps(chunk)}\n\n"
        except Exception as error:  # the status has been sent, so clients look for errors in the stream
            yield f"data: {_dumps(self._counted(error, request).body)}\n\n"
        yield "data: [DONE]\n\n"

    def _counted(self, error: Exception, request: Request) -> ApiError:
        refusal = ApiError.of(error)
        if not hasattr(request.state, "over"):  # a client that leaves is no error
            self.metrics.errors.labels(refusal.status).inc()
        return refusal


def _dumps(content: Any) -> str:
    """In ASCII, since some clients also split a stream at Unicode's line separators."""
    return json.dumps(content, separators=(",", ":"))


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_dumps(content), status, headers, media_type="application/json")
