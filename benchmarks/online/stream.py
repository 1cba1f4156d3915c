"""Sends requests to real servers, with idle gaps between them."""

import asyncio
import random
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import httpx
import psutil
import yaml

from benchmarks.serve_load import HEADERS, MODEL, read_metrics, running_server
from spec_common.errors import require

POINT_EVERY = 100  # After each this many requests, the serving head is kept for measuring.
BURST = 4  # This many requests arrive together.
LATENCY_WARM_UP = 48  # The learner has work to do once it has more requests than it holds out.
LATENCY_PAIRS = 30
SETTLE_SECONDS = 0.3  # By this time after a request, its server has let the learner go on.
SSL_CONTEXT = httpx.create_ssl_context()  # Each client would otherwise make its own, within the time that is measured.


@dataclass(frozen=True)
class Load:
    server_flags: Sequence[str]
    max_tokens: int
    idle_seconds: float  # the mean idle time for each request


def send(url: str, prompts: Sequence[str], max_tokens: int) -> list[str]:
    """Sends greedy chat requests all at once, and returns the replies."""

    async def reply(client: httpx.AsyncClient, prompt: str) -> str:
        messages = [{"role": "user", "content": prompt}]
        body = {"model": MODEL, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
        response = await client.post(f"{url}/v1/chat/completions", json=body)
        return response.raise_for_status().json()["choices"][0]["message"]["content"]

    async def replies() -> list[str]:
        async with httpx.AsyncClient(headers=HEADERS, timeout=600, trust_env=False, verify=SSL_CONTEXT) as client:
            return await asyncio.gather(*(reply(client, prompt) for prompt in prompts))

    return asyncio.run(replies())


def serve_stream(prompts: Sequence[str], head: Path | None, load: Load, folder: Path) -> list[str]:
    """Returns the replies of a server that learns. Its head after N requests is copied to `folder`/heads/N."""
    generator = random.Random(0)
    drafter = ["--drafter", str(head)] if head else []
    replies: list[str] = []
    with running_server(*load.server_flags, *drafter, "--learn", str(folder / "learn")) as (_, url):
        for start in range(0, len(prompts), BURST):
            if start % POINT_EVERY == 0:
                _copy_serving_head(url, folder / "heads" / str(start))
            replies += send(url, prompts[start : start + BURST], load.max_tokens)
            time.sleep(generator.uniform(0, 2 * BURST * load.idle_seconds))
        _copy_serving_head(url, folder / "heads" / str(len(prompts)))
    return replies


def _copy_serving_head(url: str, destination: Path) -> None:
    for name in read_metrics(url):
        if name.startswith("head_info:"):
            path, _, _ = name.removeprefix("head_info:").rpartition(":")
            shutil.copytree(path, destination)


def compare_latency(prompts: Sequence[str], head: Path, load: Load, folder: Path) -> dict[str, float]:
    """Sends each request to a server that learns and to one that does not, in turns, and returns the medians.

    This learner never runs out of work, and never publishes. It is suspended while the other server answers.
    """
    recipe = folder / "always_busy.yaml"
    folder.mkdir(parents=True)
    recipe.write_text(yaml.safe_dump({"base": "base/learn.yaml", "learn": {"passes": 1000, "min_gain": 1000}}))
    flags = [*load.server_flags, "--drafter", str(head)]
    learn_flags = ["--learn", str(folder / "learn"), "--learn-recipe", str(recipe)]
    with running_server(*flags) as (_, plain_url), running_server(*flags, *learn_flags) as (server, learning_url):
        for start in range(0, LATENCY_WARM_UP, BURST):
            for url in (plain_url, learning_url):
                send(url, prompts[start : start + BURST], load.max_tokens)
        while not (folder / "learn" / "run" / "start").exists():
            require(read_metrics(learning_url)["learner_up"], "The learner has ended. Read its error above.")
            time.sleep(1)
        learner = psutil.Process(server.pid).children(recursive=True)
        cpu_seconds = -_cpu_seconds(learner)
        learning, not_learning = [], []
        for prompt in prompts[LATENCY_WARM_UP : LATENCY_WARM_UP + LATENCY_PAIRS]:
            time.sleep(load.idle_seconds)
            learning.append(_latency(learning_url, prompt, load.max_tokens))
            with _suspended(learner):
                time.sleep(load.idle_seconds)
                not_learning.append(_latency(plain_url, prompt, load.max_tokens))
        cpu_seconds += _cpu_seconds(learner)
    return {"learning": median(learning), "not_learning": median(not_learning), "learner_cpu_seconds": cpu_seconds}


def _latency(url: str, prompt: str, max_tokens: int) -> float:
    start = time.perf_counter()
    send(url, [prompt], max_tokens)
    return time.perf_counter() - start


def _cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    return sum(process.cpu_times().user for process in processes)


@contextmanager
def _suspended(processes: Sequence[psutil.Process]) -> Iterator[None]:
    time.sleep(SETTLE_SECONDS)
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()
