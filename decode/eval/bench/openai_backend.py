"""An OpenAI-compatible server as a peer. Prompts travel as token ids, so its chat template plays no part."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from decode.core.sampling_params import SamplingParams
from decode.eval.bench.backend import Backend, Reply
from decode.model.checkpoint import ModelCheckpoint
from spec_common.console import log
from spec_common.errors import InputError, first_line, require
from spec_common.openai_client import api_key, api_root, quote

TIMEOUT = 600.0
# After a reply, a server's threads spin on the cores that the next contender needs: vLLM's for a whole second.
SETTLE_SECONDS = 2.0
# Beyond OpenAI's fields. Without them, vLLM and llama.cpp sample by defaults of their own, and reuse prompts.
NEUTRAL = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "cache_prompt": False}


class _BadRequest(InputError):
    """The server understood the request and refused its fields."""


class Server(Backend):
    def __init__(self, option: str, source: ModelCheckpoint, params: SamplingParams) -> None:
        """From `NAME=URL`. It asks for one token now, so that a server that cannot answer is refused early."""
        import httpx

        self.name, _, url = option.partition("=")
        require(
            self.name and url and "://" not in self.name,
            "--server needs a name and a URL. Write it like vllm=http://localhost:8000.",
        )
        self.url, self._key = api_root(url, f"--server {self.name}"), api_key()
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(TIMEOUT, connect=10),
            # A server may close an idle connection just as its turn comes again.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=urlsplit(self.url).hostname not in ("localhost", "127.0.0.1", "::1"),  # no proxy is timed
        )
        self.model, self.extended = self._find_model(source.name), True
        prompt = source.chat.ids([{"role": "user", "content": "Hello"}])[::-1]
        probe = SamplingParams(1, params.temperature, params.top_k, params.top_p)
        try:
            self._complete(prompt, probe, time.perf_counter())
        except _BadRequest:
            log.print(f"{self.name} takes only OpenAI's fields. Turn its prompt cache and sampling defaults off.")
            self.extended = False
            self._complete(prompt, probe, time.perf_counter())

    def generate(self, prompts: Sequence[list[int]], params: SamplingParams) -> list[Reply]:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = list(pool.map(lambda prompt: self._complete(prompt, params, start), prompts))
        _wait_for_quiet()
        return replies

    def _find_model(self, wanted: str) -> str:
        with self._asking("models") as response:
            names = [entry["id"] for entry in json.loads(response.read())["data"]]
            alike = [name for name in names if Path(name).name.lower() == Path(wanted).name.lower()]
        found = [name for name in alike if name == wanted] or alike or names
        require(
            len(found) == 1,
            f"{self.name} serves {quote(', '.join(names) or 'nothing', self._key)}. Serve one model as {wanted}.",
        )
        return found[0]

    def _complete(self, prompt: list[int], params: SamplingParams, start: float) -> Reply:
        times, pieces, usage, finished = [], [], None, False
        with self._asking("completions", self._body(prompt, params)) as response:
            for line in response.iter_lines():
                if not line.startswith("data:") or (data := line.removeprefix("data:").strip()) == "[DONE]":
                    continue
                chunk = json.loads(data)
                if chunk.get("error"):
                    raise InputError(f"{self.name} failed in a reply ({quote(chunk, self._key)}). Check its log.")
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    times.append(time.perf_counter() - start)
                    pieces.append(choice["text"])
                    finished = finished or choice.get("finish_reason") in ("stop", "length")
            require(finished, f"{self.name} broke off a reply. Check its log.")
            if not usage:  # a chunk may hold several tokens, or none
                raise InputError(f"{self.name} sends no token counts. Use a server that honours include_usage.")
            return Reply(
                length=int(usage["completion_tokens"]),
                first_token_seconds=times[0],
                seconds=times[-1],
                text="".join(pieces),
                cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
            )

    def _body(self, prompt: list[int], params: SamplingParams) -> dict[str, Any]:
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": params.max_tokens,
            "temperature": params.effective_temperature,
            "top_p": params.top_p or 1.0,
            "seed": (params.seed or 0) % 2**31,  # llama.cpp's seeds have 32 bits, and the largest means "random"
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.extended:
            body |= NEUTRAL | {"cache_salt": secrets.token_hex(8), "ignore_eos": params.ignore_eos}
        return body | ({"top_k": params.top_k} if params.top_k else {})

    @contextmanager
    def _asking(self, path: str, body: dict[str, Any] | None = None) -> Iterator[Any]:
        """The response. Whatever goes wrong, also while it is read, is explained. A retry would spoil a timing."""
        import httpx

        place = f"{self.name} at {self.url}/{path}"
        try:
            with self._client.stream("POST" if body else "GET", f"{self.url}/{path}", json=body) as response:
                if not response.is_success:
                    said, status = response.read().decode(errors="replace"), response.status_code
                    with suppress(ValueError):
                        said = json.loads(said)
                    advice = "Check the URL, and that it serves this model with enough context."
                    if status in (401, 403):
                        advice = "Set OPENAI_API_KEY to the server's key."
                    kind = _BadRequest if status in (400, 422) else InputError
                    raise kind(f"{place} refuses the request ({status}, {quote(said, self._key)}). {advice}")
                yield response
        except InputError:
            raise
        except (httpx.RequestError, httpx.InvalidURL) as error:
            cause = quote(first_line(error), self._key)
            raise InputError(f"{place} does not answer ({cause}). Start it, or correct the URL.") from None
        except (LookupError, TypeError, AttributeError, ValueError):
            raise InputError(f"{place} does not answer as OpenAI's API does. Correct the URL.") from None


def _wait_for_quiet() -> None:
    """Until less than half of one core is busy."""
    deadline = time.perf_counter() + SETTLE_SECONDS
    while time.perf_counter() < deadline and sum(psutil.cpu_percent(0.05, percpu=True)) >= 50:
        pass
