"""Runs the `bench` command. It checks all that it can before the weights load."""

from argparse import Namespace
from collections import Counter
from contextlib import AbstractContextManager

from decode.cli.args import PLOT_FORMATS
from decode.core.hardware import Bandwidth
from decode.core.sampling_params import SamplingParams
from decode.drafters.base import Drafter
from decode.eval.bench.backend import Backend
from decode.eval.bench.hf_backend import HFBackend, Mode
from decode.eval.bench.openai_backend import Server
from decode.eval.bench.plot import plot
from decode.eval.bench.runner import bench, context_needed
from decode.eval.bench.tables import describe
from decode.eval.bench.wandb_report import log_report
from decode.eval.prompts import by_task, read_questions, take_evenly
from decode.model.checkpoint import ModelCheckpoint
from decode.model.target import Target
from spec_common.atomic_io import check_writable, write_json
from spec_common.console import print_report
from spec_common.errors import require, require_package, require_positive


def run(
    args: Namespace,
    source: ModelCheckpoint,
    drafters: dict[str, Drafter],
    params: SamplingParams,
    loading: AbstractContextManager[Target],
) -> None:
    require_positive(args, "limit", prefix="--")
    questions = take_evenly(by_task(read_questions(args.questions)), args.limit)
    require(
        0 < args.batch_size <= len(questions),
        f"--batch-size is {args.batch_size}. Set it from 1 to the number of questions, {len(questions)}.",
    )
    require(drafters or not args.adaptive_draft, "--adaptive-draft needs a drafter. Add --drafter, or drop it.")
    require(
        not (args.transformers or args.server)
        or not any(question.guided_decoding or question.prediction for question in questions),
        "Only Headstart's own rows take a question's guided_decoding or prediction. Drop --transformers and --server.",
    )
    require(
        not args.transformers or args.tensor_parallel_size == 1,
        "--transformers runs the whole model in one process. Drop it, or --tensor-parallel-size.",
    )
    _check_outputs(args)
    max_seq_len = context_needed(source, questions, params)
    modes = [Mode(mode, source, args.batch_size) for mode in args.transformers]
    servers = [Server(option, source, params) for option in args.server]
    _check_unique(["plain", *drafters, *(mode.name for mode in modes), *(server.name for server in servers)])

    bandwidth = Bandwidth(source.device)  # This needs the device's memory to be still free.
    with loading as target:
        hf_model = source.load_model() if modes else None
        peers: list[Backend] = [*(HFBackend(mode, hf_model, target) for mode in modes), *servers]
        report = bench(
            target,
            drafters,
            questions,
            params,
            max_seq_len,
            peers,
            batch_size=args.batch_size,
            before_plain=bandwidth.sample,
            adaptive=args.adaptive_draft,
        )
    report["limit"] = _bandwidth_limit(target.weight_bytes, bandwidth.mean, report["plain"]["step_seconds"])

    print_report(*describe(report))
    if args.json:
        write_json(args.json, report)
    if args.plot:
        plot(report, args.plot)
    if args.wandb:
        log_report(report, args.wandb, args.plot)


def _check_unique(names: list[str]) -> None:
    name, count = Counter(names).most_common(1)[0]
    require(count == 1, f"{count} rows would be named {name}. Drop one, or give it another name.")


def _check_outputs(args: Namespace) -> None:
    require(
        args.plot is None or args.plot.suffix.lower() in PLOT_FORMATS,
        f"--plot is {args.plot}. End its name in one of {', '.join(PLOT_FORMATS)}.",
    )
    require(args.wandb != "", "--wandb is empty. Name a project, or drop the flag.")
    for flag, package in (("plot", "matplotlib"), ("wandb", "wandb"), ("server", "httpx")):
        if getattr(args, flag):
            require_package(package, f"--{flag}")
    for path in filter(None, (args.json, args.plot)):
        check_writable(path)


def _bandwidth_limit(weight_bytes: int, bandwidth: float, plain_step_seconds: float | None) -> dict[str, float] | None:
    """Compares a plain decode step with its lower bound, which is the time to read the weights once.

    It returns None if there was no decode step, because every reply had one token.
    """
    if plain_step_seconds is None:
        return None
    min_step_seconds = weight_bytes / bandwidth
    return {
        "weight_bytes": weight_bytes,
        "bytes_per_second": bandwidth,
        "step_seconds": min_step_seconds,
        "reached": min_step_seconds / plain_step_seconds,
    }
