"""Decides, for one chat request, how its replies are generated and parsed."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from decode.model.tokenizer import ChatFormat
from decode.server.chat.reply_format import choose_reply_format
from decode.server.chat.reply_parser import ParserOptions, ReplyParser, TemplateParser
from decode.server.errors import ApiError
from decode.server.prompt_length import added_tokens
from decode.server.protocol.base import Json
from decode.server.protocol.chat import ChatBody

PROMPT_END_CHARACTERS = 256  # This is enough to hold all that a template writes of the reply.


@dataclass(frozen=True)
class ReplyPlan:
    """By default, a reply is generated as the request's own fields say, and all of it is content."""

    sampling_fields: dict[str, Any] = field(default_factory=dict)  # replace those of the request's `SamplingParams`
    new_parser: Callable[[], ReplyParser] = ReplyParser


class ReplyPlanner:
    """Knows the format of the model's replies. Several threads may call it at once."""

    def __init__(self, chat: ChatFormat, response_template: str | Json | None) -> None:
        self.reply_format = choose_reply_format(chat, response_template)
        special = [token.content for token in added_tokens(chat.tokenizer).values() if token.special]
        self.special_tokens = sorted(special, key=len, reverse=True)
        self.special_pattern = re.compile("|".join(map(re.escape, self.special_tokens)))

    def plan(self, body: ChatBody, prompt: str) -> ReplyPlan:
        reply_format = self.reply_format
        tools = [tool.for_template() for tool in body.callable_tools]
        if body.tool_choice.mode == "required" or any(tool.function.strict for tool in body.callable_tools):
            problem = 'This server cannot force a call or its schema. Set tool_choice to "auto", and strict to false.'
            raise ApiError(400, problem, "tool_choice")
        if tools and not reply_format.reads_calls:
            problem = "The server does not know how this model writes a tool call. Start it with --response-template."
            raise ApiError(400, problem, "tools")
        if not tools and not reply_format.reads_reasoning:
            return ReplyPlan()

        sampling_fields: dict[str, Any] = {}
        hidden_tokens = None
        if body.skip_special_tokens is not False and reply_format.uses_any(self.special_tokens, bool(tools)):
            sampling_fields["skip_special_tokens"] = False
            hidden_tokens = self.special_pattern
        options = ParserOptions(
            template=reply_format.template,
            thinking=reply_format.thinking,
            prompt_end=prompt[-PROMPT_END_CHARACTERS:],
            tools=tools,
            allows_several_calls=body.allows_several_calls,
            hidden_tokens=hidden_tokens,
        )
        return ReplyPlan(sampling_fields, partial(TemplateParser, options))
