"""`python -m decode`."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

from decode.cli import bench, datastore, doctor, selftest, tune
from decode.cli import serve as server
from decode.cli.args import build_parser
from decode.cli.generate import stream
from decode.cli.verifier_flags import chosen_verifier
from decode.core.hardware import first_gpus
from decode.core.sampling_params import SamplingParams
from decode.drafters.base import DecodingConfig, Drafter
from decode.drafters.registry import build_drafter, parse_drafter
from decode.kv_cache.cache import KvCacheConfig
from decode.llm import LLM
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loader import load_target
from spec_common.errors import require


def run_generate(args: Namespace) -> None:
    params, verifier, source = _params(args), chosen_verifier(args), _source(args)
    chat = [{"role": "user", "content": args.prompt}]
    prompt = source.chat.plain_text_ids(args.prompt) if args.raw else source.chat.ids(chat)
    source.check_prompt(prompt)
    _check_draft_flags(args)
    drafter = None if args.drafter is None else _drafter(args.drafter, args, source)
    require(drafter or not args.color, "--color shows what a drafter got right. Add --drafter, or drop it.")
    stream(load_target(source), drafter, verifier, prompt, params, args.fixed_draft, args.color)


def run_bench(args: Namespace) -> None:
    _check_draft_flags(args)
    params, source = _params(args), _source(args)
    bench.run(args, source, {name: _drafter(name, args, source) for name in args.drafter}, params)


def run_serve(args: Namespace) -> None:
    _check_draft_flags(args)
    first_gpus(args.gpus, "--gpus")  # to refuse it before the port is taken
    make_llm = partial(
        LLM,
        args.model,
        speculative_config=None if args.drafter is None else _configs(args.drafter, args),
        acceptance=chosen_verifier(args),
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


def _source(args: Namespace) -> ModelCheckpoint:
    return ModelCheckpoint(args.model, args.dtype, args.adapter, first_gpus(args.gpus, "--gpus"), weights=args.weights)


def _params(args: Namespace) -> SamplingParams:
    return SamplingParams(args.max_tokens, args.temperature, args.top_k, args.top_p, args.seed, args.stop)


def _drafter(name: str, args: Namespace, source: ModelCheckpoint) -> Drafter:
    return build_drafter(_configs(name, args), source.spec)


def _configs(name: str, args: Namespace) -> list[DecodingConfig]:
    return parse_drafter(name, args.draft_depth, args.draft_top_k, args.draft_tokens)


def _check_draft_flags(args: Namespace) -> None:
    shaped = (args.draft_depth, args.draft_top_k, args.draft_tokens) != (None,) * 3 or args.fixed_draft
    require(
        args.drafter not in (None, []) or not shaped,
        "The --draft flags and --fixed-draft shape a drafter's tree. Add --drafter, or drop them.",
    )


COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "generate": run_generate,
    "bench": run_bench,
    "serve": run_serve,
    "tune": lambda args: tune.run(args, _source(args), _params(args)),
    "doctor": lambda args: doctor.run(args, _source(args), _params(args)),
    "selftest": selftest.run,
    "datastore": datastore.run,
}


def main(argv: list[str]) -> None:
    args = build_parser().parse_args(argv)
    COMMANDS[args.command](args)
