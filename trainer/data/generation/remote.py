"""Generates replies on an OpenAI-compatible server. Prompts are sent as token ids, so its chat template is not used."""

from collections.abc import Iterable, Iterator
from itertools import islice
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any, TypeVar

from decode.core.sampling_params import SamplingParams
from decode.model.checkpoint import ModelCheckpoint
from spec_common.data.row_formats import Chat
from spec_common.errors import InputError, require
from spec_common.openai_client import (
    NEUTRAL_SAMPLING,
    BadRequestError,
    OpenAIClient,
    ServerUnavailableError,
    request_seed,
)
from trainer.data import chat_samples

Tag = TypeVar("Tag")

PAUSES: tuple[float, ...] = (0.5, 1, 2, 4, 8, 16, 30, 30, 30)  # seconds before each retry
STARTUP_RETRIES = 2  # The first requests give up early, since a mistyped URL is the likelier cause then.
PROBE = "Tokenizers disagree on 1234567 naïve llamas, 你好世界, and snake_case(x)!=0"
# These are sets of fields beyond OpenAI's. The first set that the server accepts is used.
EXTRA_FIELD_SETS: tuple[dict[str, Any], ...] = (
    # vLLM, SGLang and llama.cpp take this one.
    NEUTRAL_SAMPLING | {"skip_special_tokens": False, "return_token_ids": True},
    # TensorRT-LLM rejects return_token_ids, and returns ids when it does not detokenize.
    NEUTRAL_SAMPLING | {"skip_special_tokens": False, "top_k": 0, "detokenize": False},
)


class RemoteReplyGenerator:
    """Checks that a server has the target and its tokenizer, and then generates replies on it."""

    def __init__(self, url: str, model: str | None, source: ModelCheckpoint, concurrency: int) -> None:
        self.source = source
        self.concurrency = concurrency
        self._given_url = url
        with self._connect() as client:
            self.url = client.url
            advice = "Set data.server_model to the one that is the target."
            self.model = client.choose_model(source.name, advice, model, PAUSES[:STARTUP_RETRIES])
            self._extra_fields, response = self._probe(client)
            self._check_tokenizer(client, response)

    def complete(
        self, jobs: Iterable[tuple[Tag, list[int], SamplingParams]], eos_ids: set[int]
    ) -> Iterator[tuple[Tag, list[int]]]:
        """Yields replies as they arrive. Only the calling thread uses `jobs` and the tokenizer."""
        responses: SimpleQueue[tuple[Tag, int, Any]] = SimpleQueue()
        waiting = iter(jobs)
        num_running = 0
        cancelled = Event()
        default_end = self._default_end_token(eos_ids)
        stop_fields = {"stop_token_ids": sorted(eos_ids)} if self._extra_fields else {}

        def work(tag: Tag, body: dict[str, Any]) -> None:
            try:
                response = client.request("completions", body, PAUSES, cancelled)
            except Exception as error:
                response = error
            responses.put((tag, body["max_tokens"], response))

        with self._connect() as client:
            try:
                while True:
                    for tag, prompt, params in islice(waiting, self.concurrency - num_running):
                        body = self._body(prompt, params) | self._extra_fields | stop_fields
                        # At exit, Python waits for a pool's threads but not for daemon threads.
                        Thread(target=work, args=(tag, body), daemon=True).start()
                        num_running += 1
                    if not num_running:
                        return
                    tag, max_tokens, response = responses.get()
                    num_running -= 1
                    if isinstance(response, Exception):
                        raise response
                    with client.parsing(response):
                        reply = self._reply_ids(response, eos_ids, default_end)
                    yield tag, reply[:max_tokens]
            except ServerUnavailableError as error:
                raise InputError(
                    f"{error} What was generated so far is kept: once the server is back, run again with --resume."
                ) from None
            finally:
                cancelled.set()

    def _connect(self) -> OpenAIClient:
        return OpenAIClient(self._given_url, "data.server", max_idle_connections=self.concurrency)

    def _probe(self, client: OpenAIClient) -> tuple[dict[str, Any], Any]:
        """Returns the extra fields that the server accepts, and its response to the probe."""
        body = self._body(PROBE, SamplingParams(1))
        pauses = PAUSES[:STARTUP_RETRIES]
        for extra_fields in EXTRA_FIELD_SETS:
            try:
                return extra_fields, client.request("completions", body | extra_fields, pauses)
            except BadRequestError:
                continue
        return {}, client.request("completions", body, pauses)

    def _check_tokenizer(self, client: OpenAIClient, response: Any) -> None:
        """Compares the server's tokens for the probe with ours, since our ids mean nothing to another tokenizer."""
        plain_ids = self.source.tokenizer.encode(PROBE, add_special_tokens=False)
        ids_with_special = self.source.tokenizer.encode(PROBE, add_special_tokens=True)
        # Servers differ in whether they put a BOS first, and some give only a count, or nothing.
        with client.parsing(response):
            server_ids = response["choices"][0].get("prompt_token_ids")
            server_count = (response.get("usage") or {}).get("prompt_tokens")
            if server_ids:
                is_same = plain_ids in (server_ids, server_ids[1:]) or server_ids == ids_with_special
            else:
                is_same = server_count in (None, 0, len(plain_ids), len(plain_ids) + 1, len(ids_with_special))
        require(
            is_same,
            f"{self.model} at {self.url} has a different tokenizer from {self.source.name}. "
            "Serve the target there, or name it in data.server_model.",
        )

    def _body(self, prompt: str | list[int], params: SamplingParams) -> dict[str, Any]:
        return {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": params.max_tokens,
            "temperature": params.effective_temperature,
            "seed": request_seed(params.seed),
            "top_p": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
        }

    def _reply_ids(self, response: Any, eos_ids: set[int], default_end: list[int]) -> list[int]:
        """Returns the reply's tokens, ending as they would in our own engine."""
        choice = response["choices"][0]
        ids = choice.get("token_ids") or self._encode_continuation(choice["text"])
        if not all(type(token) is int and 0 <= token < self.source.config.vocab_size for token in ids):
            raise ValueError("a token is outside the vocabulary")
        if choice["finish_reason"] not in ("stop", "length"):
            raise ValueError("the reply was aborted")
        if choice["finish_reason"] == "stop":
            stop_token = choice.get("stop_reason") or choice.get("matched_stop")
            ids = ids + ([stop_token] if stop_token in eos_ids else default_end)
        # Cutting at the first end token also drops the added one where the server sent its own.
        for length, token in enumerate(ids, start=1):
            if token in eos_ids:
                return ids[:length]
        return ids

    def _encode_continuation(self, text: str) -> list[int]:
        """Encodes `text` as if it followed a line break, since SentencePiece puts a space before a text on its own."""
        prefix, whole, alone = self.source.tokenizer(["\n", "\n" + text, text], add_special_tokens=False).input_ids
        return whole[len(prefix) :] if whole[: len(prefix)] == prefix else alone

    def _default_end_token(self, eos_ids: set[int]) -> list[int]:
        """Returns the token that ends a chat turn, for a server that does not name it. It need not be the EOS."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
        tokens, _ = next(chat_samples.transcripts(self.source, Chat(chat), eos_ids))
        candidates = (tokens[-1], self.source.tokenizer.eos_token_id, *sorted(eos_ids))
        return [token for token in candidates if token in eos_ids][:1]
