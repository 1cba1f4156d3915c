"""Defines the routes, and takes each request from its socket to the engine and back."""

import asyncio
import hashlib
import hmac
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from decode.engine.engine_thread import EngineThread
from decode.engine.outputs import RequestOutput
from decode.llm import loaded_heads
from decode.server.builders.base import Builder, dumps
from decode.server.builders.choices import ChatBuilder, CompletionBuilder
from decode.server.builders.responses import ResponsesBuilder
from decode.server.config import Settings
from decode.server.errors import ApiError
from decode.server.learner import Learner
from decode.server.metrics import Metrics
from decode.server.preprocess import LARGE_BODY_BYTES, AbortCheck, Prepared, Preprocessor
from decode.server.protocol.base import Body, Json
from decode.server.protocol.chat import ChatBody
from decode.server.protocol.completions import CompletionBody
from decode.server.protocol.responses import ResponsesBody
from decode.server.recorder import Recorder
from decode.server.request_log import RequestLog, RequestRecord
from decode.server.throughput import ThroughputLog
from decode.server.token_bytes import TokenBytes
from spec_common.errors import InputError

# One step may fail for lack of memory. This many in a row means a lost device, which only a restart brings back.
MAX_CONSECUTIVE_FAILURES = 3
# Large bodies have threads of their own, so that no number of them makes a small request wait.
LARGE_BODY_THREADS = 2

Result = TypeVar("Result")
BodyHandler = Callable[[bytearray, AbortCheck], Result]


class Service:
    """Holds the route handlers and the state that they share. They run on the event loop."""

    def __init__(self, engine_thread: EngineThread, settings: Settings) -> None:
        self.engine_thread = engine_thread
        self.settings = settings
        self.capacity = engine_thread.max_batch_size + settings.max_queue  # in replies, running or waiting
        self.preprocessor = Preprocessor(engine_thread, settings, self.capacity)
        self.token_bytes = TokenBytes(self.preprocessor.source.tokenizer)
        self.metrics = Metrics(engine_thread)
        self.throughput = ThroughputLog(engine_thread)
        self.started_at = int(time.time())
        self.num_preparing = 0
        self.large_body_threads = ThreadPoolExecutor(LARGE_BODY_THREADS, "headstart-preprocess")
        self.watchers: set[asyncio.Task] = set()  # The event loop holds its tasks only weakly.
        # `serve` sets these two before the first request, if its flags ask for them.
        self.recorder: Recorder | None = None
        self.learner: Learner | None = None

    def app(self) -> ASGIApp:
        """Builds the ASGI app. Every route but /health needs the API key."""
        app = FastAPI(openapi_url=None)
        authenticated = APIRouter(dependencies=[Depends(self.check_key)])
        app.add_api_route("/health", self.health, methods=["GET", "HEAD"])
        authenticated.get("/metrics")(self.read_metrics)
        authenticated.get("/v1/models")(self.models)
        authenticated.get("/v1/models/{name:path}")(self.model)
        authenticated.post("/v1/chat/completions")(self.chat)
        authenticated.post("/v1/completions")(self.complete)
        authenticated.post("/v1/responses")(self.responses)
        authenticated.post("/tokenize")(self.tokenize)
        authenticated.post("/detokenize")(self.detokenize)
        app.include_router(authenticated)
        for error_type in (ApiError, InputError, HTTPException, Exception):
            app.add_exception_handler(error_type, self.handle_error)
        return RequestLog(app)

    async def check_key(self, request: Request) -> None:
        if self.settings.api_key is None:
            return
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        # All digests have the same length, so the time of the comparison does not reveal even the key's length.
        given = hashlib.sha256(key.strip().encode()).digest()
        expected = hashlib.sha256(self.settings.api_key.encode()).digest()
        if not hmac.compare_digest(given, expected) or scheme.lower() != "bearer":
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    async def health(self) -> Response:
        if self.engine_thread.rank_failure:
            raise ApiError.rank_failure()
        failures = self.engine_thread.failures
        if failures >= MAX_CONSECUTIVE_FAILURES:
            raise ApiError(503, f"The last {failures} steps failed. Read the log, and restart the server.")
        return _json({"status": "ok"})

    async def read_metrics(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return _json({"object": "list", "data": [self._model_card()]})

    async def model(self, name: str) -> Response:
        self.preprocessor.check_model(name)
        return _json(self._model_card())

    async def chat(self, request: Request) -> Response:
        return await self._respond(request, ChatBody, ChatBuilder)

    async def complete(self, request: Request) -> Response:
        return await self._respond(request, CompletionBody, CompletionBuilder)

    async def responses(self, request: Request) -> Response:
        return await self._respond(request, ResponsesBody, ResponsesBuilder)

    async def tokenize(self, request: Request) -> Response:
        return await self._answer(request, self.preprocessor.tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._answer(request, self.preprocessor.detokenize)

    async def handle_error(self, request: Request, error: Exception) -> Response:
        """Turns any exception into an error response in OpenAI's format."""
        if isinstance(error, HTTPException):
            error = _routing_error(request, error)
        api_error = self._record_error(error, request)
        return _json(api_error.body, api_error.status, api_error.headers)

    def _model_card(self) -> Json:
        return {
            "id": self.settings.served_model_name,
            "object": "model",
            "created": self.started_at,
            "owned_by": "headstart",
            "max_model_len": self.preprocessor.context,
            "heads": [identity._asdict() for identity in loaded_heads(self.engine_thread.engine.drafter)],
        }

    async def _answer(self, request: Request, handle: BodyHandler[Json]) -> Response:
        """Answers a request that needs no engine."""
        response, _ = await self._preprocess(request, lambda raw, check_abort: _json(handle(raw, check_abort)))
        return response

    async def _respond(self, request: Request, body_type: type[Body], builder_type: type[Builder]) -> Response:
        prepared, watcher = await self._preprocess(request, partial(self.preprocessor.prepare, body_type))
        body = prepared.body
        outputs = prepared.outputs
        self._check_capacity(self.num_preparing + body.num_replies)
        builder = builder_type(prepared, self.settings.served_model_name, self.token_bytes)
        self._submit(prepared, watcher, _record(request))

        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # A proxy must not buffer the chunks.
            return StreamingResponse(self._events(builder, request), headers=headers, media_type="text/event-stream")
        try:
            for output in outputs:
                await output
        except Exception as error:  # The engine's thread has logged it.
            raise ApiError.of(error) from None
        return Response(await asyncio.to_thread(builder.full_response), media_type="application/json")

    async def _preprocess(self, request: Request, handle: BodyHandler[Result]) -> tuple[Result, asyncio.Task]:
        """Reads the body and handles it on another thread, unless the client disconnects first.

        It also returns the task that watches the connection.
        """
        raw = await self._read_body(request)
        # The request counts as one reply until its body has been parsed.
        self._check_capacity(self.num_preparing + 1)
        watcher = self._watch_connection(request)

        def check_abort(num_replies: int) -> None:
            if _record(request).is_closed:
                raise ApiError.client_disconnected()
            self._check_capacity(num_replies)

        if self.learner:
            self.learner.hold()
        threads = self.large_body_threads if len(raw) > LARGE_BODY_BYTES else None
        work = asyncio.get_running_loop().run_in_executor(threads, _try_handling, handle, raw, check_abort)
        self.num_preparing += 1
        try:
            await asyncio.wait([work, watcher], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.num_preparing -= 1
            if self.learner:
                self.learner.release()
            work.cancel()  # Queued work never starts, and running work stops at its next `check_abort`.
        if watcher.done():
            raise ApiError.client_disconnected()
        result = work.result()
        if isinstance(result, ApiError):
            raise result.copy()  # `result` itself would form a cycle with this frame, which holds the body.
        return result, watcher

    async def _read_body(self, request: Request) -> bytearray:
        raw = bytearray()
        limit = self.settings.max_body_bytes

        def check_size(size: int) -> None:
            if size > limit:
                raise ApiError(413, f"The body is over {limit} bytes. Send less, or raise --max-body-bytes.")

        check_size(int(request.headers.get("Content-Length", 0)))
        try:
            async for part in request.stream():
                raw += part
                check_size(len(raw))
        except ClientDisconnect:
            _record(request).is_closed = True
            raise ApiError.client_disconnected() from None
        return raw

    def _check_capacity(self, num_replies: int) -> None:
        if self.engine_thread.closed:
            raise ApiError.shutting_down()
        if self.engine_thread.load + num_replies > self.capacity:
            message = f"The queue is full: the server holds {self.capacity} replies at once. Try again shortly."
            raise ApiError(429, message, code="queue_full")

    def _watch_connection(self, request: Request) -> asyncio.Task:
        """Returns a task that ends when the client has disconnected or has its response."""

        async def watch() -> None:
            await request.receive()  # After the body, the only ASGI message is `http.disconnect`.
            _record(request).is_closed = True

        watcher = asyncio.create_task(watch())
        self.watchers.add(watcher)
        watcher.add_done_callback(self.watchers.discard)
        return watcher

    def _submit(self, prepared: Prepared, watcher: asyncio.Task, record: RequestRecord) -> None:
        """Hands the requests to the engine, and aborts them when the connection closes."""
        outputs = prepared.outputs

        def abort(_: asyncio.Task) -> None:
            for output in outputs:
                output.abort()

        record.outputs = outputs
        has_reply = not prepared.body.is_prompt_only
        for output in outputs:
            output.on_end = partial(self._on_end, arrived_at=record.arrived_at, has_reply=has_reply)
            self.throughput.start(output)
            if self.learner:
                self.learner.hold()
        self.engine_thread.submit(outputs)
        watcher.add_done_callback(abort)

    def _on_end(self, output: RequestOutput, arrived_at: float, has_reply: bool) -> None:
        if self.learner:
            self.learner.release()
        if self.recorder and has_reply:
            self.recorder.add(output)
        self.throughput.end(output)
        self.metrics.record(output, arrived_at)

    async def _events(self, builder: Builder, request: Request) -> AsyncIterator[str]:
        """Yields the server-sent events of a streamed response."""
        try:
            async for event in builder.events():
                yield event
        except Exception as error:  # The status has been sent, so clients look for errors in the stream.
            if not isinstance(error, ApiError) and not any(error is output.error for output in builder.outputs):
                logging.getLogger(__name__).exception("A streamed response could not be built.")
            yield builder.error_events(self._record_error(error, request))

    def _record_error(self, error: Exception, request: Request) -> ApiError:
        """Notes an error for the metrics and the log, unless the client has left, and returns it as an `ApiError`."""
        api_error = ApiError.of(error)
        record = _record(request)
        if not record.is_closed:
            self.metrics.errors.labels(api_error.status).inc()
            record.error = api_error.copy()
        return api_error


def _record(request: Request) -> RequestRecord:
    return RequestRecord.of(request.scope)


def _try_handling(handle: BodyHandler[Result], raw: bytearray, check_abort: AbortCheck) -> Result | ApiError:
    """Returns an error without its traceback, which would keep the body in memory until a garbage collection."""
    try:
        return handle(raw, check_abort)
    except (ApiError, InputError) as error:
        return ApiError.of(error).copy()


def _routing_error(request: Request, error: HTTPException) -> ApiError:
    """Explains an unknown path or a wrong method."""
    headers = dict(error.headers or {})
    allowed_methods = headers.get("Allow")
    advice = f"Use {allowed_methods}" if allowed_methods else "Use a base URL that ends in /v1"
    requested = f"{request.method} {request.scope['path']:.80}"
    api_error = ApiError(error.status_code, f"{error.detail}: {requested}. {advice}.")
    api_error.headers = headers
    return api_error


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(dumps(content), status, headers, media_type="application/json")
