"""Holds what the responses of all routes share: the interface, the order of updates, and the token counts."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any, NamedTuple, Self

from decode.engine.outputs import RequestOutput
from decode.server.errors import ApiError
from decode.server.preprocess import Prepared
from decode.server.token_bytes import TokenBytes


class Usage(NamedTuple):
    """Counts the tokens of a request, as far as its outputs have been read."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int

    @classmethod
    def of(cls, outputs: Sequence[RequestOutput]) -> Self:
        return cls(
            prompt_tokens=sum(len(output.prompt_token_ids) for output in outputs),
            cached_tokens=sum(output.requests[0].num_cached_tokens for output in outputs),
            completion_tokens=sum(reply.length for output in outputs for reply in output.outputs),
        )


class Builder(ABC):
    """Builds the response to one HTTP request.

    A full response is built like a stream, from the outputs' `_diff` fields. Without streaming, those hold everything.
    """

    def __init__(self, prepared: Prepared, model: str, token_bytes: TokenBytes) -> None:
        self.prepared = prepared
        self.body = prepared.body
        self.outputs = prepared.outputs
        self.model = model
        self.token_bytes = token_bytes

    @abstractmethod
    def full_response(self) -> str:
        """Returns the response without streaming, as JSON. Every output must have finished."""

    @abstractmethod
    def events(self) -> AsyncIterator[str]:
        """Yields the server-sent events of a streamed response."""

    @abstractmethod
    def error_events(self, error: ApiError) -> str:
        """Returns the events that end a stream which has failed."""

    async def _updated_prompts(self) -> AsyncGenerator[int, None]:
        """Yields the index of a prompt whenever its replies have gained tokens or ended."""
        pending = {asyncio.ensure_future(anext(output)): index for index, output in enumerate(self.outputs)}
        try:
            while pending:
                ready, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for future in ready:
                    prompt_index = pending.pop(future)
                    output = future.result()
                    yield prompt_index
                    if not output.finished:
                        pending[asyncio.ensure_future(anext(output))] = prompt_index
        finally:
            for future in pending:
                future.cancel()


def check_succeeded(output: RequestOutput) -> None:
    """Raises if a reply has failed or was cancelled."""
    if output.error:
        raise output.error
    # Either the server is shutting down, or the client has disconnected and will not read this.
    if any(reply.finish_reason == "cancelled" for reply in output.outputs):
        raise ApiError.shutting_down()


def dumps(content: Any) -> str:
    """Encodes JSON in ASCII, since some clients also split a stream at Unicode's line separators."""
    return json.dumps(content, separators=(",", ":"))
