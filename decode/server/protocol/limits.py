"""Refuses an oversized list or object from its size alone, before any of its items is read."""

from dataclasses import dataclass
from typing import Any

from decode.core.sampling_params import MAX_BIASES, MAX_STOP_IDS
from decode.core.tree import MAX_DEPTH
from decode.server.errors import ApiError
from decode.server.prompt_length import ChatLength
from spec_common.typed_config import shown

MAX_ITEMS = {
    # Every step pays for a request's stops and biases, and the whole batch waits for it.
    "stop": 32,
    "stop_token_ids": MAX_STOP_IDS,
    "logit_bias": MAX_BIASES,
    "tools": 512,
    "chat_template_kwargs": 64,
    "metadata": 64,
}
# These may nest freely, and are written out as JSON again, which takes time for each value in them.
NESTED_FIELDS = ("tools", "response_format", "structured_outputs", "guided_json", "text", "chat_template_kwargs")
MAX_NESTED_VALUES = 50_000


@dataclass(frozen=True)
class Limits:
    """Holds the sizes that this server takes. They are checked before any item of a list or an object is read."""

    context: int
    max_replies: int
    chat_length: ChatLength
    max_draft_tokens: int

    def check_lists(self, given: dict[str, Any]) -> None:
        for name, max_size in MAX_ITEMS.items():
            size = _size(given.get(name))
            if size > max_size:
                raise ApiError(400, f"{name} has {size} items. Give at most {max_size}.", name)
        for name in NESTED_FIELDS:
            if _has_more_values(given.get(name), MAX_NESTED_VALUES):
                raise ApiError(400, f"{name} holds more than {MAX_NESTED_VALUES} JSON values. Shorten it.", name)
        num_draft_tokens = _size(given.get("draft_tokens"))
        if num_draft_tokens > self.max_draft_tokens:
            message = (
                f"The draft has {num_draft_tokens} tokens, and this server takes {self.max_draft_tokens}. "
                f"To take up to {MAX_DEPTH}, start it with --drafter external and --draft-depth."
            )
            raise ApiError(400, message, "draft_tokens")

    def check_prompt(self, prompt: Any) -> None:
        if not isinstance(prompt, list) or not prompt:
            return
        prompts = prompt if isinstance(prompt[0], str | list) else [prompt]
        self.check_replies(len(prompts))
        longest = max(map(_size, prompts))
        if longest >= self.context:
            raise self.too_long(f"The prompt has {longest} tokens")

    def check_messages(self, messages: Any) -> None:
        if not isinstance(messages, list):
            return
        bound = self.chat_length.bound(messages, self.context)
        if bound > self.context:
            raise self.too_long(f"The chat has {len(messages)} messages, which make at least {bound} tokens")

    def check_input_items(self, items: Any) -> None:
        if _size(items) > self.context:
            raise self.too_long(f"The input has {len(items)} items")

    def check_replies(self, replies: int) -> None:
        if replies > self.max_replies:
            message = (
                f"The request asks for {shown(replies)} replies, and the server holds {self.max_replies}. Split it."
            )
            raise ApiError(400, message, "n")

    def too_long(self, found: str, advice: str = "Shorten it.") -> ApiError:
        message = f"{found}, and the context holds {self.context} tokens, the reply included. {advice}"
        return ApiError(400, message, code="context_length_exceeded")


def _size(value: Any) -> int:
    return len(value) if isinstance(value, list | dict) else 0


def _has_more_values(root: Any, limit: int) -> bool:
    """Counts the values at every depth, and stops as soon as they exceed the limit."""
    num_values = 0
    unread = [root]
    while unread:
        value = unread.pop()
        num_values += _size(value)
        if num_values > limit:
            return True
        if isinstance(value, list | dict):
            unread.extend(value.values() if isinstance(value, dict) else value)
    return False
