"""The routes, and a request's way from its socket to the engine and back."""

import asyncio
import hashlib
import hmac
import json
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from decode.engine.engine_thread import EngineThread
from decode.engine.outputs import RequestOutput
from decode.server.config import Settings
from decode.server.errors import ApiError
from decode.server.metrics import Metrics
from decode.server.preprocess import LARGE_BODY_BYTES, Checkpoint, Prepared, Preprocessor
from decode.server.protocol import Body, ChatBody, CompletionBody
from decode.server.responses import Answer, ChatAnswer, CompletionAnswer
from decode.server.token_bytes import TokenBytes
from spec_common.errors import InputError

# One step may fail for want of memory. This many in a row means a lost device, which only a restart brings back.
FAILURES_WHEN_BROKEN = 3
# Large bodies have threads of their own, so that no number of them makes a small request wait.
LARGE_BODY_THREADS = 2


class Service:
    def __init__(self, engine_thread: EngineThread, settings: Settings) -> None:
        self.engine_thread, self.settings = engine_thread, settings
        self.capacity = engine_thread.max_batch_size + settings.max_queue
        self.intake = Preprocessor(engine_thread, settings, self.capacity)
        self.spelling, self.metrics = TokenBytes(self.intake.source.tokenizer), Metrics(engine_thread)
        self.card = {
            "id": settings.served_model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "headstart",
            "max_model_len": self.intake.context,
        }
        self.preparing = 0
        self.large_body_threads = ThreadPoolExecutor(LARGE_BODY_THREADS, "headstart-intake")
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
        if self.engine_thread.failures >= FAILURES_WHEN_BROKEN:
            raise ApiError(
                503, f"The last {self.engine_thread.failures} steps failed. Read the log, and restart the server."
            )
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
        self._check_room(self.preparing + 1)  # and again when the number of replies is known
        watcher = self._watch(request)
        body, outputs = await self._prepare(request, body_kind, raw, watcher)
        self._check_room(self.preparing + body.replies)
        self._start(outputs, watcher, arrived_at)

        answer = answer_kind(body, outputs, self.settings.served_model_name, self.spelling)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or a proxy would gather the chunks
            return StreamingResponse(self._events(answer, request), headers=headers, media_type="text/event-stream")
        try:
            for output in outputs:
                await output
        except Exception as error:  # the worker has logged it
            raise ApiError.of(error) from None
        return await asyncio.to_thread(_whole_response, answer)

    async def _prepare(self, request: Request, kind: type[Body], raw: bytearray, watcher: asyncio.Task) -> Prepared:
        def checkpoint(replies: int) -> None:
            if hasattr(request.state, "over"):
                raise ApiError.client_left()
            self._check_room(replies)

        threads = self.large_body_threads if len(raw) > LARGE_BODY_BYTES else None
        work = asyncio.get_running_loop().run_in_executor(threads, self._try_prepare, kind, raw, checkpoint)
        self.preparing += 1
        try:
            await asyncio.wait([work, watcher], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.preparing -= 1
            work.cancel()  # work that has not begun never does, and the rest stops at its next checkpoint
        if watcher.done():
            raise ApiError.client_left()
        result = work.result()
        if isinstance(result, ApiError):
            raise result.copy()  # `result` itself would form a cycle with this frame, and so keep the body
        return result

    def _try_prepare(self, kind: type[Body], raw: bytearray, checkpoint: Checkpoint) -> Prepared | ApiError:
        """Returns a refusal without its traceback, which would keep the body in memory until a collection."""
        try:
            return self.intake.prepare(kind, raw, checkpoint)
        except (ApiError, InputError) as error:
            return ApiError.of(error).copy()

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
            raise ApiError.client_left() from None
        return raw

    def _check_room(self, replies: int) -> None:
        if self.engine_thread.closed:
            raise ApiError.stopping()
        if self.engine_thread.load + replies > self.capacity:
            message = f"The queue is full: the server holds {self.capacity} replies at once. Try again shortly."
            raise ApiError(429, message, code="queue_full")

    def _watch(self, request: Request) -> asyncio.Task:
        """Returns a task that ends when the client has left or has been answered."""

        async def watch() -> None:
            await request.receive()  # after the body, that is the only message
            request.state.over = True

        watcher = asyncio.create_task(watch())
        self.watchers.add(watcher)
        watcher.add_done_callback(self.watchers.discard)
        return watcher

    def _start(self, outputs: Sequence[RequestOutput], watcher: asyncio.Task, arrived_at: float) -> None:
        def abort(_: asyncio.Task) -> None:
            for output in outputs:
                output.abort()

        for output in outputs:
            output.on_end = partial(self.metrics.record, arrived_at=arrived_at)
        self.engine_thread.submit(outputs)
        watcher.add_done_callback(abort)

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


def _whole_response(answer: Answer) -> Response:
    """Encodes one choice at a time. They may be megabytes each, and no other thread runs during a call of `dumps`."""
    content = answer.whole()
    choices = ",".join(_dumps(choice) for choice in content.pop("choices"))
    other_fields = _dumps(content).removesuffix("}")
    return Response(f'{other_fields},"choices":[{choices}]}}', media_type="application/json")


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_dumps(content), status, headers, media_type="application/json")
