"""Gives each request an id, and logs one line when it ends. No line holds a prompt or a reply."""

import json
import logging
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from decode.engine.outputs import RequestOutput
from decode.server.errors import ApiError
from decode.server.throughput import TokenTotals

REQUEST_ID_HEADER = "x-request-id"
VALID_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:/=+-]{1,128}")
POLLED_PATHS = ("/health", "/metrics")
CLIENT_CLOSED = 499  # This is nginx's status for a client that has left. It is only logged.

logger = logging.getLogger(__name__)


@dataclass
class RequestRecord:
    """Collects what the routes learn about a request."""

    request_id: str
    arrived_at: float = field(default_factory=monotonic)
    status: int | None = None  # as it was sent
    is_answered: bool = False  # whether all of the response was sent while the client was there
    is_closed: bool = False  # whether the client has disconnected or has its response
    error: ApiError | None = None
    outputs: Sequence[RequestOutput] = ()

    @staticmethod
    def of(scope: Scope) -> "RequestRecord":
        return scope["headstart.record"]


class RequestLog:
    """Wraps an ASGI app from outside, so that it also sees the response to an unexpected exception."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        record = RequestRecord(_request_id(scope))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                MutableHeaders(scope=message)[REQUEST_ID_HEADER] = record.request_id
            elif not message.get("more_body"):
                record.is_answered = not record.is_closed
            await send(message)

        try:
            await self.app({**scope, "headstart.record": record}, receive, send_with_id)
        finally:
            _log(scope, record)
            record.outputs = ()  # The record may wait in a reference cycle for the garbage collector.


def _request_id(scope: Scope) -> str:
    """Returns the client's id for the request if that is safe in a header and a log, and else a new one."""
    given = Headers(scope=scope).get(REQUEST_ID_HEADER, "")
    return given if VALID_REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"


def _log(scope: Scope, record: RequestRecord) -> None:
    error = record.error
    if error:
        level = logging.ERROR if error.status >= 500 else logging.WARNING
    else:
        level = logging.DEBUG if scope["path"] in POLLED_PATHS else logging.INFO
    if not logger.isEnabledFor(level):
        return
    # A stream that fails has been sent with status 200.
    status = error.status if error else record.status if record.is_answered else CLIENT_CLOSED
    fields = {"id": record.request_id, "seconds": f"{monotonic() - record.arrived_at:.3f}"}
    if scope.get("client"):
        fields["client"] = quote(scope["client"][0][:80], safe=":")
    if record.outputs:
        fields |= _generation_fields(record)
    if error:
        fields["error"] = json.dumps(str(error))
    details = " ".join(f"{name}={value}" for name, value in fields.items())
    logger.log(level, "%s %s %s %s", scope["method"], quote(scope["path"][:80]), status, details)


def _generation_fields(record: RequestRecord) -> dict[str, str]:
    outputs = record.outputs
    totals = TokenTotals.of(outputs)
    reasons = {request.finish_reason or "cancelled" for output in outputs for request in output.requests}
    fields = {
        "prompt_tokens": str(sum(len(output.prompt_token_ids) for output in outputs)),
        "cached_tokens": str(totals.cached),
        "completion_tokens": str(totals.generated),
        "acceptance_length": f"{totals.acceptance_length:.2f}",
        "finish": ",".join(sorted(reasons)),
    }
    first_tokens_at = [output.first_token_at for output in outputs if output.first_token_at is not None]
    if first_tokens_at:
        fields["first_token_seconds"] = f"{min(first_tokens_at) - record.arrived_at:.3f}"
    return fields
