"""Decides, for one chat request, how its replies are generated and parsed."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from decode.grammar.compiler import GrammarCompiler
from decode.grammar.params import GuidedDecodingParams
from decode.model.tokenizer import ChatFormat
from decode.server.chat.call_grammar import call_grammar
from decode.server.chat.formats import Thinking
from decode.server.chat.reply_format import ReplyFormat, choose_reply_format, special_tokens
from decode.server.chat.reply_parser import ParserOptions, ReplyParser, TemplateParser
from decode.server.errors import ApiError
from decode.server.protocol.base import Json
from decode.server.protocol.chat import ChatBody

PROMPT_END_CHARACTERS = 256  # This is enough to hold all that a template writes of the reply.


@dataclass(frozen=True)
class ReplyPlan:
    """Says how a request's replies are generated and parsed. By default, all of a reply is content."""

    sampling_fields: dict[str, Any]  # replace those of the request's `SamplingParams`
    new_parser: Callable[[], ReplyParser] = ReplyParser


class ReplyPlanner:
    """Knows the format of the model's replies. Several threads may call it at once."""

    def __init__(self, chat: ChatFormat, response_template: str | Json | None, compiler: GrammarCompiler) -> None:
        self.compiler = compiler
        self.reply_format = choose_reply_format(chat, response_template)
        self.special_tokens = special_tokens(chat)
        self.special_pattern = re.compile("|".join(map(re.escape, self.special_tokens)))

    def plan(self, body: ChatBody, prompt: str) -> ReplyPlan:
        reply_format, constraint = self._format_and_constraint(body)
        prompt_end = prompt[-PROMPT_END_CHARACTERS:]
        sampling_fields: dict[str, Any] = {}
        if constraint:
            sampling_fields["guided_decoding"] = _after_thinking(constraint, reply_format.thinking, prompt_end)
        tools = [tool.for_template() for tool in body.callable_tools]
        if not tools and not reply_format.reads_reasoning:
            return ReplyPlan(sampling_fields)

        hidden_tokens = None
        if body.skip_special_tokens is not False and reply_format.uses_any(self.special_tokens, bool(tools)):
            sampling_fields["skip_special_tokens"] = False
            hidden_tokens = self.special_pattern
        options = ParserOptions(
            template=reply_format.template,
            thinking=reply_format.thinking,
            prompt_end=prompt_end,
            tools=tools,
            allows_several_calls=body.allows_several_calls,
            hidden_tokens=hidden_tokens,
        )
        return ReplyPlan(sampling_fields, partial(TemplateParser, options))

    def _format_and_constraint(self, body: ChatBody) -> tuple[ReplyFormat, GuidedDecodingParams | None]:
        """Returns the format of the replies, and the constraint on what follows their thinking."""
        reply_format = self.reply_format
        content = body.constraint()
        tools = body.callable_tools
        if not tools:
            return reply_format.for_constrained_content() if content else reply_format, content

        if body.tool_choice.mode == "auto":
            if not reply_format.reads_calls:
                problem = "The server does not know how this model writes a call. Start it with --response-template."
                raise ApiError(400, problem, "tools")
            if not content and not any(tool.function.strict for tool in tools):
                return reply_format, None
            if reply_format.calls is None:
                problem = (
                    "With this model's response template, only a required call can be constrained. "
                    'Set tool_choice to "required", or remove strict and response_format.'
                )
                raise ApiError(400, problem, "tool_choice")
        reply_format = reply_format.for_constrained_calls()
        assert reply_format.calls
        grammar = call_grammar(body, reply_format.calls, content, self.compiler)
        return reply_format, GuidedDecodingParams(grammar=grammar)


def _after_thinking(constraint: GuidedDecodingParams, thinking: Thinking | None, prompt: str) -> GuidedDecodingParams:
    """Lets the model think freely first, unless the prompt has closed the thinking."""
    prompt = prompt.rstrip()
    if thinking is None or (thinking.prompt_may_close and prompt.endswith(thinking.end)):
        return constraint
    is_open = prompt.endswith(thinking.start)
    return replace(constraint, thinking_start=None if is_open else thinking.start, thinking_end=thinking.end)
