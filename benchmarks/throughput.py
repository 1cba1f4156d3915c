"""Tokens a second with a drafter against plain decoding, at several numbers of concurrent requests.

    python -m benchmarks.throughput --model M --drafter D [--drafter useless:D] [--concurrency 1 4 16 32]

`useless:D` is the head D with its weights shuffled. Each engine answers the same requests, reads their prompts in
the time that is counted, and has an adaptive draft that starts with no knowledge. The engine that has written least
takes the next turn, so a noisy machine slows all alike. A second plain engine shows the noise that is left.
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
WAVES = 3  # requests for each place in the batch, so that most of the time is spent at full load


class Backend:
    def __init__(self, target: Target, name: str, prompts: list[list[int]], concurrency: int, reply: int) -> None:
        # The prompts come round again, which those of real users would not.
        cache, room = KvCacheConfig(0.1, enable_block_reuse=False), max(map(len, prompts)) + reply
        drafter = make_drafter(name, target.source)
        self.engine = Engine(
            target,
            drafter,
            EngineConfig(kv_cache=cache, max_batch_size=concurrency, max_seq_len=room, adaptive_draft=True),
        )
        self.requests = [self.engine.request(prompt, SamplingParams(reply)) for prompt in prompts]
        for request in self.requests:
            self.engine.submit(request)
        self.name, self.seconds = name, 0.0
        self.sizes: Counter[int] = Counter()

    @property
    def tokens(self) -> int:
        return sum(len(request.tokens) - request.prompt_length for request in self.requests)

    def take_turn(self) -> None:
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
            raise InputError(f"{USELESS} shuffles a head's weights, and {name} names none. Name one head.")
        for weight in drafter.head.parameters():
            weight.data = weight.flatten()[torch.randperm(weight.numel())].view_as(weight).detach()
    return drafter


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
        work = list(islice(cycle(prompts), max(len(prompts), WAVES * concurrency)))
        names = [*PLAIN, *args.drafter]
        plain, *_ = contenders = [Backend(target, name, work, concurrency, args.max_tokens) for name in names]
        while busy := [contender for contender in contenders if contender.engine.busy]:
            min(busy, key=lambda contender: contender.tokens).take_turn()
        for contender in contenders:
            speed, pairs = contender.tokens / contender.seconds, zip(contender.requests, plain.requests, strict=True)
            table.add_row(
                str(concurrency),
                contender.name,
                f"{speed:.1f}",
                f"{speed * plain.seconds / plain.tokens:.3f}",
                f"{sum(ours.tokens == theirs.tokens for ours, theirs in pairs) / len(work):.0%}",
                " ".join(f"{size}:{count}" for size, count in sorted(contender.sizes.items())),
            )
    out.print(table)


if __name__ == "__main__":
    run_command(main)
