"""Tests a real server under many `openai` clients at once, a third of which disconnect early.

    python -m benchmarks.serve_load --model M [--drafter D] [--case C] [--requests N] [any flag of `serve`]

The case `clients` passes if no request fails, every finished text equals that of the same request run alone, no
page leaks, the server's memory stays flat, and every bad request gets a 4xx. With --mixed, a third of the requests
have a JSON schema and a third have tools. With --swaps, SIGHUP makes the server load its head again meanwhile.

The case `large-fields` fills each field of both routes up to the body limit, in many ways. It passes if every refusal
costs the server under 0.2 s of CPU time, and /health and a small request are answered during a flood of such bodies.

After either, SIGTERM must end the server with status 0.
"""

import argparse
import asyncio
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from threading import Thread
from typing import Any, NamedTuple

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import large_bodies
from decode.constants import KEY_VARIABLE, MAX_BODY_BYTES
from spec_common.console import out, run_command
from spec_common.errors import require, require_positive

KEY = "not-a-secret"
MODEL = "served"
HEADERS = {"Authorization": f"Bearer {KEY}"}
MAX_MEMORY_GROWTH = 0.03  # the share by which memory may grow in the second half
MAX_REFUSAL_CPU_SECONDS = 0.2
MAX_REFUSAL_BYTES = 1000  # More would mean that the field is quoted back.
FLOOD_ROUNDS = 4  # the large bodies that each client of the flood sends
CASES = ("clients", "large-fields")
TOPICS = ("a comet", "a violin", "bread", "a glacier", "chess", "an owl", "a compiler", "the tide", "a bridge")
PROMPT_TEMPLATES = ("What is {}?", "Write a poem about {}.", "List three facts about {}.", "Explain {} to a child.")
FACTS_SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string", "maxLength": 12}, "is_alive": {"type": "boolean"}},
    "required": ["topic", "is_alive"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "look_up", "description": "Finds facts.", "parameters": FACTS_SCHEMA}}
]
WITH_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "facts", "schema": FACTS_SCHEMA}}}
MIXED_FIELDS: tuple[dict[str, Any], ...] = (
    {},
    WITH_SCHEMA,
    {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    {"tools": TOOLS},
    WITH_SCHEMA,
    {},
)

Job = dict[str, Any]


@contextmanager
def running_server(*flags: str) -> Iterator[tuple[subprocess.Popen, str]]:
    """Starts a server on a free local port, and yields its process and its address."""
    command = [sys.executable, "-m", "decode", "serve", "--port", "0", "--served-model-name", MODEL]
    command += ["--log-level", "error", *flags]
    process = subprocess.Popen(command, env=os.environ | {KEY_VARIABLE: KEY}, stderr=subprocess.PIPE, text=True)
    assert process.stderr
    try:
        for line in process.stderr:
            found = re.match(r"Serving .* at (http://\S+)/v1", line)
            if found:
                Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
                yield process, found[1]
                return
            sys.stderr.write(line)
        sys.exit("The server did not start.")
    finally:
        process.kill()
        process.wait()


def read_metrics(url: str) -> Counter[str]:
    """Returns the metrics by name, without the prefix and with a label's value after a colon."""
    text = httpx.get(f"{url}/metrics", headers=HEADERS, trust_env=False, timeout=60).text
    values = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            name = ":".join([sample.name.removeprefix("headstart_"), *sample.labels.values()])
            values[name] = sample.value
    return Counter(values)


def make_jobs(count: int, max_tokens: int, mixed: bool = False) -> list[Job]:
    """Returns chat requests, of which every other one is sampled with a seed."""
    prompts = islice(cycle(template.format(topic) for topic in TOPICS for template in PROMPT_TEMPLATES), count)
    return [
        {
            "messages": [{"role": "user", "content": text}],
            "max_tokens": max_tokens,
            "temperature": index % 2,
            "seed": index,
            **(MIXED_FIELDS[index // 2 % len(MIXED_FIELDS)] if mixed else {}),
        }
        for index, text in enumerate(prompts)
    ]


def written_out(message: Any) -> tuple[str, str]:
    """Returns the content and the tool calls of a message or a delta, as two texts."""
    calls = "".join(f"{call.function.name}({call.function.arguments})" for call in message.tool_calls or ())
    return message.content or "", calls


class LoadTest:
    """Runs each job alone, and then compares those texts with what concurrent clients get."""

    def __init__(self, url: str, pid: int, jobs: list[Job]) -> None:
        self.url = url
        self.server = psutil.Process(pid)
        self.jobs = jobs
        self.started = 0.0
        self.expected: list[tuple[str, str]] = []
        self.swap_after: set[int] = set()  # the counts of answered requests at which the head is loaded again
        self.outcomes: Counter[str] = Counter()
        self.megabytes: list[float] = []

    async def run(self, clients: int, requests: int, swaps: int = 0) -> None:
        self.swap_after = {requests * (swap + 1) // (swaps + 1) for swap in range(swaps)}
        async with self._client() as client:
            for job in self.jobs:
                answer = await client.chat.completions.create(model=MODEL, **job)
                self.expected.append(written_out(answer.choices[0].message))
        self.started = time.monotonic()
        plan = iter(self._plan(requests))
        report_every = max(1, requests // 10)
        await asyncio.gather(*(self._send_all(plan, report_every) for _ in range(clients)))

    def _plan(self, requests: int) -> list[tuple[int, int | None]]:
        """Picks a job for each request and, for every third one, the number of chunks after which it disconnects."""
        rng = random.Random(0)
        plan = []
        for index in range(requests):
            job_index = rng.randrange(len(self.jobs))
            max_chunks = rng.randrange(4) if index % 3 == 0 else None
            plan.append((job_index, max_chunks))
        return plan

    def _client(self) -> openai.AsyncOpenAI:
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, http_client=direct)

    async def _send_all(self, plan: Iterator[tuple[int, int | None]], report_every: int) -> None:
        async with self._client() as client:
            for number, max_chunks in plan:
                try:
                    outcome = await self._send(client, number, max_chunks)
                except Exception as error:  # A broken stream raises the HTTP library's own errors.
                    out.print(f"Prompt {number} failed: {error!r}")
                    outcome = "failed"
                self.outcomes[outcome] += 1
                if self.outcomes.total() in self.swap_after:
                    self.server.send_signal(signal.SIGHUP)
                if self.outcomes.total() % report_every == 0:
                    self.megabytes.append(self.server.memory_info().rss / 2**20)
                    seconds = time.monotonic() - self.started
                    out.print(f"{self.outcomes.total():5} requests, {seconds:4.0f} s, RSS {self.megabytes[-1]:.1f} MiB")

    async def _send(self, client: openai.AsyncOpenAI, number: int, max_chunks: int | None) -> str:
        """Streams one reply, and returns the outcome. With `max_chunks`, the client disconnects after that many."""
        text = ""
        calls = ""
        chunks = 0
        finish_reason = None
        async with await client.chat.completions.create(model=MODEL, stream=True, **self.jobs[number]) as stream:
            while chunks != max_chunks:
                chunk = await anext(stream, None)
                if chunk is None:
                    break
                chunks += 1
                choice = chunk.choices[0]
                new_text, new_calls = written_out(choice.delta)
                text += new_text
                calls += new_calls
                finish_reason = choice.finish_reason
        expected = self.expected[number]
        if not finish_reason and chunks == max_chunks and expected[0].startswith(text):
            return "left"
        if finish_reason and (text, calls) == expected:
            return "equal"
        out.print(f"Prompt {number} gave {(text, calls)}, and alone {expected}")
        return "different"


async def send_bad_requests(url: str, body_bytes: int = MAX_BODY_BYTES) -> bool:
    """Sends malformed and oversized requests, and tells whether each got the expected 4xx."""

    async def chunked() -> AsyncIterator[bytes]:
        for _ in range(body_bytes // 2**16 + 1):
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
            ("too large a body", 413, b" " * (body_bytes + 1)),
            ("too large a chunked body", 413, chunked()),
        ]
        refused = []
        for name, status, body in cases:
            response = await client.post("/v1/completions", content=body)
            out.print(f"{name}: {response.status_code} in {response.elapsed.total_seconds() * 1000:.0f} ms")
            refused.append(response.status_code == status and "message" in response.json()["error"])
    return all(refused)


class Trial(NamedTuple):
    """Holds how the server answered one large body, and what that cost it."""

    field: large_bodies.Field
    filling: str
    status: int
    answer_bytes: int
    cpu_seconds: float

    def __str__(self) -> str:
        what = f"{self.field.route}, {self.field.name}, filled with {self.filling}"
        return f"{self.cpu_seconds:.2f} s of CPU, status {self.status}: {what}"


def try_large_fields(url: str, pid: int, fillings: dict[str, bytes]) -> Iterator[Trial]:
    """Sends the bodies one at a time, so that all the CPU time of the server's threads belongs to that body."""
    server = psutil.Process(pid)

    def cpu_seconds() -> float:
        times = server.cpu_times()
        return times.user + times.system

    with httpx.Client(base_url=url, headers=HEADERS, trust_env=False, timeout=600) as client:
        for field in large_bodies.fields():
            for name, filling in fillings.items():
                before = cpu_seconds()
                response = client.post(field.route, content=field.filled(filling))
                client.get("/health")  # Once this is answered, the server has also freed what it parsed.
                yield Trial(field, name, response.status_code, len(response.content), cpu_seconds() - before)


async def probe_during_flood(
    url: str, bodies: list[tuple[str, bytes]], clients: int
) -> dict[str, list[httpx.Response]]:
    """Returns the answers to /health and to a small request, which are sent alternately while the clients send."""
    answers: dict[str, list[httpx.Response]] = {"/health": [], "a small request": []}
    queue = islice(cycle(bodies), clients * FLOOD_ROUNDS)
    unlimited = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(
        base_url=url, headers=HEADERS, trust_env=False, timeout=600, limits=unlimited
    ) as client:

        async def send() -> None:
            for route, body in queue:
                await client.post(route, content=body)

        flood = asyncio.gather(*(send() for _ in range(clients)))
        while not flood.done():
            answers["/health"].append(await client.get("/health"))
            small = {"prompt": "Hi", "max_tokens": 1}
            answers["a small request"].append(await client.post("/v1/completions", json=small))
        await flood
    return answers


def run_large_fields(url: str, pid: int, args: argparse.Namespace) -> dict[str, object]:
    """Returns each possible fault, with a true value if it was found."""
    fillings = large_bodies.fillings(args.max_body_bytes)
    trials = list(try_large_fields(url, pid, fillings))
    refusals = [trial for trial in trials if trial.status != 200]
    refusals.sort(key=lambda trial: trial.cpu_seconds, reverse=True)
    median = refusals[len(refusals) // 2].cpu_seconds
    out.print(f"{len(trials)} bodies of {args.max_body_bytes} bytes: {len(trials) - len(refusals)} were valid.")
    out.print(f"The median refusal took {median:.2f} s of CPU. The costliest were:")
    for trial in refusals[:10]:
        out.print(str(trial))

    costliest = [(trial.field.route, trial.field.filled(fillings[trial.filling])) for trial in refusals[:10]]
    answers = asyncio.run(probe_during_flood(url, costliest, args.clients))
    for name, responses in answers.items():
        slowest = max(response.elapsed.total_seconds() for response in responses)
        out.print(
            f"While {args.clients} clients sent those, {name} got {len(responses)} answers within {slowest:.2f} s."
        )
    most_cpu_seconds = refusals[0].cpu_seconds
    return {
        f"a refusal took {MAX_REFUSAL_CPU_SECONDS} s of CPU or more": most_cpu_seconds >= MAX_REFUSAL_CPU_SECONDS,
        "a large field got neither a 400 nor a 404": any(trial.status not in (400, 404) for trial in refusals),
        "a refusal quoted the field": any(trial.answer_bytes > MAX_REFUSAL_BYTES for trial in refusals),
        "a request failed during the flood": any(
            not response.is_success for responses in answers.values() for response in responses
        ),
    }


def wait_until_idle(url: str, seconds: float = 60) -> Counter[str]:
    """Returns the metrics once no request is left and every page is free, or else after `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        metrics = read_metrics(url)
        is_busy = metrics["requests_running"] or metrics["requests_waiting"]
        # The gauges are read one by one, so a request that is just starting may be in neither of those two.
        holds_pages = metrics["kv_cache_free_pages"] < metrics["kv_cache_pages"]
        if not (is_busy or holds_pages) or time.monotonic() >= deadline:
            return metrics
        time.sleep(0.02)


def run_clients(url: str, pid: int, args: argparse.Namespace) -> dict[str, object]:
    """Returns each possible fault, with a true value if it was found."""
    load = LoadTest(url, pid, make_jobs(args.prompts, args.max_tokens, args.mixed))
    asyncio.run(load.run(args.clients, args.requests, args.swaps))
    metrics = wait_until_idle(url)
    refused = asyncio.run(send_bad_requests(url, args.max_body_bytes))

    out.print(", ".join(f"{load.outcomes[name]} {name}" for name in ("equal", "left", "different", "failed")))
    shown = ("replies_total:cancelled", "spec_decode_num_draft_tokens_total", "spec_decode_num_accepted_tokens_total")
    out.print(", ".join(f"{name} {metrics[name]:.0f}" for name in shown))
    num_calls = sum(bool(calls) for _, calls in load.expected)
    num_swaps = metrics["head_loads_total:succeeded"]
    out.print(
        f"{num_calls} of {len(load.expected)} prompts got a tool call. The head was loaded {num_swaps:.0f} times."
    )
    first_half = load.megabytes[: len(load.megabytes) // 2 or 1]
    return {
        "a request failed": load.outcomes["failed"],
        "a text differs from that of the same request run alone": load.outcomes["different"],
        "a head swap failed": num_swaps != args.swaps,
        "pages leaked": metrics["kv_cache_free_pages"] != metrics["kv_cache_pages"],
        "memory grew": load.megabytes[-1] > (1 + MAX_MEMORY_GROWTH) * max(first_half),
        "a bad request was not refused": not refused,
    }


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--case", choices=CASES, help="run this case alone (default: both)")
    for flag, default in (
        ("--clients", 32),
        ("--requests", 1000),
        ("--prompts", 36),
        ("--max-tokens", 16),
        ("--max-body-bytes", MAX_BODY_BYTES),
    ):
        parser.add_argument(flag, type=int, default=default, help="default: %(default)s")
    parser.add_argument("--mixed", action="store_true", help="add schemas and tools; the chat template must take tools")
    parser.add_argument("--swaps", type=int, default=0, help="how often the head is loaded again (default: never)")
    args, server_flags = parser.parse_known_args(argv)
    require_positive(args, "clients", "requests", "prompts", "max_tokens", "max_body_bytes", prefix="--")
    require(0 <= args.swaps < args.requests, f"--swaps is {args.swaps}. Set it from 0 to below --requests.")

    checks: dict[str, object] = {}
    with running_server(*server_flags, "--max-body-bytes", str(args.max_body_bytes)) as (process, url):
        if args.case in (None, "clients"):
            checks |= run_clients(url, process.pid, args)
        if args.case in (None, "large-fields"):
            checks |= run_large_fields(url, process.pid, args)
        process.terminate()
        status = process.wait(60)

    checks[f"SIGTERM gave status {status}"] = status
    faults = [fault for fault, found in checks.items() if found]
    require(not faults, f"{'; '.join(faults)}.")
    out.print("Passed.")


if __name__ == "__main__":
    run_command(main)
