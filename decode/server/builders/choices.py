"""Builds the responses of the chat and completion routes, which hold a list of choices."""

import codecs
import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing

from decode.core.request import Logprob
from decode.engine.outputs import CompletionOutput
from decode.server.builders.base import Builder, Usage, check_succeeded, dumps
from decode.server.chat.reply_parser import Call, Text
from decode.server.errors import ApiError
from decode.server.preprocess import Prepared
from decode.server.protocol.base import Json
from decode.server.protocol.completions import CompletionBody
from decode.server.protocol.generation import StreamOptions
from decode.server.token_bytes import TokenBytes

END_OF_STREAM = "data: [DONE]\n\n"
MIN_LOGPROB = -9999.0  # OpenAI sends this in place of minus infinity, which JSON lacks.


class ChoicesBuilder(Builder):
    """Builds a response that has `n` choices for each of the request's prompts."""

    id_prefix: str
    full_object: str  # the `object` field of a full response
    chunk_object: str  # the `object` field of a chunk

    def __init__(self, prepared: Prepared, model: str, token_bytes: TokenBytes) -> None:
        super().__init__(prepared, model, token_bytes)
        self.common_fields = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if self.body.stream else self.full_object,
            "created": int(time.time()),
            "model": model,
        }
        self.started: set[int] = set()  # the choices of which something has been sent
        self.finished: set[int] = set()

    def full_response(self) -> str:
        """Encodes one choice at a time. They may be megabytes each, and no other thread runs during a `dumps`."""
        choices = [dumps(choice) for index in range(len(self.outputs)) for choice in self._updated_choices(index)]
        other_fields = dumps(self.common_fields | {"usage": self._usage()}).removesuffix("}")
        return f'{other_fields},"choices":[{",".join(choices)}]}}'

    async def events(self) -> AsyncIterator[str]:
        """Yields a chunk whenever a choice gains tokens or ends, and at last the usage, if it was asked for."""
        options = self.body.stream_options or StreamOptions()
        fields: Json = dict(self.common_fields)
        async with aclosing(self._updated_prompts()) as prompt_indices:
            async for prompt_index in prompt_indices:
                if options.include_usage:
                    fields["usage"] = self._token_counts() if options.continuous_usage_stats else None
                for choice in self._updated_choices(prompt_index):
                    yield _event(fields | {"choices": [choice]})
        if options.include_usage:
            yield _event(fields | {"choices": [], "usage": self._usage()})
        yield END_OF_STREAM

    def error_events(self, error: ApiError) -> str:
        return _event(error.body) + END_OF_STREAM

    def _updated_choices(self, prompt_index: int) -> Iterator[Json]:
        """Yields the choices of one prompt that have gained tokens or ended."""
        output = self.outputs[prompt_index]
        check_succeeded(output)
        for reply in output.outputs:
            index = prompt_index * self.body.n + reply.index
            if index in self.finished or not (reply.token_ids_diff or reply.finish_reason):
                continue
            choice = {"index": index, "finish_reason": reply.finish_reason, **self._content(index, reply)}
            choice["logprobs"] = None if self.body.num_top_logprobs is None else self._logprobs(index, reply)
            if reply.finish_reason:
                choice["stop_reason"] = reply.stop_reason
                self.finished.add(index)
            if self.body.return_token_ids:
                choice["token_ids"] = self._new_tokens(reply)
                choice["prompt_token_ids"] = None if index in self.started else output.prompt_token_ids
            self.started.add(index)
            yield choice

    def _new_tokens(self, reply: CompletionOutput) -> list[int]:
        return reply.token_ids_diff

    def _token_counts(self) -> Json:
        usage = Usage.of(self.outputs)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def _usage(self) -> Json:
        """Returns the usage of a request that has ended."""
        all_stats = [request.acceptance for output in self.outputs for request in output.requests]
        details = {
            "accepted_prediction_tokens": sum(stats.accepted for stats in all_stats),
            "rejected_prediction_tokens": sum(stats.drafted - stats.accepted for stats in all_stats),
        }
        return self._token_counts() | {"completion_tokens_details": details}

    @abstractmethod
    def _content(self, index: int, reply: CompletionOutput) -> Json:
        """Returns the fields of a choice that hold its new text. They may replace its `finish_reason`."""

    @abstractmethod
    def _logprobs(self, index: int, reply: CompletionOutput) -> Json:
        """Returns the `logprobs` field for a choice's new tokens."""


class ChatBuilder(ChoicesBuilder):
    """Builds the responses of /v1/chat/completions."""

    id_prefix = "chatcmpl"
    full_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, prepared: Prepared, model: str, token_bytes: TokenBytes) -> None:
        super().__init__(prepared, model, token_bytes)
        self.parsers = [prepared.new_parser() for _ in range(self.body.n)]

    def _content(self, index: int, reply: CompletionOutput) -> Json:
        parser = self.parsers[index]
        num_calls_sent = parser.num_calls
        parts = parser.feed(reply.text_diff, is_last=bool(reply.finish_reason))
        texts = [part for part in parts if isinstance(part, Text)]
        reasoning = "".join(text.text for text in texts if text.kind == "reasoning")
        calls = [_call_fields(part) for part in parts if isinstance(part, Call)]

        message: Json = {} if index in self.started else {"role": "assistant"}
        message["content"] = "".join(text.text for text in texts if text.kind == "content")
        if reasoning:  # Clients read one name or the other.
            message.update(reasoning_content=reasoning, reasoning=reasoning)
        if calls and self.body.stream:
            message["tool_calls"] = [{"index": number, **call} for number, call in enumerate(calls, num_calls_sent)]
        elif calls:
            message.update(tool_calls=calls, content=message["content"] or None)
        fields: Json = {"delta" if self.body.stream else "message": message}
        if parser.num_calls and reply.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields

    def _usage(self) -> Json:
        usage = super()._usage()
        (output,) = self.outputs
        usage["completion_tokens_details"]["reasoning_tokens"] = sum(
            parser.count_reasoning_tokens(reply.token_ids, self.token_bytes)
            for parser, reply in zip(self.parsers, output.outputs, strict=True)
        )
        return usage

    def _logprobs(self, index: int, reply: CompletionOutput) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self.token_bytes.text(token), "logprob": logprob, "bytes": list(self.token_bytes[token])}

        content = []
        for token, logprobs in zip(reply.token_ids_diff, map(_by_rank, reply.logprobs_diff), strict=True):
            likeliest = list(logprobs.items())[: self.body.num_top_logprobs]
            top_logprobs = [entry(*item) for item in likeliest]
            content.append(entry(token, logprobs[token]) | {"top_logprobs": top_logprobs})
        return {"content": content}


class CompletionBuilder(ChoicesBuilder):
    """Builds the responses of /v1/completions."""

    id_prefix = "cmpl"
    full_object = "text_completion"
    chunk_object = "text_completion"
    body: CompletionBody

    def __init__(self, prepared: Prepared, model: str, token_bytes: TokenBytes) -> None:
        super().__init__(prepared, model, token_bytes)
        self.offsets: defaultdict[int, TextOffsets] = defaultdict(TextOffsets)

    def _content(self, index: int, reply: CompletionOutput) -> Json:
        if self.body.is_prompt_only:
            return {"text": self._prompt_text(index), "finish_reason": "length"}
        return {"text": (self._prompt_text(index) if self._echoes(index) else "") + reply.text_diff}

    def _logprobs(self, index: int, reply: CompletionOutput) -> Json:
        tokens = self._new_tokens(reply)
        ranked: list[dict[int, float] | None] = [_by_rank(entries) for entries in reply.logprobs_diff[: len(tokens)]]
        if self._echoes(index):
            prompt = self.outputs[index // self.body.n].prompt_token_ids
            tokens = prompt + tokens
            # Nothing predicts the prompt's first token.
            ranked = [None, *map(_by_rank, reply.prompt_logprobs[: len(prompt) - 1]), *ranked]
        return {
            "tokens": [self.token_bytes.text(token) for token in tokens],
            "token_logprobs": [logprobs and logprobs[token] for token, logprobs in zip(tokens, ranked, strict=True)],
            "top_logprobs": [logprobs and self._by_text(logprobs) for logprobs in ranked],
            "text_offset": [self.offsets[index].advance(self.token_bytes[token]) for token in tokens],
        }

    def _new_tokens(self, reply: CompletionOutput) -> list[int]:
        return [] if self.body.is_prompt_only else reply.token_ids_diff

    def _token_counts(self) -> Json:
        counts = super()._token_counts()
        if self.body.is_prompt_only:
            counts.update(completion_tokens=0, total_tokens=counts["prompt_tokens"])
        return counts

    def _echoes(self, index: int) -> bool:
        """Tells whether the prompt comes before what is sent next of this choice."""
        return self.body.echo and index not in self.started

    def _prompt_text(self, index: int) -> str:
        prompt = self.body.prompt[index // self.body.n]
        if isinstance(prompt, str):
            return prompt
        skip = self.body.skip_special_tokens is not False
        return self.token_bytes.tokenizer.decode(prompt, skip_special_tokens=skip, clean_up_tokenization_spaces=False)

    def _by_text(self, logprobs: dict[int, float]) -> dict[str, float]:
        """Of two tokens with the same text, the likelier is kept."""
        by_text: dict[str, float] = {}
        for token, logprob in logprobs.items():
            by_text.setdefault(self.token_bytes.text(token), logprob)
        return by_text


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


def _event(content: Json) -> str:
    return f"data: {dumps(content)}\n\n"


def _call_fields(call: Call) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _by_rank(entries: dict[int, Logprob]) -> dict[int, float]:
    """Returns the logprob of each token, with the likeliest first."""
    ranked = sorted(entries.items(), key=lambda item: item[1].rank)
    return {token: max(MIN_LOGPROB, entry.logprob) for token, entry in ranked}
