"""Turns the flags of each runtime command into objects, and runs the command."""

from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial

from decode.cli import bench, datastore, doctor, evaluate, selftest, serve, tune
from decode.cli.args import build_parser
from decode.cli.generate import stream
from decode.cli.learning import Learning, loads_heads
from decode.cli.template_flags import chosen_chat_format
from decode.cli.verifier_flags import chosen_verifier
from decode.core.hardware import first_gpus
from decode.core.sampling_params import SamplingParams
from decode.drafters.base import DecodingConfig, Drafter
from decode.drafters.registry import build_drafter, parse_drafter
from decode.engine.cuda_graphs import CudaGraphConfig
from decode.engine.runner.tensor_parallel import target_on_ranks
from decode.kv_cache.cache import KvCacheConfig
from decode.llm import LLM
from decode.model.checkpoint import ModelCheckpoint
from decode.model.target import Target
from decode.parallel.ranks import OpenCheckpoint, check_size, follow_unless_first
from spec_common.errors import require


def run_generate(args: Namespace) -> None:
    _join_ranks(args)
    params = _sampling_params(args)
    verifier = chosen_verifier(args)
    source = _checkpoint(args)
    chat = [{"role": "user", "content": args.prompt}]
    prompt = source.chat.plain_text_ids(args.prompt) if args.raw else source.chat.ids(chat)
    source.check_prompt(prompt)
    _check_draft_flags(args)
    drafter = None if args.drafter is None else _drafter(args.drafter, args, source)
    require(
        drafter or not args.color,
        "--color marks the accepted draft tokens, so it needs a drafter. Add --drafter, or drop it.",
    )
    with _loading(args, source, [drafter] if drafter else []) as target:
        stream(target, drafter, verifier, prompt, params, args.fixed_draft, args.color)


def run_bench(args: Namespace) -> None:
    _join_ranks(args)
    _check_draft_flags(args)
    params = _sampling_params(args)
    source = _checkpoint(args)
    drafters = {name: _drafter(name, args, source) for name in args.drafter}
    bench.run(args, source, drafters, params, _loading(args, source, drafters.values()))


def run_eval(args: Namespace) -> None:
    _join_ranks(args)
    params = _sampling_params(args)
    source = _checkpoint(args)
    drafters = {name: _drafter(name, args, source) for name in args.drafter}
    evaluate.run(args, source, drafters, params, _loading(args, source, drafters.values()))


def run_serve(args: Namespace) -> None:
    _join_ranks(args)
    _check_draft_flags(args, may_gain_head=loads_heads(args))
    first_gpus(args.gpus, "--gpus")  # This refuses a bad --gpus before the port is bound.
    configs = [] if args.drafter is None else _drafter_configs(args.drafter, args)
    learning = Learning(args, configs, partial(_checkpoint, args))
    if args.chat_template is not None or args.chat_template_kwargs is not None:
        _checkpoint(args)  # This refuses a bad template before the weights load.
    make_llm = partial(
        LLM,
        args.model,
        speculative_config=configs,
        acceptance=chosen_verifier(args),
        adaptive_draft=False if args.fixed_draft else None,
        kv_cache_config=KvCacheConfig(learning.kv_cache_fraction, args.kv_cache_tokens, dtype=args.kv_cache_dtype),
        dtype=args.dtype,
        weights=args.weights,
        max_batch_size=args.max_batch_size,
        max_seq_len=args.max_seq_len,
        max_num_tokens=args.max_num_tokens,
        disable_overlap_scheduler=args.no_overlap,
        cuda_graph_config=None if args.no_cuda_graphs else CudaGraphConfig(),
        pipeline_parallel_size=args.gpus,
        tensor_parallel_size=args.tensor_parallel_size,
        revision=args.revision,
        adapter=args.adapter,
    )
    serve.run(make_llm, args, learning)


def run_tune(args: Namespace) -> None:
    tune.run(args, _checkpoint(args), _sampling_params(args))


def run_doctor(args: Namespace) -> None:
    doctor.run(args, _checkpoint(args), _sampling_params(args))


def _join_ranks(args: Namespace) -> None:
    """Under torchrun, only rank 0 goes on from here, so no other binds the port or prints a reply."""
    check_size(args.tensor_parallel_size, "--tensor-parallel-size", args.gpus, "--gpus")
    follow_unless_first(args.tensor_parallel_size)


def _checkpoint_opener(args: Namespace) -> OpenCheckpoint:
    return partial(ModelCheckpoint, args.model, args.dtype, args.adapter, weights=args.weights, revision=args.revision)


def _checkpoint(args: Namespace) -> ModelCheckpoint:
    source = _checkpoint_opener(args)(devices=first_gpus(args.gpus, "--gpus"))
    source.chat = chosen_chat_format(args, source)
    return source


def _loading(args: Namespace, source: ModelCheckpoint, drafters: Iterable[Drafter]) -> AbstractContextManager[Target]:
    """Returns a context that loads the target when it is entered."""
    return target_on_ranks(source, _checkpoint_opener(args), args.tensor_parallel_size, drafters)


def _sampling_params(args: Namespace) -> SamplingParams:
    return SamplingParams(
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        stop=args.stop,
    )


def _drafter(name: str, args: Namespace, source: ModelCheckpoint) -> Drafter:
    return build_drafter(_drafter_configs(name, args), source.spec)


def _drafter_configs(name: str, args: Namespace) -> list[DecodingConfig]:
    return parse_drafter(name, args.draft_depth, args.draft_top_k, args.draft_tokens)


def _check_draft_flags(args: Namespace, may_gain_head: bool = False) -> None:
    tree_flags = (args.draft_depth, args.draft_top_k, args.draft_tokens)
    has_draft_flags = (args.fixed_draft and not may_gain_head) or any(value is not None for value in tree_flags)
    has_drafter = args.drafter not in (None, [])  # For `bench`, it is a list.
    require(
        has_drafter or not has_draft_flags,
        "The --draft flags and --fixed-draft need a drafter. Add --drafter, or drop them.",
    )


COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "generate": run_generate,
    "bench": run_bench,
    "eval": run_eval,
    "serve": run_serve,
    "tune": run_tune,
    "doctor": run_doctor,
    "selftest": selftest.run,
    "datastore": datastore.run,
}


def main(argv: list[str]) -> None:
    """Runs one command, given the arguments after the program's name."""
    args = build_parser().parse_args(argv)
    COMMANDS[args.command](args)
