"""Builds responses in OpenAI's formats, in full or as a stream of chunks."""

import asyncio
import codecs
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from decode.core.request import Logprob
from decode.engine.outputs import CompletionOutput, RequestOutput
from decode.server.errors import ApiError
from decode.server.protocol import Body
from decode.server.token_bytes import TokenBytes

Json = dict[str, Any]

MIN_LOGPROB = -9999.0  # OpenAI sends this in place of minus infinity, which JSON lacks.


class ResponseBuilder(ABC):
    """Builds the response to one HTTP request, which has `n` choices for each of its prompts.

    A full response is built like a chunk, from the outputs' `_diff` fields. Without streaming, those hold everything.
    """

    id_prefix: str
    full_object: str  # the `object` field of a full response
    chunk_object: str  # the `object` field of a chunk

    def __init__(self, body: Body, outputs: Sequence[RequestOutput], model: str, token_bytes: TokenBytes) -> None:
        self.body = body
        self.outputs = outputs
        self.token_bytes = token_bytes
        self.common_fields = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if body.stream else self.full_object,
            "created": int(time.time()),
            "model": model,
        }
        self.started: set[int] = set()  # the choices of which something has been sent
        self.finished: set[int] = set()

    def full_response(self) -> Json:
        """Returns the response without streaming. Every output must have finished."""
        choices: list[Json] = []
        for prompt_index in range(len(self.outputs)):
            choices.extend(self._updated_choices(prompt_index))
        return self.common_fields | {"choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[Json]:
        """Yields a chunk whenever a choice gains tokens or ends, and at last the usage, if it was asked for."""
        include_usage = self.body.stream_options and self.body.stream_options.include_usage
        fields: Json = dict(self.common_fields)
        if include_usage:
            fields["usage"] = None
        pending = {asyncio.ensure_future(anext(output)): index for index, output in enumerate(self.outputs)}
        try:
            while pending:
                ready, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for future in ready:
                    prompt_index = pending.pop(future)
                    output = future.result()
                    for choice in self._updated_choices(prompt_index):
                        yield fields | {"choices": [choice]}
                    if not output.finished:
                        pending[asyncio.ensure_future(anext(output))] = prompt_index
        finally:
            for future in pending:
                future.cancel()
        if include_usage:
            yield fields | {"choices": [], "usage": self._usage()}

    def _updated_choices(self, prompt_index: int) -> Iterator[Json]:
        """Yields the choices of one prompt that have gained tokens or ended."""
        output = self.outputs[prompt_index]
        for reply in output.outputs:
            index = prompt_index * self.body.n + reply.index
            if output.error:
                raise output.error
            # Either the server is shutting down, or the client has disconnected and will not read this.
            if reply.finish_reason == "cancelled":
                raise ApiError.shutting_down()
            if index in self.finished or not (reply.token_ids_diff or reply.finish_reason):
                continue
            choice = {"index": index, **self._content(index, reply), "finish_reason": reply.finish_reason}
            choice["logprobs"] = None if self.body.num_top_logprobs is None else self._logprobs(index, reply)
            if reply.finish_reason:
                choice["stop_reason"] = reply.stop_reason
                self.finished.add(index)
            if self.body.return_token_ids:
                choice["token_ids"] = reply.token_ids_diff
                choice["prompt_token_ids"] = None if index in self.started else output.prompt_token_ids
            self.started.add(index)
            yield choice

    def _usage(self) -> Json:
        prompt_tokens = sum(len(output.prompt_token_ids) for output in self.outputs)
        completion_tokens = sum(reply.length for output in self.outputs for reply in output.outputs)
        cached_tokens = sum(output.requests[0].num_cached_tokens for output in self.outputs)
        all_stats = [request.acceptance for output in self.outputs for request in output.requests]
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(stats.accepted for stats in all_stats),
                "rejected_prediction_tokens": sum(stats.drafted - stats.accepted for stats in all_stats),
            },
        }

    @abstractmethod
    def _content(self, index: int, reply: CompletionOutput) -> Json:
        """Returns the fields of a choice that hold its new text."""

    @abstractmethod
    def _logprobs(self, index: int, reply: CompletionOutput) -> Json:
        """Returns the `logprobs` field for a choice's new tokens."""


class ChatResponseBuilder(ResponseBuilder):
    """Builds the responses of /v1/chat/completions."""

    id_prefix = "chatcmpl"
    full_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, index: int, reply: CompletionOutput) -> Json:
        key = "delta" if self.body.stream else "message"
        role = {} if index in self.started else {"role": "assistant"}
        return {key: role | {"content": reply.text_diff}}

    def _logprobs(self, index: int, reply: CompletionOutput) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self.token_bytes.text(token), "logprob": logprob, "bytes": list(self.token_bytes[token])}

        content = []
        for token, logprobs in zip(reply.token_ids_diff, map(_by_rank, reply.logprobs_diff), strict=True):
            likeliest = list(logprobs.items())[: self.body.num_top_logprobs]
            top_logprobs = [entry(*item) for item in likeliest]
            content.append(entry(token, logprobs[token]) | {"top_logprobs": top_logprobs})
        return {"content": content}


class CompletionResponseBuilder(ResponseBuilder):
    """Builds the responses of /v1/completions."""

    id_prefix = "cmpl"
    full_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: Body, outputs: Sequence[RequestOutput], model: str, token_bytes: TokenBytes) -> None:
        super().__init__(body, outputs, model, token_bytes)
        self.offsets: defaultdict[int, TextOffsets] = defaultdict(TextOffsets)

    def _content(self, index: int, reply: CompletionOutput) -> Json:
        return {"text": reply.text_diff}

    def _logprobs(self, index: int, reply: CompletionOutput) -> Json:
        tokens = reply.token_ids_diff
        ranked = [_by_rank(entries) for entries in reply.logprobs_diff]
        text_of = self.token_bytes.text
        return {
            "tokens": [text_of(token) for token in tokens],
            "token_logprobs": [logprobs[token] for token, logprobs in zip(tokens, ranked, strict=True)],
            "top_logprobs": [{text_of(token): value for token, value in logprobs.items()} for logprobs in ranked],
            "text_offset": [self.offsets[index].advance(self.token_bytes[token]) for token in tokens],
        }


class TextOffsets:
    """Tracks where each token of a reply begins, in characters. A token may hold only part of a character."""

    def __init__(self) -> None:
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.num_characters = 0

    def advance(self, raw: bytes) -> int:
        """Takes the bytes of the next token, and returns its offset."""
        start = self.num_characters
        self.num_characters += len(self.decoder.decode(raw))
        return start


def _by_rank(entries: dict[int, Logprob]) -> dict[int, float]:
    """Returns the logprob of each token, with the likeliest first."""
    ranked = sorted(entries.items(), key=lambda item: item[1].rank)
    return {token: max(MIN_LOGPROB, entry.logprob) for token, entry in ranked}
