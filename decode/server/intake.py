"""From a request's body to what the engine takes. It tokenizes, so it runs off the event loop."""

from decode.outputs import RequestOutput
from decode.server.errors import ApiError
from decode.server.schema import Body, ChatBody, CompletionBody
from decode.worker import Worker


class Intake:
    def __init__(self, worker: Worker, model: str, most_replies: int) -> None:
        self.worker, self.model, self.most_replies = worker, model, most_replies
        self.source, self.context = worker.engine.target.source, worker.engine.context
        # A longer text cannot fit, and to tokenize it would take seconds.
        self.most_characters = self.context * max(map(len, self.source.tokenizer.get_vocab()))

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model):
            raise ApiError(404, f"There is no model {name!r:.80} here. Use {self.model!r}.", "model", "model_not_found")

    def prepare(self, kind: type[Body], raw: bytearray) -> tuple[Body, list[RequestOutput]]:
        body = kind.parse(raw)
        self.check_model(body.model)
        if (replies := body.n * (len(body.prompt) if isinstance(body, CompletionBody) else 1)) > self.most_replies:
            message = f"The request asks for {replies} replies, and the server holds {self.most_replies}. Split it."
            raise ApiError(400, message, "n")
        prompts = self._prompts(body)
        return body, [
            self.worker.prepare(ids, body.params(self._max_tokens(body, ids)), body.stream) for ids in prompts
        ]

    def _prompts(self, body: Body) -> list[list[int]]:
        if isinstance(body, ChatBody):
            if len(body.messages) > self.context:  # even an empty one takes a token
                raise self._too_long(f"The chat has {len(body.messages)} messages", "Shorten it.")
            self._check_length(sum(len(message.content) for message in body.messages))
            return [self.source.chat.ids([message.for_template() for message in body.messages])]
        assert isinstance(body, CompletionBody)
        self._check_length(max(len(prompt) if isinstance(prompt, str) else 0 for prompt in body.prompt))
        return [self.worker.encode(prompt, add_special_tokens=True)[1] for prompt in body.prompt]

    def _check_length(self, characters: int) -> None:
        if characters > self.most_characters:
            raise self._too_long(f"The prompt has {characters} characters", "Shorten it.")

    def _max_tokens(self, body: Body, prompt: list[int]) -> int:
        room = self.context - len(prompt)
        if room < 1:
            raise self._too_long(f"The prompt has {len(prompt)} tokens", "Shorten it.")
        if body.max_tokens and body.max_tokens > room:
            found = f"The prompt has {len(prompt)} tokens and the reply may have {body.max_tokens}"
            raise self._too_long(found, f"Shorten the prompt, or lower max_tokens to {room}.")
        return body.max_tokens or min(room, body.default_max_tokens or room)

    def _too_long(self, found: str, advice: str) -> ApiError:
        message = f"{found}, and the context holds {self.context} tokens, the reply included. {advice}"
        return ApiError(400, message, code="context_length_exceeded")
