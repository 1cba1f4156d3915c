"""Replies in OpenAI's shapes, whole or as a stream of chunks."""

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

NO_CHANCE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Answer(ABC):
    """A whole answer is built like a chunk, from the `_diff`s: without streaming, they hold everything."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, outputs: Sequence[RequestOutput], model: str, spelling: TokenBytes) -> None:
        self.body, self.outputs, self.spelling = body, outputs, spelling
        self.head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self.begun: set[int] = set()  # the choices of which something has been sent
        self.ended: set[int] = set()

    def whole(self) -> Json:
        """Once every output has its result."""
        choices = [choice for place in range(len(self.outputs)) for choice in self._choices(place)]
        return self.head | {"choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[Json]:
        with_usage = self.body.stream_options and self.body.stream_options.include_usage
        head = self.head | ({"usage": None} if with_usage else {})
        waits = {asyncio.ensure_future(anext(output)): place for place, output in enumerate(self.outputs)}
        try:
            while waits:
                ready, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                for wait in ready:
                    place, output = waits.pop(wait), wait.result()
                    for choice in self._choices(place):
                        yield head | {"choices": [choice]}
                    if not output.finished:
                        waits[asyncio.ensure_future(anext(output))] = place
        finally:
            for wait in waits:
                wait.cancel()
        if with_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _choices(self, place: int) -> Iterator[Json]:
        """Of one prompt, those that have news."""
        output = self.outputs[place]
        for reply in output.outputs:
            index = place * self.body.n + reply.index
            if output.error:
                raise output.error
            if reply.finish_reason == "cancelled":  # if not by the server, then no one is there to read this
                raise ApiError.stopping()
            if index in self.ended or not (reply.token_ids_diff or reply.finish_reason):
                continue
            choice = {"index": index, **self._content(index, reply), "finish_reason": reply.finish_reason}
            choice["logprobs"] = None if self.body.top_count is None else self._logprobs(index, reply)
            if reply.finish_reason:
                choice["stop_reason"] = reply.stop_reason
                self.ended.add(index)
            if self.body.return_token_ids:
                choice["token_ids"] = reply.token_ids_diff
                choice["prompt_token_ids"] = None if index in self.begun else output.prompt_token_ids
            self.begun.add(index)
            yield choice

    def _usage(self) -> Json:
        prompt = sum(len(output.prompt_token_ids) for output in self.outputs)
        completion = sum(reply.length for output in self.outputs for reply in output.outputs)
        counts = [request.acceptance for output in self.outputs for request in output.requests]
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(output.requests[0].num_cached_tokens for output in self.outputs)
            },
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(count.accepted for count in counts),
                "rejected_prediction_tokens": sum(count.drafted - count.accepted for count in counts),
            },
        }

    @abstractmethod
    def _content(self, index: int, reply: CompletionOutput) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, reply: CompletionOutput) -> Json: ...


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, reply: CompletionOutput) -> Json:
        role = {} if index in self.begun else {"role": "assistant"}
        return {"delta" if self.body.stream else "message": role | {"content": reply.text_diff}}

    def _logprobs(self, index: int, reply: CompletionOutput) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self.spelling.text(token), "logprob": logprob, "bytes": list(self.spelling[token])}

        content = []
        for token, values in zip(reply.token_ids_diff, map(_by_rank, reply.logprobs_diff), strict=True):
            top = [entry(*item) for item in list(values.items())[: self.body.top_count]]
            content.append(entry(token, values[token]) | {"top_logprobs": top})
        return {"content": content}


class CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Body, outputs: Sequence[RequestOutput], model: str, spelling: TokenBytes) -> None:
        super().__init__(body, outputs, model, spelling)
        self.offsets: defaultdict[int, Offsets] = defaultdict(Offsets)

    def _content(self, index: int, reply: CompletionOutput) -> Json:
        return {"text": reply.text_diff}

    def _logprobs(self, index: int, reply: CompletionOutput) -> Json:
        tokens, ranked, text = reply.token_ids_diff, list(map(_by_rank, reply.logprobs_diff)), self.spelling.text
        return {
            "tokens": list(map(text, tokens)),
            "token_logprobs": [values[token] for token, values in zip(tokens, ranked, strict=True)],
            "top_logprobs": [{text(token): value for token, value in values.items()} for values in ranked],
            "text_offset": [self.offsets[index].take(self.spelling[token]) for token in tokens],
        }


class Offsets:
    """Where each token of a reply begins, in characters, of which a token may hold a part."""

    def __init__(self) -> None:
        self.decoder, self.characters = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def take(self, spelled: bytes) -> int:
        start = self.characters
        self.characters += len(self.decoder.decode(spelled))
        return start


def _by_rank(entries: dict[int, Logprob]) -> dict[int, float]:
    ranked = sorted(entries.items(), key=lambda item: item[1].rank)
    return {token: max(NO_CHANCE, entry.logprob) for token, entry in ranked}
