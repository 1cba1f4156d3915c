"""Builds the responses of /v1/responses, whose output is a list of items: reasoning, messages and tool calls."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from itertools import count
from typing import Any

from decode.server.builders.base import Builder, Usage, check_succeeded, dumps
from decode.server.chat.reply_parser import Call, Text
from decode.server.errors import ApiError
from decode.server.preprocess import Prepared
from decode.server.protocol.base import Json
from decode.server.protocol.responses import ResponsesBody
from decode.server.token_bytes import TokenBytes

PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}  # by the type of their item


class ResponsesBuilder(Builder):
    """Builds the items as the reply grows. Each event is encoded at once, because later ones change its objects."""

    def __init__(self, prepared: Prepared, model: str, token_bytes: TokenBytes) -> None:
        super().__init__(prepared, model, token_bytes)
        assert isinstance(prepared.given, ResponsesBody)
        (self.output,) = self.outputs
        self.parser = prepared.new_parser()
        self.items: list[Json] = []
        self.open_item: Json | None = None  # the message or the reasoning that is being written
        self.sequence_numbers = count()
        self.response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self.items,
            "usage": None,
            **prepared.given.repeated_fields(),
        }

    def full_response(self) -> str:
        list(self._new_events())
        return dumps(self.response)

    async def events(self) -> AsyncIterator[str]:
        yield self._event("response.created", response=self.response)
        yield self._event("response.in_progress", response=self.response)
        async with aclosing(self._updated_prompts()) as updates:
            async for _ in updates:
                for event in self._new_events():
                    yield event

    def error_events(self, error: ApiError) -> str:
        """The API defines the error's fields at the top. The `openai` package raises only if they are under `error`."""
        fields = error.body["error"]
        return self._event("error", code=fields["code"], message=fields["message"], param=fields["param"], error=fields)

    def _new_events(self) -> Iterator[str]:
        check_succeeded(self.output)
        (reply,) = self.output.outputs
        for part in self.parser.feed(reply.text_diff, is_last=bool(reply.finish_reason)):
            yield from self._add_call(part) if isinstance(part, Call) else self._add_text(part)
        if reply.finish_reason:
            yield from self._finish(was_cut=reply.finish_reason == "length")

    def _add_text(self, text: Text) -> Iterator[str]:
        item_type = "reasoning" if text.kind == "reasoning" else "message"
        if self.open_item is None or self.open_item["type"] != item_type:
            yield from self._close_text("completed")
            yield from self._open_text(item_type)
        self.items[-1]["content"][0]["text"] += text.text
        yield self._text_event("delta", delta=text.text)

    def _open_text(self, item_type: str) -> Iterator[str]:
        item: Json = {"type": item_type, "status": "in_progress", "content": []}
        part: Json = {"type": PART_TYPES[item_type], "text": ""}
        if item_type == "message":
            item.update(id=_new_id("msg"), role="assistant")
            part.update(annotations=[], logprobs=[])
        else:
            item.update(id=_new_id("rs"), summary=[])
        self.open_item = item
        self.items.append(item)
        yield self._item_event("added")
        item["content"].append(part)
        yield self._inner_event("content_part.added", content_index=0, part=part)

    def _close_text(self, status: str) -> Iterator[str]:
        item = self.open_item
        if item is None:
            return
        self.open_item = None
        (part,) = item["content"]
        yield self._text_event("done", text=part["text"])
        yield self._inner_event("content_part.done", content_index=0, part=part)
        item["status"] = status
        yield self._item_event("done")

    def _add_call(self, call: Call) -> Iterator[str]:
        yield from self._close_text("completed")
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        item.update(status="in_progress", arguments="")
        self.items.append(item)
        yield self._item_event("added")
        yield self._inner_event("function_call_arguments.delta", delta=call.arguments)
        yield self._inner_event("function_call_arguments.done", name=call.name, arguments=call.arguments)
        item.update(status="completed", arguments=call.arguments)
        yield self._item_event("done")

    def _finish(self, was_cut: bool) -> Iterator[str]:
        status = "incomplete" if was_cut else "completed"
        if not self.items:  # Clients expect a message, even if it is empty.
            yield from self._open_text("message")
        yield from self._close_text(status)
        self.response.update(status=status, usage=self._usage())
        if was_cut:
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield self._event(f"response.{status}", response=self.response)

    def _usage(self) -> Json:
        usage = Usage.of(self.outputs)
        (reply,) = self.output.outputs
        reasoning_tokens = self.parser.count_reasoning_tokens(reply.token_ids, self.token_bytes)
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _item_event(self, stage: str) -> str:
        return self._event(f"response.output_item.{stage}", output_index=len(self.items) - 1, item=self.items[-1])

    def _text_event(self, stage: str, **fields: Any) -> str:
        item_type = self.items[-1]["type"]
        if item_type == "message":
            fields["logprobs"] = []
        return self._inner_event(f"{PART_TYPES[item_type]}.{stage}", content_index=0, **fields)

    def _inner_event(self, name: str, /, **fields: Any) -> str:
        """Returns an event about a part of the last item."""
        return self._event(f"response.{name}", output_index=len(self.items) - 1, item_id=self.items[-1]["id"], **fields)

    def _event(self, name: str, /, **fields: Any) -> str:
        content = {"type": name, "sequence_number": next(self.sequence_numbers), **fields}
        return f"event: {name}\ndata: {dumps(content)}\n\n"


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
