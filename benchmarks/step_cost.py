"""Times a plain decode step against the bandwidth limit, and the target's pass over trees against a single token.

python -m benchmarks.step_cost --model HuggingFaceTB/SmolLM2-1.7B-Instruct --weights int8
"""

import random
from argparse import ArgumentParser, Namespace
from statistics import median

from benchmarks.step_rounds import PLAIN_STEP, STEPS_IN_A_ROW, print_times, time_round, tree_passes
from decode import KvCacheConfig, SamplingParams
from decode.constants import WEIGHTS
from decode.core.hardware import Bandwidth
from decode.drafters.registry import build_drafter, parse_drafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.kv_cache.layout import elements_per_token
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from decode.model.target import Target
from spec_common.console import out, run_command
from spec_common.errors import require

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
    engines = {PLAIN_STEP: plain}
    if args.drafter:
        engines["step with the drafter"] = _engine_after_prefill(target, args.drafter, prompt, args)
    work = {name: engine.step for name, engine in engines.items()} | tree_passes(target, prompt, args.nodes)

    rounds = []
    shares_of_limit = []
    for _ in range(args.rounds):
        kv_bytes = _kv_bytes_read(plain)
        limit = (target.weight_bytes + kv_bytes) / bandwidth.sample()
        times = time_round(work, target.device)
        rounds.append(times)
        shares_of_limit.append(limit / times[PLAIN_STEP])
    require(
        all(engine.busy for engine in engines.values()),
        f"The drafter gave over {MAX_TOKENS_PER_STEP} tokens a step, so its reply ended early. Choose a shallower one.",
    )

    out.print(f"{target.weight_bytes / 1e6:.0f} MB of weights and {kv_bytes / 1e6:.0f} MB of KV cache")
    out.print(f"Bandwidth: {bandwidth.mean / 1e9:.1f} GB/s. A plain step reaches {median(shares_of_limit):.0%}.")
    print_times(rounds)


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


if __name__ == "__main__":
    run_command(main)
