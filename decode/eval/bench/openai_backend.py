"""Benchmarks an OpenAI-compatible server. Prompts are sent as token ids, so its chat template plays no part."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from decode.core.sampling_params import SamplingParams
from decode.eval.bench.backend import Backend, Reply
from decode.model.checkpoint import ModelCheckpoint
from spec_common.console import log
from spec_common.errors import InputError, require
from spec_common.openai_client import NEUTRAL_SAMPLING, BadRequestError, OpenAIClient, request_seed

# After a reply, a server's threads spin on the cores that the next backend needs. vLLM's do so for a whole second.
SETTLE_SECONDS = 2.0
IDLE_CPU_PERCENT = 50  # of one core, summed over all cores
CPU_SAMPLE_SECONDS = 0.05


class Server(Backend):
    """Times streamed completions. No request is retried, because that would distort its timing."""

    def __init__(self, option: str, source: ModelCheckpoint, params: SamplingParams) -> None:
        """Takes `NAME=URL`, and generates one token, so that a server that does not work is reported early."""
        self.name, _, url = option.partition("=")
        require(
            self.name and url and "://" not in self.name,
            "--server needs a name and a URL. Write it like vllm=http://localhost:8000.",
        )
        # A server may close an idle connection just as it is used again, and a proxy would add to the timings.
        self._client = OpenAIClient(url, f"--server {self.name}", max_idle_connections=0, proxy_local_hosts=False)
        self.url = self._client.url
        self.model = self._client.choose_model(source.name, advice=f"Serve one model as {source.name}.")
        self.takes_extra_fields = True
        # The probe is reversed so that it shares no prefix with a timed prompt.
        prompt = source.chat.ids([{"role": "user", "content": "Hello"}])[::-1]
        probe = SamplingParams(1, params.temperature, params.top_k, params.top_p)
        try:
            self._complete(prompt, probe, time.perf_counter())
        except BadRequestError:
            log.print(f"{self.name} takes only OpenAI's fields. Turn off its prefix caching and sampling defaults.")
            self.takes_extra_fields = False
            self._complete(prompt, probe, time.perf_counter())

    def generate(self, prompts: Sequence[list[int]], params: SamplingParams) -> list[Reply]:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = list(pool.map(lambda prompt: self._complete(prompt, params, start), prompts))
        _wait_for_idle_cpu()
        return replies

    def _complete(self, prompt: list[int], params: SamplingParams, start: float) -> Reply:
        body = self._body(prompt, params)
        with self._client.stream("completions", body) as response, self._client.parsing("not a completion stream"):
            return self._read_reply(response, start)

    def _read_reply(self, response: Any, start: float) -> Reply:
        arrival_seconds = []
        pieces = []
        usage = None
        is_finished = False
        for chunk in _stream_chunks(response):
            if chunk.get("error"):
                raise InputError(f"{self.name} failed during a reply ({self._client.quote(chunk)}). Check its log.")
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                arrival_seconds.append(time.perf_counter() - start)
                pieces.append(choice["text"])
                if choice.get("finish_reason") in ("stop", "length"):
                    is_finished = True
        require(is_finished, f"{self.name} ended a stream before its reply was complete. Check its log.")
        if not usage:  # Counting chunks would not do, since one may hold several tokens or none.
            raise InputError(f"{self.name} sends no token counts. Use a server that supports include_usage.")
        prompt_details = usage.get("prompt_tokens_details") or {}
        return Reply(
            length=int(usage["completion_tokens"]),
            first_token_seconds=arrival_seconds[0],
            seconds=arrival_seconds[-1],
            text="".join(pieces),
            cached_tokens=int(prompt_details.get("cached_tokens") or 0),
        )

    def _body(self, prompt: list[int], params: SamplingParams) -> dict[str, Any]:
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": params.max_tokens,
            "temperature": params.effective_temperature,
            "top_p": params.top_p or 1.0,
            "seed": request_seed(params.seed),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.takes_extra_fields:
            body.update(NEUTRAL_SAMPLING)
            body["ignore_eos"] = params.ignore_eos
            # These turn prefix caching off in llama.cpp and in vLLM.
            body["cache_prompt"] = False
            body["cache_salt"] = secrets.token_hex(8)
        if params.top_k:
            body["top_k"] = params.top_k
        return body


def _stream_chunks(response: Any) -> Iterator[Any]:
    """Yields the JSON of each server-sent event."""
    for line in response.iter_lines():
        if not line.startswith("data:"):
            continue
        data = line.removeprefix("data:").strip()
        if data != "[DONE]":
            yield json.loads(data)


def _wait_for_idle_cpu() -> None:
    deadline = time.perf_counter() + SETTLE_SECONDS
    while time.perf_counter() < deadline:
        if sum(psutil.cpu_percent(CPU_SAMPLE_SECONDS, percpu=True)) < IDLE_CPU_PERCENT:
            return
