"""Turns a request's body into what the engine takes. It tokenizes, so it runs off the event loop.

The cheap checks come first, so that a refusal does not wait for work that it makes useless.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain
from threading import Lock
from typing import NamedTuple, TypeVar

from decode.core.sampling_params import SamplingParams
from decode.engine.engine_thread import EngineThread
from decode.engine.outputs import RequestOutput
from decode.server.chat.renderer import ChatRenderer
from decode.server.chat.reply_parser import ReplyParser
from decode.server.chat.reply_plan import ReplyPlan, ReplyPlanner
from decode.server.config import Settings
from decode.server.errors import ApiError
from decode.server.nesting import check_nesting
from decode.server.prompt_length import ChatLength, TextLength
from decode.server.protocol.base import Body, Json
from decode.server.protocol.chat import ChatBody
from decode.server.protocol.completions import CompletionBody
from decode.server.protocol.generation import GenerationBody
from decode.server.protocol.limits import Limits
from decode.server.protocol.responses import ResponsesBody
from decode.server.protocol.tokenize import DetokenizeBody, TokenizeBody
from spec_common.typed_config import shown

LARGE_BODY_BYTES = 2**15
_gc_lock = Lock()

# This is called between pieces of work with the number of replies. It raises if the client has disconnected, or if
# the server has no room for them.
AbortCheck = Callable[[int], None]
AnyBody = TypeVar("AnyBody", bound=Body)


class Prepared(NamedTuple):
    """Holds a request that is ready to be submitted."""

    body: GenerationBody
    outputs: list[RequestOutput]  # one for each prompt
    new_parser: Callable[[], ReplyParser]  # makes the parser of one reply
    given: Body  # as the client sent it; for /v1/responses, `body` is the chat request that means the same


class Preprocessor:
    """Validates and tokenizes request bodies. Several threads may call it at once."""

    def __init__(self, engine_thread: EngineThread, settings: Settings, max_replies: int) -> None:
        engine = engine_thread.engine
        self.engine_thread = engine_thread
        self.settings = settings
        self.source = engine.target.source
        self.context = engine.context  # the maximum number of tokens in a prompt and its reply
        self.text_length = TextLength(self.source.tokenizer)
        self.planner = ReplyPlanner(self.source.chat, settings.response_template, engine.target.grammars)
        self.renderer = ChatRenderer(self.source.chat, self.planner.reply_format.reads_reasoning)
        self.limits = Limits(
            context=self.context,
            max_replies=max_replies,
            chat_length=ChatLength(self.source.chat, self.text_length),
            max_draft_tokens=engine.drafter.max_request_draft_tokens,
        )

    def check_model(self, name: str | None) -> None:
        served = self.settings.served_model_name
        if name is not None and name != served:
            raise ApiError(404, f"There is no model {name[:80]!r} here. Use {served!r}.", "model", "model_not_found")

    def prepare(self, body_type: type[Body], raw: bytearray, check_abort: AbortCheck) -> Prepared:
        """Returns the parsed body, and for each prompt an output that is ready to be submitted."""
        given = self._parse(body_type, raw, check_abort)
        body = given.as_chat() if isinstance(given, ResponsesBody) else given
        assert isinstance(body, GenerationBody)
        self.limits.check_replies(body.num_replies)
        max_tokens = body.max_tokens or body.default_max_tokens
        # Until the prompt's length is known, a reply without a limit may be as long as the context.
        params = body.sampling_params(max_tokens or self.context)
        params.check(self.source.config.vocab_size)
        if max_tokens:
            self._check_logprobs(body, min(max_tokens, self.context))

        if isinstance(body, ChatBody):
            text = self._chat_text(body, check_abort)
            plan = self.planner.plan(body, text)
            prompts = [self.source.chat.encode(text)]
        else:
            assert isinstance(body, CompletionBody)
            plan = ReplyPlan({"guided_decoding": body.constraint()})
            prompts = self._completion_ids(body, check_abort)

        prediction = self._prediction_ids(body, check_abort)

        @cache
        def params_for(max_tokens: int) -> SamplingParams:
            return replace(params, max_tokens=max_tokens, prediction=prediction, **plan.sampling_fields)

        num_scored_tokens = 0 if params.prompt_logprobs is None else body.n * sum(map(len, prompts))
        outputs = []
        for ids in prompts:
            check_abort(body.num_replies)
            max_tokens = self._max_tokens(body, ids)
            self._check_logprobs(body, max_tokens, num_scored_tokens)
            prompt_params = params_for(max_tokens)
            outputs.append(self.engine_thread.prepare_ids(ids, prompt_params, body.stream))
        return Prepared(body, outputs, plan.new_parser, given)

    def tokenize(self, raw: bytearray, check_abort: AbortCheck) -> Json:
        """Answers /tokenize. The text may exceed the context, since a client asks in order to find that out."""
        body = self._parse(TokenizeBody, raw, check_abort)
        if body.prompt is None:
            ids = self.source.chat.encode(self.renderer.text(body))
        else:
            add_special_tokens = body.add_special_tokens is not False
            ids = self.source.tokenizer.encode(body.prompt, add_special_tokens=add_special_tokens, verbose=False)
        pieces = self.source.tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
        return {"count": len(ids), "max_model_len": self.context, "tokens": ids, "token_strs": pieces}

    def detokenize(self, raw: bytearray, check_abort: AbortCheck) -> Json:
        body = self._parse(DetokenizeBody, raw, check_abort)
        vocab_size = self.source.config.vocab_size
        if max(body.tokens, default=0) >= vocab_size:
            raise ApiError(400, f"tokens has ids outside 0 to {vocab_size - 1}. Take them from /tokenize.", "tokens")
        return {"prompt": self.source.tokenizer.decode(body.tokens, clean_up_tokenization_spaces=False)}

    def _parse(self, body_type: type[AnyBody], raw: bytearray, check_abort: AbortCheck) -> AnyBody:
        check_abort(1)
        body = self._validate(body_type, raw)
        self.check_model(body.model)
        return body

    def _validate(self, body_type: type[AnyBody], raw: bytearray) -> AnyBody:
        """Parses a body. A large one may hold a million lists, which the garbage collector would walk many times."""
        if len(raw) <= LARGE_BODY_BYTES:
            return body_type.parse(raw, self.limits)
        check_nesting(raw, self.limits.max_replies)
        with _gc_paused():
            try:
                return body_type.parse(raw, self.limits)
            except ApiError as error:
                # The original's traceback holds the lists, which must be freed before the collector resumes.
                refusal = error.copy()
        raise refusal.copy()

    def _chat_text(self, body: ChatBody, check_abort: AbortCheck) -> str:
        """Renders a chat and measures that, since a template may trim a message or leave part of it out."""
        check_abort(body.num_replies)
        text = self.renderer.text(body)
        self._check_bound(text, self.text_length.quick_bound(text))
        self._check_in_pieces(text, body, check_abort)
        return text

    def _completion_ids(self, body: CompletionBody, check_abort: AbortCheck) -> list[list[int]]:
        """Returns the token ids of each prompt. No text is tokenized until all have passed the quick checks."""
        ids: dict[int, list[int]] = {}
        bounds: dict[int, int] = {}
        for index, prompt in enumerate(body.prompt):
            if isinstance(prompt, str):
                bounds[index] = self.text_length.quick_bound(prompt)
                self._check_bound(prompt, bounds[index])
            else:
                self._check_ids(body, prompt)
                ids[index] = prompt

        def refusal_priority(index: int) -> tuple[bool, int, int]:
            """Ranks first the texts that are likeliest to be refused, which are the empty and the longest ones."""
            return not body.prompt[index], bounds[index], len(body.prompt[index])

        for index in sorted(bounds, key=refusal_priority, reverse=True):
            text = body.prompt[index]
            self._check_in_pieces(text, body, check_abort)
            _, text_ids = self.engine_thread.encode(text, body.add_special_tokens)
            self._check_ids(body, text_ids)
            ids[index] = text_ids
        return [ids[index] for index in range(len(body.prompt))]

    def _prediction_ids(self, body: GenerationBody, check_abort: AbortCheck) -> list[int] | None:
        """Tokenizes the prediction once for all replies. One that no reply could hold is refused cheaply."""
        if body.prediction is None:
            return None
        text = body.prediction.content
        for bound in chain([self.text_length.quick_bound(text)], self.text_length.running_bounds(text)):
            check_abort(body.num_replies)
            if bound > self.context:
                raise self.limits.too_long(f"The prediction has at least {bound} tokens")
        return self.source.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _check_in_pieces(self, text: str, body: GenerationBody, check_abort: AbortCheck) -> None:
        """Tokenizes a long text piece by piece, and refuses it as soon as it cannot fit."""
        check_abort(body.num_replies)
        if len(text.encode()) < self.context:  # It almost certainly fits, so it is tokenized only once.
            return
        for bound in self.text_length.running_bounds(text):
            self._check_bound(text, bound)
            check_abort(body.num_replies)

    def _check_bound(self, text: str, bound: int) -> None:
        if bound > self.context:
            raise self.limits.too_long(f"The prompt has {len(text)} characters, which make at least {bound} tokens")

    def _check_ids(self, body: GenerationBody, ids: list[int]) -> None:
        self._max_tokens(body, ids)  # It raises if the reply cannot fit.
        self.source.check_prompt(ids, self.context)

    def _max_tokens(self, body: GenerationBody, prompt: list[int]) -> int:
        """Returns the maximum length of a reply to this prompt. It raises if the two do not fit the context."""
        room = self.context - len(prompt)
        if room < 1:
            raise self.limits.too_long(f"The prompt has {len(prompt)} tokens")
        if body.max_tokens and body.max_tokens > room:
            found = f"The prompt has {len(prompt)} tokens and the reply may have {shown(body.max_tokens)}"
            raise self.limits.too_long(found, f"Shorten the prompt, or lower max_tokens to {room}.")
        return body.max_tokens or min(room, body.default_max_tokens or room)

    def _check_logprobs(self, body: GenerationBody, max_tokens: int, num_prompt_tokens: int = 0) -> None:
        """Limits the logprobs that one request keeps in memory. A single reply is limited only by the context."""
        limit = self.settings.max_logprob_tokens
        total = body.num_replies * max_tokens + num_prompt_tokens
        if body.num_top_logprobs is not None and body.num_replies > 1 and total > limit:
            prompts = " and of their prompts" if num_prompt_tokens else ""
            message = (
                f"The request asks for the logprobs of {body.num_replies} replies of up to {max_tokens} tokens"
                f"{prompts}, which is {total} tokens, and the limit is {limit}. Lower n or max_tokens, send fewer "
                "prompts, or raise --max-logprob-tokens."
            )
            raise ApiError(400, message, "logprobs")


@contextmanager
def _gc_paused() -> Iterator[None]:
    with _gc_lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()
