"""Turns a request's body into what the engine takes. It tokenizes, so it runs off the event loop.

The cheap checks come first, so that a refusal does not wait for work that it makes useless.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from threading import Lock

from decode.core.sampling_params import SamplingParams, shown
from decode.engine.engine_thread import EngineThread
from decode.engine.outputs import RequestOutput
from decode.server.config import Settings
from decode.server.errors import ApiError
from decode.server.nesting import check_nesting
from decode.server.prompt_length import ChatLength, TextLength
from decode.server.protocol import Body, ChatBody, CompletionBody, Limits

LARGE_BODY_BYTES = 2**15
_collector_lock = Lock()

# It is called between pieces of work with the number of replies, and raises if they are no longer wanted or possible.
Checkpoint = Callable[[int], None]
Prepared = tuple[Body, list[RequestOutput]]


class Preprocessor:
    def __init__(self, engine_thread: EngineThread, settings: Settings, most_replies: int) -> None:
        self.engine_thread = engine_thread
        self.settings = settings
        self.source = engine_thread.engine.target.source
        self.context = engine_thread.engine.context
        self.length = TextLength(self.source.tokenizer)
        self.limits = Limits(
            context=self.context,
            replies=most_replies,
            chat_length=ChatLength(self.source.chat, self.length),
            draft_tokens=engine_thread.engine.drafter.max_request_draft_tokens,
        )

    def check_model(self, name: str | None) -> None:
        served = self.settings.served_model_name
        if name is not None and name != served:
            raise ApiError(404, f"There is no model {name[:80]!r} here. Use {served!r}.", "model", "model_not_found")

    def prepare(self, kind: type[Body], raw: bytearray, checkpoint: Checkpoint) -> Prepared:
        checkpoint(1)
        body = self._parse(kind, raw)
        self.check_model(body.model)
        self.limits.check_replies(body.replies)
        # Until the prompt's length is known, a reply without a limit may be as long as the context.
        params = body.params(body.max_tokens or body.default_max_tokens or self.context)
        params.check(self.source.config.vocab_size)
        if max_tokens := body.max_tokens or body.default_max_tokens:
            self._check_logprobs(body, min(max_tokens, self.context))

        if isinstance(body, ChatBody):
            prompts = [self._chat_ids(body, checkpoint)]
        else:
            assert isinstance(body, CompletionBody)
            prompts = self._completion_ids(body, checkpoint)

        @cache
        def params_for(max_tokens: int) -> SamplingParams:
            self._check_logprobs(body, max_tokens)
            return replace(params, max_tokens=max_tokens)

        outputs = []
        for ids in prompts:
            checkpoint(body.replies)
            outputs.append(self.engine_thread.prepare_ids(ids, params_for(self._max_tokens(body, ids)), body.stream))
        return body, outputs

    def _parse(self, kind: type[Body], raw: bytearray) -> Body:
        """A large body may hold a million lists, which the garbage collector would walk many times as they are made."""
        if len(raw) <= LARGE_BODY_BYTES:
            return kind.parse(raw, self.limits)
        check_nesting(raw, self.limits.replies)
        with _collector_paused():
            try:
                return kind.parse(raw, self.limits)
            except ApiError as error:
                refusal = error.copy()  # the original holds the lists, which must be freed before the collector resumes
        raise refusal.copy()

    def _chat_ids(self, body: ChatBody, checkpoint: Checkpoint) -> list[int]:
        """Measures the rendered chat, since a template may trim a message or leave part of it out."""
        messages = [message.for_template() for message in body.messages]
        checkpoint(body.replies)
        text = self.source.chat.text(messages)
        self._check_bound(text, self.length.quick_bound(text))
        self._check_in_pieces(text, body, checkpoint)
        return self.source.chat.ids(messages)

    def _completion_ids(self, body: CompletionBody, checkpoint: Checkpoint) -> list[list[int]]:
        ids: dict[int, list[int]] = {}
        bounds: dict[int, int] = {}
        for place, prompt in enumerate(body.prompt):
            if isinstance(prompt, str):
                bounds[place] = self.length.quick_bound(prompt)
                self._check_bound(prompt, bounds[place])
            else:
                ids[place] = self._checked(body, prompt)

        def suspicion(place: int) -> tuple[bool, int, int]:
            """Ranks first the texts that are likeliest to be refused, which are the empty and the longest ones."""
            return not body.prompt[place], bounds[place], len(body.prompt[place])

        for place in sorted(bounds, key=suspicion, reverse=True):
            text = body.prompt[place]
            self._check_in_pieces(text, body, checkpoint)
            ids[place] = self._checked(body, self.engine_thread.encode(text, add_special_tokens=True)[1])
        return [ids[place] for place in range(len(body.prompt))]

    def _check_in_pieces(self, text: str, body: Body, checkpoint: Checkpoint) -> None:
        checkpoint(body.replies)
        if len(text.encode()) < self.context:  # it all but surely fits, so it is tokenized only once
            return
        for bound in self.length.running_bounds(text):
            self._check_bound(text, bound)
            checkpoint(body.replies)

    def _check_bound(self, text: str, bound: int) -> None:
        if bound > self.context:
            raise self.limits.too_long(f"The prompt has {len(text)} characters, which make at least {bound} tokens")

    def _checked(self, body: Body, ids: list[int]) -> list[int]:
        self._max_tokens(body, ids)
        self.source.check_prompt(ids, self.context)
        return ids

    def _max_tokens(self, body: Body, prompt: list[int]) -> int:
        room = self.context - len(prompt)
        if room < 1:
            raise self.limits.too_long(f"The prompt has {len(prompt)} tokens")
        if body.max_tokens and body.max_tokens > room:
            found = f"The prompt has {len(prompt)} tokens and the reply may have {shown(body.max_tokens)}"
            raise self.limits.too_long(found, f"Shorten the prompt, or lower max_tokens to {room}.")
        return body.max_tokens or min(room, body.default_max_tokens or room)

    def _check_logprobs(self, body: Body, max_tokens: int) -> None:
        """Limits the logprobs that one request keeps in memory. A single reply is limited only by the context."""
        limit = self.settings.max_logprob_tokens
        total = body.replies * max_tokens
        if body.top_count is not None and body.replies > 1 and total > limit:
            message = (
                f"The request asks for the logprobs of {body.replies} replies of up to {max_tokens} tokens, which is "
                f"{total} tokens, and the limit is {limit}. Lower n or max_tokens, send fewer prompts, "
                "or raise --max-logprob-tokens."
            )
            raise ApiError(400, message, "logprobs")


@contextmanager
def _collector_paused() -> Iterator[None]:
    with _collector_lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()
