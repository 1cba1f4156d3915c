"""A real server under many `openai` clients at once, a third of which leave early.

    python -m benchmarks.serve_load --model M [--drafter D] [--requests N] [any flag of `serve`]

It passes if no request fails, every finished text equals its solo run, no page leaks, the server's memory stays
flat, every bad request gets a 4xx, and SIGTERM ends the server with status 0.
"""

import argparse
import asyncio
import json
import os
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from threading import Thread
from typing import Any

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from decode.console import out, run_command
from decode.server.command import KEY_VARIABLE, Settings
from heads.errors import require, require_positive

KEY, MODEL = "not-a-secret", "served"
HEADERS = {"Authorization": f"Bearer {KEY}"}
FLAT = 0.03  # the share by which memory may grow in the second half
TOPICS = ("a comet", "a violin", "bread", "a glacier", "chess", "an owl", "a compiler", "the tide", "a bridge")
ASKS = ("What is {}?", "Write a poem about {}.", "List three facts about {}.", "Explain {} to a child.")

Job = dict[str, Any]


@contextmanager
def running_server(*flags: str) -> Iterator[tuple[subprocess.Popen, str]]:
    """The process, and its address."""
    command = [sys.executable, "-m", "decode", "serve", "--port", "0", "--served-model-name", MODEL, *flags]
    process = subprocess.Popen(command, env=os.environ | {KEY_VARIABLE: KEY}, stderr=subprocess.PIPE, text=True)
    assert process.stderr
    try:
        for line in process.stderr:
            if found := re.match(r"Serving .* at (http://\S+)/v1", line):
                Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
                yield process, found[1]
                return
            sys.stderr.write(line)
        sys.exit("The server did not start.")
    finally:
        process.kill()
        process.wait()


def read_metrics(url: str) -> Counter[str]:
    """By name without the prefix, with a label's value after a colon."""
    text = httpx.get(f"{url}/metrics", headers=HEADERS, trust_env=False).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return Counter({":".join([s.name.removeprefix("headstart_"), *s.labels.values()]): s.value for s in samples})


def make_jobs(count: int, max_tokens: int) -> list[Job]:
    """Every other one is sampled, with a seed."""
    prompts = islice(cycle(ask.format(topic) for topic in TOPICS for ask in ASKS), count)
    return [
        {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, "temperature": n % 2, "seed": n}
        for n, text in enumerate(prompts)
    ]


class Load:
    def __init__(self, url: str, pid: int, jobs: list[Job]) -> None:
        self.url, self.server, self.jobs = url, psutil.Process(pid), jobs
        self.solo: list[str] = []
        self.outcomes: Counter[str] = Counter()
        self.megabytes: list[float] = []

    async def run(self, clients: int, requests: int) -> None:
        async with self._client() as client:
            for job in self.jobs:
                answer = await client.chat.completions.create(model=MODEL, **job)
                self.solo.append(answer.choices[0].message.content or "")
        rng, self.started = random.Random(0), time.monotonic()
        plan = iter([(rng.randrange(len(self.jobs)), None if n % 3 else rng.randrange(4)) for n in range(requests)])
        await asyncio.gather(*(self._send_all(plan, max(1, requests // 10)) for _ in range(clients)))

    def _client(self) -> openai.AsyncOpenAI:
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, http_client=direct)

    async def _send_all(self, plan: Iterator[tuple[int, int | None]], report_every: int) -> None:
        async with self._client() as client:
            for number, patience in plan:
                try:
                    outcome = await self._send(client, number, patience)
                except Exception as error:  # a broken stream raises the HTTP library's own errors
                    out.print(f"Prompt {number} failed: {error!r}")
                    outcome = "failed"
                self.outcomes[outcome] += 1
                if self.outcomes.total() % report_every == 0:
                    self.megabytes.append(self.server.memory_info().rss / 2**20)
                    seconds = time.monotonic() - self.started
                    out.print(f"{self.outcomes.total():5} requests, {seconds:4.0f} s, RSS {self.megabytes[-1]:.1f} MiB")

    async def _send(self, client: openai.AsyncOpenAI, number: int, patience: int | None) -> str:
        """With `patience`, the client leaves after that many chunks."""
        text, chunks, finish_reason = "", 0, None
        async with await client.chat.completions.create(model=MODEL, stream=True, **self.jobs[number]) as stream:
            while chunks != patience and (chunk := await anext(stream, None)):
                choice, chunks = chunk.choices[0], chunks + 1
                text, finish_reason = text + (choice.delta.content or ""), choice.finish_reason
        if not finish_reason and chunks == patience and self.solo[number].startswith(text):
            return "left"
        if finish_reason and text == self.solo[number]:
            return "equal"
        out.print(f"Prompt {number} gave {text!r}, and alone {self.solo[number]!r}")
        return "different"


async def send_bad_requests(url: str) -> bool:
    """Whether each gets its 4xx."""

    async def chunked() -> AsyncIterator[bytes]:
        for _ in range(Settings.max_body_bytes // 2**16 + 1):
            yield b" " * 2**16

    async with httpx.AsyncClient(base_url=url, headers=HEADERS, trust_env=False, timeout=60) as client:
        context = (await client.get("/v1/models")).json()["data"][0]["max_model_len"]
        cases: list[tuple[str, int, Any]] = [
            ("broken JSON", 400, '{"prompt": '),
            ("a wrong type", 400, '{"prompt": "Hi", "max_tokens": "many"}'),
            ("NaN", 400, '{"prompt": "Hi", "temperature": NaN}'),
            ("a lone surrogate", 400, '{"prompt": "\\ud800"}'),
            ("another model", 404, '{"prompt": "Hi", "model": "other"}'),
            ("too long a prompt", 400, json.dumps({"prompt": "a " * (context + 1)})),
            ("too long a reply", 400, json.dumps({"prompt": "Hi", "max_tokens": context})),
            ("too large a body", 413, b" " * (Settings.max_body_bytes + 1)),
            ("too large a chunked body", 413, chunked()),
        ]
        refused = []
        for name, status, body in cases:
            response = await client.post("/v1/completions", content=body)
            out.print(f"{name}: {response.status_code} in {response.elapsed.total_seconds() * 1000:.0f} ms")
            refused.append(response.status_code == status and "message" in response.json()["error"])
    return all(refused)


def wait_until_idle(url: str, seconds: float = 60) -> Counter[str]:
    """The metrics then, or after `seconds`."""
    deadline = time.monotonic() + seconds
    while (now := read_metrics(url))["requests_running"] + now["requests_waiting"] and time.monotonic() < deadline:
        time.sleep(0.02)
    return now


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    for flag, default in (("--clients", 32), ("--requests", 1000), ("--prompts", 36), ("--max-tokens", 16)):
        parser.add_argument(flag, type=int, default=default, help="default: %(default)s")
    args, server_flags = parser.parse_known_args(argv)
    require_positive(args, "clients", "requests", "prompts", "max_tokens", prefix="--")

    with running_server(*server_flags) as (process, url):
        load = Load(url, process.pid, make_jobs(args.prompts, args.max_tokens))
        asyncio.run(load.run(args.clients, args.requests))
        metrics, refused = wait_until_idle(url), asyncio.run(send_bad_requests(url))
        process.terminate()
        status = process.wait(60)

    out.print(", ".join(f"{load.outcomes[name]} {name}" for name in ("equal", "left", "different", "failed")))
    shown = ("replies_total:cancelled", "spec_decode_num_draft_tokens_total", "spec_decode_num_accepted_tokens_total")
    out.print(", ".join(f"{name} {metrics[name]:.0f}" for name in shown))
    checks = {
        "a request failed": load.outcomes["failed"],
        "a text differs from its solo run": load.outcomes["different"],
        "pages leaked": metrics["kv_cache_free_pages"] != metrics["kv_cache_pages"],
        "memory grew": load.megabytes[-1] > (1 + FLAT) * max(load.megabytes[: len(load.megabytes) // 2 or 1]),
        "a bad request was not refused": not refused,
        f"SIGTERM gave status {status}": status,
    }
    faults = [fault for fault, found in checks.items() if found]
    require(not faults, f"{'; '.join(faults)}.")
    out.print("Passed.")


if __name__ == "__main__":
    run_command(main)
