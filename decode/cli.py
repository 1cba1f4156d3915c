"""`python -m decode`."""

import sys
import time
from argparse import ArgumentParser, Namespace
from functools import partial

from decode import corpus, tune
from decode.bench import command as bench
from decode.cache import KvCacheConfig
from decode.console import log
from decode.doctor import command as doctor
from decode.drafters.base import DecodingConfig, Drafter
from decode.drafters.names import CHOICES, build_drafter, parse_drafter
from decode.engine import Engine
from decode.llm import LLM
from decode.request import SamplingParams
from decode.rules import flags as acceptance
from decode.selfcheck import load_target
from decode.selftest import command as selftest
from decode.server import command as server
from decode.source import DTYPES, WEIGHTS, ModelSource, check_prompt, first_gpus
from heads.errors import require

FIXED_DRAFT = "always draft the whole tree, even where a smaller one is faster"


def build_parser() -> ArgumentParser:
    model = ArgumentParser(add_help=False)
    add = model.add_argument
    add("--model", required=True, help="the target: a Hub name or a folder")
    add("--adapter", help="a LoRA adapter for the target: a Hub name or a folder")
    add("--gpus", type=int, default=1, help="spread the target's layers over this many GPUs (default: %(default)s)")
    add("--dtype", default="auto", choices=DTYPES, help="auto is float32 on a CPU and half precision on a GPU")
    add("--weights", choices=WEIGHTS, help="on a CPU, round the target's weights to this; it can change the text")

    shared = ArgumentParser(add_help=False, parents=[model])
    add = shared.add_argument
    add("--draft-depth", type=int, help="the longest draft; alone, it makes a head draft a chain")
    add("--draft-top-k", type=int, help="children of each node in a head's tree (default: as tuned or validated)")
    add("--draft-tokens", type=int, help="draft tokens verified in a step (default: as tuned or validated)")

    sampling = ArgumentParser(add_help=False)
    add = sampling.add_argument
    add("--max-tokens", type=int, default=256, help="the most tokens in a reply (default: %(default)s)")
    add("--temperature", type=float, help="sample at this temperature (default: greedy)")
    add("--top-k", type=int, help="sample from the k likeliest tokens")
    add("--top-p", type=float, help="sample from the likeliest tokens that hold this share of probability")

    parser = ArgumentParser(prog="python -m decode", description="Decode faster by drafting.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    generate = commands.add_parser("generate", parents=[shared, sampling], help="answer one prompt")
    generate.set_defaults(run=run_generate)
    add = generate.add_argument
    add("prompt", help="the user's message")
    add("--drafter", help=CHOICES)
    add("--fixed-draft", action="store_true", help=FIXED_DRAFT)
    add("--seed", type=int, help="one seed gives one text, with any drafter (default: random)")
    add("--stop", action="append", help="end the reply at this text; may be repeated")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    acceptance.add_arguments(generate)

    benchmark = commands.add_parser("bench", parents=[shared, sampling], help="time drafters against plain decoding")
    benchmark.set_defaults(run=run_bench, stop=None, fixed_draft=False)
    add = benchmark.add_argument
    add("--drafter", action="append", default=[], help=f"{CHOICES}; may be repeated")
    add("--seed", type=int, default=0, help="the seed of every sampled reply (default: %(default)s)")
    bench.add_arguments(benchmark)

    serve = commands.add_parser("serve", parents=[shared], help="answer OpenAI's API over HTTP")
    serve.set_defaults(run=run_serve)
    add = serve.add_argument
    add("--drafter", help=CHOICES)
    add("--fixed-draft", action="store_true", help=FIXED_DRAFT)
    add("--max-batch-size", type=int, default=32, help="replies that are decoded together (default: %(default)s)")
    add("--max-seq-len", type=int, help="the most tokens in a prompt and its reply (default: the model's)")
    add("--kv-cache-tokens", type=int, help="the most tokens in the KV cache (default: what fits)")
    add(
        "--kv-cache-fraction",
        type=float,
        default=KvCacheConfig.free_gpu_memory_fraction,
        help="the most of the free memory that the KV cache takes (default: %(default)s)",
    )
    acceptance.add_arguments(serve)
    server.add_arguments(serve)

    tuner = commands.add_parser("tune", parents=[model, sampling], help="find a head's fastest trees on this device")
    tuner.set_defaults(run=lambda args: tune.run(args, _source(args), _params(args)), seed=0, stop=None)
    tune.add_arguments(tuner)

    examiner = commands.add_parser("doctor", parents=[model, sampling], help="say why a head is slow")
    examiner.set_defaults(run=lambda args: doctor.run(args, _source(args), _params(args)), seed=0, stop=None)
    doctor.add_arguments(examiner)

    tester = commands.add_parser("selftest", help="check and time the kernels and the engine on this device")
    tester.set_defaults(run=selftest.run)
    selftest.add_arguments(tester)

    datastore = commands.add_parser("datastore", help="build a datastore to draft from, out of text or chats")
    datastore.set_defaults(run=corpus.run)
    corpus.add_arguments(datastore)
    return parser


def run_generate(args: Namespace) -> None:
    params, rule, source = _params(args), acceptance.rule(args), _source(args)
    if args.raw:
        prompt = source.tokenizer.encode(args.prompt)
    else:
        prompt = source.chat_ids([{"role": "user", "content": args.prompt}])
    check_prompt(prompt, source.max_positions, source.config.vocab_size)
    _check_draft_flags(args)
    drafter = None if args.drafter is None else _drafter(args.drafter, args, source)
    target = load_target(source)
    room = len(prompt) + len(target.reply_start) + params.max_tokens
    adaptive, overlap = not (args.fixed_draft or (rule and rule.depends_on_draft)), target.device.type != "cpu"
    engine = Engine(target, drafter, max_batch_size=1, max_seq_len=room, rule=rule, adaptive=adaptive, overlap=overlap)

    request, shown, start = engine.request(prompt, params), 0, time.perf_counter()
    for _ in engine.run([request]):
        text = request.settled_text
        sys.stdout.write(text[shown:])
        sys.stdout.flush()
        shown = max(shown, len(text))
    speed = len(request.reply) / (time.perf_counter() - start)
    print(flush=True)
    log.print(f"{len(request.reply)} tokens, {speed:.1f} a second, acceptance length {request.acceptance.length:.2f}")


def run_bench(args: Namespace) -> None:
    _check_draft_flags(args)
    params, source = _params(args), _source(args)
    bench.run(args, source, {name: _drafter(name, args, source) for name in args.drafter}, params)


def run_serve(args: Namespace) -> None:
    _check_draft_flags(args)
    first_gpus(args.gpus, "--gpus")
    make_llm = partial(
        LLM,
        args.model,
        speculative_config=None if args.drafter is None else _configs(args.drafter, args),
        acceptance=acceptance.rule(args),
        adaptive_draft=False if args.fixed_draft else None,
        kv_cache_config=KvCacheConfig(args.kv_cache_fraction, args.kv_cache_tokens),
        dtype=args.dtype,
        weights=args.weights,
        max_batch_size=args.max_batch_size,
        max_seq_len=args.max_seq_len,
        pipeline_parallel_size=args.gpus,
        adapter=args.adapter,
    )
    server.serve(make_llm, args)


def _source(args: Namespace) -> ModelSource:
    return ModelSource(args.model, args.dtype, args.adapter, first_gpus(args.gpus, "--gpus"), weights=args.weights)


def _params(args: Namespace) -> SamplingParams:
    return SamplingParams(args.max_tokens, args.temperature, args.top_k, args.top_p, args.seed, args.stop)


def _drafter(name: str, args: Namespace, source: ModelSource) -> Drafter:
    return build_drafter(_configs(name, args), source.spec)


def _configs(name: str, args: Namespace) -> list[DecodingConfig]:
    return parse_drafter(name, args.draft_depth, args.draft_top_k, args.draft_tokens)


def _check_draft_flags(args: Namespace) -> None:
    shaped = (args.draft_depth, args.draft_top_k, args.draft_tokens) != (None,) * 3 or args.fixed_draft
    require(
        args.drafter not in (None, []) or not shaped,
        "The --draft flags and --fixed-draft shape a drafter's tree. Add --drafter, or drop them.",
    )


def main(argv: list[str]) -> None:
    args = build_parser().parse_args(argv)
    args.run(args)
