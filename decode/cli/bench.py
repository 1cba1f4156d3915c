"""`python -m decode bench`: all that can be refused before the weights load."""

from argparse import Namespace
from collections import Counter
from typing import Any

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
from decode.model.loader import load_target
from spec_common.atomic_io import check_writable, write_json
from spec_common.console import out
from spec_common.errors import require, require_package, require_positive


def run(args: Namespace, source: ModelCheckpoint, drafters: dict[str, Drafter], params: SamplingParams) -> None:
    require_positive(args, "limit", prefix="--")
    questions = take_evenly(by_task(read_questions(args.questions)), args.limit)
    require(
        0 < args.batch_size <= len(questions),
        f"--batch-size is {args.batch_size}. Set it from 1 to the number of questions, {len(questions)}.",
    )
    require(drafters or not args.adaptive_draft, "--adaptive-draft sizes a drafter's tree. Add --drafter, or drop it.")
    _check_outputs(args)
    room = context_needed(source, questions, params)
    modes = [Mode(mode, source, args.batch_size) for mode in args.transformers]
    servers = [Server(option, source, params) for option in args.server]
    names = ["plain", *drafters, *(mode.name for mode in modes), *(server.name for server in servers)]
    ((name, count),) = Counter(names).most_common(1)
    require(count == 1, f"{count} rows would be named {name}. Drop one, or give it another name.")

    bandwidth = Bandwidth(source.device)  # while the device's memory is still free
    target, model = load_target(source), source.load_model() if modes else None
    peers: list[Backend] = [*(HFBackend(mode, model, target) for mode in modes), *servers]
    report = bench(
        target, drafters, questions, params, room, peers, args.batch_size, bandwidth.sample, args.adaptive_draft
    )
    report["limit"] = _limit(target.weight_bytes, bandwidth.mean, report["plain"]["step_seconds"])

    _show(report)
    if args.json:
        write_json(args.json, report)
    if args.plot:
        plot(report, args.plot)
    if args.wandb:
        log_report(report, args.wandb, args.plot)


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


def _limit(weight_bytes: int, bandwidth: float, plain_step: float | None) -> dict[str, float] | None:
    """No step is faster than reading the weights once. There is none to compare if every reply had one token."""
    if plain_step is None:
        return None
    floor = weight_bytes / bandwidth
    return {
        "weight_bytes": weight_bytes,
        "bytes_per_second": bandwidth,
        "step_seconds": floor,
        "reached": floor / plain_step,
    }


def _show(report: dict[str, Any]) -> None:
    width = out.width
    try:
        out.width = width if out.is_terminal else 1000  # in a file, no name needs to be folded
        for part in describe(report):
            out.print(part)
    finally:
        out.width = width
