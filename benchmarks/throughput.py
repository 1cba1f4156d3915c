"""Measures tokens a second with a drafter and with plain decoding, at several numbers of concurrent requests.

    python -m benchmarks.throughput --model M --drafter D [--drafter useless:D] [--concurrency 1 4 16 32]

`useless:D` is the head D with its weights shuffled. Each engine serves the same requests, with prefill counted in its
time, and its adaptive draft size starts with no measurements. The engine that has generated the fewest tokens runs the
next iteration, so a noisy machine slows all alike. A second plain engine shows the remaining noise.
"""

import argparse
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

import torch
from rich.table import Table

from decode.constants import QUESTIONS
from decode.core.sampling_params import SamplingParams
from decode.drafters.base import Drafter
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.registry import build_drafter, parse_drafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.eval.prompts import read_questions
from decode.kv_cache.cache import KvCacheConfig
from decode.model.checkpoint import DTYPES, ModelCheckpoint
from decode.model.loader import load_target
from decode.model.target import Target
from spec_common.console import out, run_command
from spec_common.errors import InputError

PLAIN = ("plain", "plain again")
USELESS = "useless:"
REQUESTS_PER_SLOT = 3  # so that most of the time is spent at full load


class Backend:
    """Holds one engine with all its requests submitted, and times its iterations."""

    def __init__(self, target: Target, name: str, prompts: list[list[int]], concurrency: int, max_tokens: int) -> None:
        # Prefix caching is off, because the prompts repeat, which real users' would not.
        cache = KvCacheConfig(0.1, enable_block_reuse=False)
        max_seq_len = max(map(len, prompts)) + max_tokens
        drafter = make_drafter(name, target.source)
        self.engine = Engine(
            target,
            drafter,
            EngineConfig(kv_cache=cache, max_batch_size=concurrency, max_seq_len=max_seq_len, adaptive_draft=True),
        )
        self.requests = [self.engine.request(prompt, SamplingParams(max_tokens)) for prompt in prompts]
        for request in self.requests:
            self.engine.submit(request)
        self.name = name
        self.seconds = 0.0
        self.sizes: Counter[int] = Counter()

    @property
    def tokens(self) -> int:
        return sum(len(request.tokens) - request.prompt_length for request in self.requests)

    def step(self) -> None:
        start = time.perf_counter()
        self.engine.step()
        if self.engine.overlap:  # or its step would run in the next engine's time
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - start
        self.sizes[self.engine.draft_size] += 1


def make_drafter(name: str, source: ModelCheckpoint) -> Drafter:
    if name in PLAIN:
        return Drafter()
    drafter = build_drafter(parse_drafter(name.removeprefix(USELESS)), source.spec)
    if name.startswith(USELESS):
        if not isinstance(drafter, HeadDrafter):
            raise InputError(f"{USELESS} shuffles a head's weights, but {name} is not a head. Give it a single head.")
        for weight in drafter.head.parameters():
            weight.data = weight.flatten()[torch.randperm(weight.numel())].view_as(weight).detach()
    return drafter


def run_interleaved(backends: list[Backend]) -> None:
    """Steps the engine that has generated the fewest tokens, until all have finished."""
    while True:
        busy = [backend for backend in backends if backend.engine.busy]
        if not busy:
            return
        min(busy, key=lambda backend: backend.tokens).step()


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--drafter", action="append", required=True)
    parser.add_argument("--dtype", default="auto", choices=DTYPES)
    parser.add_argument("--questions", type=Path, default=QUESTIONS)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 4, 16, 32])
    parser.add_argument("--max-tokens", type=int, default=96)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    target = load_target(ModelCheckpoint(args.model, args.dtype))
    prompts = [question.prompt(target.source) for question in read_questions(args.questions)]

    table = Table("Requests", "Decoding", "Tokens/s", "Of plain", "Same text", "Steps by tree size")
    for concurrency in args.concurrency:
        work = list(islice(cycle(prompts), max(len(prompts), REQUESTS_PER_SLOT * concurrency)))
        names = [*PLAIN, *args.drafter]
        backends = [Backend(target, name, work, concurrency, args.max_tokens) for name in names]
        plain = backends[0]
        run_interleaved(backends)
        for backend in backends:
            speed = backend.tokens / backend.seconds
            pairs = zip(backend.requests, plain.requests, strict=True)
            table.add_row(
                str(concurrency),
                backend.name,
                f"{speed:.1f}",
                f"{speed * plain.seconds / plain.tokens:.3f}",
                f"{sum(ours.tokens == theirs.tokens for ours, theirs in pairs) / len(work):.0%}",
                " ".join(f"{size}:{count}" for size, count in sorted(backend.sizes.items())),
            )
    out.print(table)


if __name__ == "__main__":
    run_command(main)
