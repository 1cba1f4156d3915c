"""Has an OpenAI-compatible server continue prompts. They travel as token ids, so the template stays ours."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Thread
from time import time
from typing import Any, TypeVar

from decode.core.sampling_params import SamplingParams
from decode.model.checkpoint import ModelCheckpoint
from spec_common.data.row_formats import Chat
from spec_common.errors import InputError, first_line, require, require_package
from spec_common.openai_client import api_key, api_root, quote
from trainer.data import chat_samples

Tag = TypeVar("Tag")

PAUSES: tuple[float, ...] = (0.5, 1, 2, 4, 8, 16, 30, 30, 30)  # seconds before each retry
MAX_PAUSE, TIMEOUT = 120.0, 600.0
PROBE = "Tokenizers disagree on 1234567 naïve llamas, 你好世界, and snake_case(x)!=0"
# Left unset, sampling settings come from the model's generation_config or the server's own defaults.
NEUTRAL = {"min_p": 0.0, "repetition_penalty": 1.0, "skip_special_tokens": False}
# Fields beyond OpenAI's: the first set that the server accepts is used.
DIALECTS: tuple[dict[str, Any], ...] = (
    NEUTRAL | {"top_k": -1, "return_token_ids": True},  # vLLM, SGLang, llama.cpp
    NEUTRAL | {"top_k": 0, "detokenize": False},  # TensorRT-LLM refuses return_token_ids, and gives ids this way
    {},
)


class _BadRequest(InputError):
    """The server understood the request and refused its fields."""


class ReplyServer:
    def __init__(self, url: str, model: str | None, source: ModelCheckpoint, concurrency: int) -> None:
        self.url, self.source, self.concurrency = api_root(url, "data.server"), source, concurrency
        self._key = api_key()
        require_package("httpx", "data.server")
        with self._client() as client:
            self.model = self._choose(self._ask(client, "models"), model)
            self._dialect = self._probe(client)

    def complete(
        self, jobs: Iterable[tuple[Tag, list[int], SamplingParams]], eos_ids: set[int]
    ) -> Iterator[tuple[Tag, list[int]]]:
        """Yields replies as they arrive. `jobs` and the tokenizer are used from the calling thread alone."""
        answers: SimpleQueue[tuple[Tag, int, Any]] = SimpleQueue()
        waiting, running, over, end = iter(jobs), 0, Event(), self._end_token(eos_ids)
        stops = {"stop_token_ids": sorted(eos_ids)} if self._dialect else {}

        def work(tag: Tag, body: dict[str, Any]) -> None:
            try:
                answer = self._ask(client, "completions", body, over)
            except Exception as error:
                answer = error
            answers.put((tag, body["max_tokens"], answer))

        with self._client() as client:
            try:
                while True:
                    for tag, prompt, params in islice(waiting, self.concurrency - running):
                        body = self._body(prompt, params) | self._dialect | stops
                        # Python waits for a pool's threads at exit, but not for daemons.
                        Thread(target=work, args=(tag, body), daemon=True).start()
                        running += 1
                    if not running:
                        return
                    tag, max_tokens, answer = answers.get()
                    running -= 1
                    if isinstance(answer, Exception):
                        raise answer
                    yield tag, self._reply(answer, eos_ids, end)[:max_tokens]
            finally:
                over.set()

    def _choose(self, listing: Any, model: str | None) -> str:
        with self._reading(listing):
            names: list[str] = [entry["id"] for entry in listing["data"]]
            alike = [name for name in names if Path(name).name.lower() == Path(self.source.name).name.lower()]
        exact = [name for name in names if name == (model or self.source.name)]
        found = exact if model else exact or alike or names
        require(
            len(found) == 1,
            f"{self.url} has no model named {model or self.source.name}. It serves: {', '.join(names) or 'none'}. "
            "Set data.server_model to the one that is the target.",
        )
        return found[0]

    def _probe(self, client: Any) -> dict[str, Any]:
        """Finds the server's dialect, and has it encode a text: our ids are noise to another tokenizer."""
        for dialect in DIALECTS:
            try:
                answer = self._ask(client, "completions", self._body(PROBE, SamplingParams(1)) | dialect)
                break
            except _BadRequest:
                if not dialect:
                    raise
        bare, marked = (self.source.tokenizer.encode(PROBE, add_special_tokens=add) for add in (False, True))
        with self._reading(answer):
            ids, count = answer["choices"][0].get("prompt_token_ids"), (answer.get("usage") or {}).get("prompt_tokens")
            # Servers differ in whether they put a BOS first, and some give only a count, or nothing.
            counts = (None, 0, len(bare), len(bare) + 1, len(marked))
            same = (bare in (ids, ids[1:]) or ids == marked) if ids else count in counts
        require(
            same,
            f"{self.model} at {self.url} has another tokenizer than {self.source.name}. "
            "Serve the target there, or name it in data.server_model.",
        )
        return dialect

    def _body(self, prompt: str | list[int], params: SamplingParams) -> dict[str, Any]:
        body = {"model": self.model, "prompt": prompt, "max_tokens": params.max_tokens}
        # llama.cpp's seeds have 32 bits, and the largest means "random".
        sampling = {"temperature": params.effective_temperature, "seed": (params.seed or 0) % 2**31}
        return body | sampling | {"top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}

    def _reply(self, answer: Any, eos_ids: set[int], end: list[int]) -> list[int]:
        with self._reading(answer):
            choice = answer["choices"][0]
            ids = choice["token_ids"] if choice.get("token_ids") else self._encode(choice["text"])
            known = all(type(token) is int and 0 <= token < self.source.config.vocab_size for token in ids)
            if not known or choice["finish_reason"] not in ("stop", "length"):  # an aborted reply is cut short
                raise ValueError
            if choice["finish_reason"] == "stop":
                named = choice.get("stop_reason") or choice.get("matched_stop")
                ids = ids + ([named] if named in eos_ids else end)
            # Up to the first end token, which also drops ours where the server sent its own.
            return ids[: next((n for n, token in enumerate(ids, start=1) if token in eos_ids), None)]

    def _encode(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so this one is encoded as the rest of another."""
        start, whole, alone = self.source.tokenizer(["\n", "\n" + text, text], add_special_tokens=False).input_ids
        return whole[len(start) :] if whole[: len(start)] == start else alone

    def _end_token(self, eos_ids: set[int]) -> list[int]:
        """For a server that does not say: the one that ends a turn, which need not be the tokenizer's EOS."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
        tokens, _ = next(chat_samples.transcripts(self.source, Chat(chat), eos_ids))
        likely = (tokens[-1], self.source.tokenizer.eos_token_id, *sorted(eos_ids))
        return [token for token in likely if token in eos_ids][:1]

    def _client(self) -> Any:
        import httpx

        return httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(TIMEOUT, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=self.concurrency),
        )

    def _ask(self, client: Any, path: str, body: Any = None, over: Event | None = None) -> Any:
        """`over` ends a run's retries. The first checks have none, and give up early: a typo is likelier then."""
        import httpx

        for pause in (*(PAUSES if over else PAUSES[:2]), None):
            try:
                response = client.request("POST" if body else "GET", f"{self.url}/{path}", json=body)
            except (httpx.RequestError, httpx.InvalidURL) as error:
                cause, asked = quote(first_line(error), self._key), 0.0
            else:
                status, answer = response.status_code, response.text
                with suppress(ValueError):
                    answer = response.json()
                if response.is_success:
                    return answer
                cause = f"{status}, {quote(answer, self._key)}"
                asked = _retry_after(response.headers.get("Retry-After", ""))
                if status < 500 and status not in (408, 429):
                    advice = "Check data.server, and that the server's context holds data.max_length tokens."
                    if status in (401, 403):
                        advice = "Set OPENAI_API_KEY to the server's key."
                    kind = _BadRequest if status in (400, 422) else InputError
                    raise kind(f"{self.url}/{path} refuses the request ({cause}). {advice}")
            if pause is None or (over or Event()).wait(max(pause, min(asked, MAX_PAUSE))):
                break
        advice = "Start the server, or correct data.server."
        if over:
            advice = "What is written is kept: once the server is back, run again with --resume."
        raise InputError(f"{self.url} keeps failing ({cause}). {advice}")

    @contextmanager
    def _reading(self, answer: Any) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, AttributeError, ValueError):
            raise InputError(
                f"{self.url} gave an answer that cannot be used ({quote(answer, self._key)}). Check the server's log, "
                "and that data.server is an OpenAI-compatible server of the target."
            ) from None


def _retry_after(header: str) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError):
        return float(header)
    date = parsedate_tz(header)
    return mktime_tz(date) - time() if date else 0.0
