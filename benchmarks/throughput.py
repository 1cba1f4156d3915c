"""Measures tokens a second with a drafter and with plain decoding, at several numbers of concurrent requests.

    python -m benchmarks.throughput --model M --drafter D [--drafter useless:D] [--concurrency 1 4 16 32]

`useless:D` is the head D with its weights shuffled. `shared:D` is D with one draft size for the whole batch, in place
of a budget. It needs a CPU, and shows most with `--questions benchmarks/copy_and_write.jsonl`.

Each engine serves the same requests, with prefill counted in its time, and its adaptive draft size starts with no
measurements. The engine that has generated the fewest tokens runs the next iteration, so a noisy machine slows all
alike. A second plain engine shows the remaining noise.
"""

import argparse
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from rich.table import Table

from decode.constants import QUESTIONS, WEIGHTS
from decode.core.sampling_params import SamplingParams
from decode.core.stats import SpecDecodeStats
from decode.core.tree import Tree
from decode.drafters.base import Drafter
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.registry import build_drafter, parse_drafter
from decode.engine.config import EngineConfig
from decode.engine.draft_size.budget import Selection, VerifyBudget
from decode.engine.draft_size.cost_model import PassCost
from decode.engine.draft_size.pruning import CostAwarePruning
from decode.engine.engine import Engine
from decode.engine.token_budget import ScheduledStep
from decode.eval.prompts import read_questions
from decode.kv_cache.cache import KvCacheConfig
from decode.model.checkpoint import DTYPES, ModelCheckpoint
from decode.model.loading.loader import load_target
from decode.model.target import Target
from spec_common.console import print_report, run_command
from spec_common.errors import InputError

PLAIN = ("plain", "plain again")
USELESS = "useless:"
SHARED = "shared:"
REQUESTS_PER_SLOT = 3  # so that most of the time is spent at full load


class SharedSizeBudget(VerifyBudget):
    """Keeps the same number of nodes of every tree: the number that gains most over its cost."""

    def select(self, tree: Tree) -> Selection:
        assert self.costs is not None
        drafts = tree.cum_logprobs.sort(dim=1, descending=True).values[:, 1:]
        probs = (drafts + self.log_calibrations[:, None]).exp().clamp(max=1).numpy()
        num_nodes = np.concatenate([[0], (probs > 0).sum(0).cumsum()])  # Padding takes no rows here either.
        gains = np.concatenate([[0], probs.sum(0).cumsum()])
        fits = num_nodes <= self.max_nodes
        tree = tree.best(1 + int((gains[fits] - self.costs.numpy()[num_nodes[fits]]).argmax()))
        return Selection.whole_and_ranked(tree)


class SharedSizePruning(CostAwarePruning):
    def budget(self, step: ScheduledStep) -> VerifyBudget:
        return SharedSizeBudget(**vars(super().budget(step)))


class Backend:
    """Holds one engine with all its requests submitted, and times its iterations."""

    def __init__(self, target: Target, name: str, prompts: list[list[int]], concurrency: int, max_tokens: int) -> None:
        # Prefix caching is off, because the prompts repeat, which real users' would not.
        cache = KvCacheConfig(0.1, enable_block_reuse=False)
        max_seq_len = max(map(len, prompts)) + max_tokens
        drafter = make_drafter(name.removeprefix(SHARED), target.source)
        config = EngineConfig(kv_cache=cache, max_batch_size=concurrency, max_seq_len=max_seq_len, adaptive_draft=True)
        policy = SharedSizePruning(drafter.size, PassCost.of(target)) if name.startswith(SHARED) else None
        self.engine = Engine(target, drafter, config, draft_size_policy=policy)
        self.requests = [self.engine.request(prompt, SamplingParams(max_tokens)) for prompt in prompts]
        for request in self.requests:
            self.engine.submit(request)
        self.name = name
        self.seconds = 0.0

    @property
    def tokens(self) -> int:
        return sum(len(request.tokens) - request.prompt_length for request in self.requests)

    def per_decode_step(self, count: Callable[[SpecDecodeStats], int]) -> float:
        """Returns the mean of a count over all the requests' decode steps."""
        stats = [request.acceptance for request in self.requests]
        return sum(map(count, stats)) / sum(each.steps.total() for each in stats)

    def step(self) -> None:
        start = time.perf_counter()
        self.engine.step()
        if self.engine.overlap:  # or its step would run in the next engine's time
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - start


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
    parser.add_argument("--weights", choices=WEIGHTS)
    parser.add_argument("--questions", type=Path, default=QUESTIONS)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 4, 16, 32])
    parser.add_argument("--max-tokens", type=int, default=96)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    target = load_target(ModelCheckpoint(args.model, args.dtype, weights=args.weights))
    prompts = [question.prompt(target.source) for question in read_questions(args.questions)]

    table = Table("Requests", "Decoding", "Tokens/s", "Of plain", "Same text", "Drafted", "Accepted")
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
                f"{backend.per_decode_step(lambda stats: stats.drafted):.2f}",
                f"{backend.per_decode_step(lambda stats: stats.accepted):.2f}",
            )
    print_report(table)


if __name__ == "__main__":
    run_command(main)
