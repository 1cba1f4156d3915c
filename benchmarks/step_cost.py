"""Times a plain decode step against the bandwidth limit, and the target's pass over trees against a single token.

python -m benchmarks.step_cost --model HuggingFaceTB/SmolLM2-1.7B-Instruct --weights int8
"""

import random
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from decode import KvCacheConfig, SamplingParams
from decode.constants import WEIGHTS
from decode.core.hardware import Bandwidth, seconds
from decode.core.tree import Tree
from decode.drafters.registry import build_drafter, parse_drafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.kv_cache.layout import elements_per_token
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from decode.model.single_sequence import SingleSequenceRunner
from decode.model.target import Target
from spec_common.console import out, run_command

STEPS_IN_A_ROW = 5  # The first step after other work finds the CPU's caches cold, so a median of several is taken.
MAX_TOKENS_PER_STEP = 12


def main(argv: list[str]) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--weights", choices=WEIGHTS)
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--drafter", help="also time whole steps with this drafter's full tree")
    parser.add_argument("--context", type=int, default=128, help="tokens in the prompt")
    parser.add_argument("--nodes", type=int, nargs="*", default=[8, 16])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args(argv)

    source = ModelCheckpoint(args.model, weights=args.weights)
    bandwidth = Bandwidth(source.device)
    target = load_target(source)
    prompt = random.Random(0).choices(range(target.vocab_size), k=args.context)
    plain = _engine_after_prefill(target, None, prompt, args)
    work: dict[str, Callable[[], object]] = {"plain step": plain.step}
    if args.drafter:
        work["step with the drafter"] = _engine_after_prefill(target, args.drafter, prompt, args).step
    if args.nodes:
        runner = SingleSequenceRunner(target, prompt, room=max(args.nodes))
        for nodes in (1, *args.nodes):
            work[f"pass over {nodes}"] = partial(runner.score, binary_tree(nodes, target.device))

    # Every ratio is taken within one round, since a shared machine's speed drifts.
    times = defaultdict(list)
    with torch.inference_mode():
        for _ in range(args.rounds):
            kv_bytes = _kv_bytes_read(plain)
            times["limit"].append((target.weight_bytes + kv_bytes) / bandwidth.sample())
            for name, function in work.items():
                times[name].append(median(seconds(function, target.device) for _ in range(STEPS_IN_A_ROW)))

    def ratio(name: str, baseline: str) -> float:
        return median(a / b for a, b in zip(times[name], times[baseline], strict=True))

    out.print(f"{target.weight_bytes / 1e6:.0f} MB of weights and {kv_bytes / 1e6:.0f} MB of KV cache")
    out.print(f"Bandwidth: {bandwidth.mean / 1e9:.1f} GB/s. A plain step reaches {ratio('limit', 'plain step'):.0%}.")
    for name in work:
        baseline = "pass over 1" if name.startswith("pass") else "plain step"
        out.print(f"{name:<24}{median(times[name]) * 1e3:8.2f} ms, {ratio(name, baseline):.2f} times a {baseline}")


def _engine_after_prefill(target: Target, drafter_name: str | None, prompt: list[int], args: Namespace) -> Engine:
    drafter = build_drafter(parse_drafter(drafter_name), target.source.spec) if drafter_name else None
    max_tokens = args.rounds * STEPS_IN_A_ROW * MAX_TOKENS_PER_STEP
    cache = KvCacheConfig(dtype=args.kv_cache_dtype)
    engine = Engine(
        target, drafter, EngineConfig(kv_cache=cache, max_batch_size=1, max_seq_len=len(prompt) + max_tokens)
    )
    request = engine.request(prompt, SamplingParams(max_tokens, ignore_eos=True))
    engine.submit(request)
    while not request.reply:
        engine.step()
    return engine


def _kv_bytes_read(engine: Engine) -> int:
    (request,) = engine.scheduler.running
    keys, _ = engine.runner.store.runs[0]
    return request.num_computed_tokens * elements_per_token(engine.target.kv_layers) * keys.itemsize


def binary_tree(nodes: int, device: torch.device) -> Tree:
    places = torch.arange(nodes, device=device)[None]
    depths = (places + 1).log2().long()
    return Tree(places, (places - 1).clamp(min=0) // 2, depths, -depths.float(), nodes.bit_length() - 1)


if __name__ == "__main__":
    run_command(main)
