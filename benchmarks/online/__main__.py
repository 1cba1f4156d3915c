"""Streams requests to a server that learns, and measures its heads on requests that it has not seen.

    python -m benchmarks.online --head runs/quickstart/head --output runs/online --plot docs/online_learning.svg

from-head  serves requests about code with the given head, and then shifts to requests about prose.
from-none  serves the requests about code, starting with no head.
latency    times a server whose learner always has work against one that does not learn.
ruinous    learns from the recording of from-head at a learning rate of 1.

Each case's figures are kept in --output, and a case is not run again with the same flags.
"""

import json
import shutil
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.online.plot import plot
from benchmarks.online.probes import Prober
from benchmarks.online.stream import POINT_EVERY, Load, compare_latency, serve_stream
from benchmarks.online.traffic import code_requests, prose_requests
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from spec_common.atomic_io import write_json
from spec_common.console import out, run_command
from spec_common.errors import require
from spec_common.recording import Recording
from trainer.online.command import open_learner

CASES = ("from-head", "from-none", "latency", "ruinous")
NUM_PROBES = 64  # of each task
NUM_TIMED_PROBES = 12
RUINOUS_ROUNDS = 3


class Benchmark:
    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.load = Load(["--model", args.model], args.max_tokens, args.idle_seconds)
        code, prose = code_requests(), prose_requests()
        for flag, wanted, requests in (("--requests", args.requests, code), ("--shifted", args.shifted, prose)):
            most = len(requests) - NUM_PROBES
            require(
                0 < wanted <= most and wanted % POINT_EVERY == 0,
                f"{flag} is {wanted}. Give a multiple of {POINT_EVERY}, up to {most}.",
            )
        self.probes = {"code": code[:NUM_PROBES], "prose": prose[:NUM_PROBES]}
        self.code = code[NUM_PROBES:][: args.requests]
        self.prose = prose[NUM_PROBES:][: args.shifted]
        self.plain_replies: dict[str, str] = {}

    @cached_property
    def prober(self) -> Prober:
        return Prober(load_target(ModelCheckpoint(self.args.model)), self.args.max_tokens)

    def from_head(self, folder: Path) -> dict[str, Any]:
        return self._stream(self.code + self.prose, self.args.head, folder)

    def from_none(self, folder: Path) -> dict[str, Any]:
        return self._stream(self.code, None, folder)

    def latency(self, folder: Path) -> dict[str, Any]:
        return compare_latency(self.code, self.args.head, self.load, folder)

    def ruinous(self, folder: Path) -> dict[str, Any]:
        recording = Recording(self.args.output / "from-head" / "learn" / "recording")
        overrides = ["--train.warm_start", str(self.args.head), "--train.lr", "1"]
        with open_learner(recording, folder, None, overrides) as learner:
            while learner.rounds < RUINOUS_ROUNDS:
                learner.work()
        return {"candidates": RUINOUS_ROUNDS, "published": len(list(folder.glob("published/*")))}

    def _stream(self, prompts: Sequence[str], head: Path | None, folder: Path) -> dict[str, Any]:
        replies = serve_stream(prompts, head, self.load, folder)
        new = [prompt for prompt in prompts if prompt not in self.plain_replies]
        self.plain_replies.update(zip(new, self.prober.plain_replies(new), strict=True))
        identical = sum(reply == self.plain_replies[prompt] for prompt, reply in zip(prompts, replies, strict=True))
        return {"replies": len(replies), "identical": identical, "points": self._points(len(prompts), folder)}

    def _points(self, num_requests: int, folder: Path) -> list[dict[str, Any]]:
        """Measures each head that was kept. Acceptance is measured on every task, and speed on the task of its time."""
        counts = range(0, num_requests + 1, POINT_EVERY)
        points: dict[int, Any] = {count: {"requests": count, "acceptance": {}, "speedup": {}} for count in counts}
        spans = {"code": [count for count in counts if count <= len(self.code)]}
        if num_requests > len(self.code):
            spans["prose"] = [count for count in counts if count >= len(self.code)]
        heads = {int(path.name): path for path in folder.glob("heads/*")}
        for task, span in spans.items():
            lengths = self.prober.acceptance_lengths(heads, self.probes[task])
            timed = {count: heads[count] for count in span if count in heads}
            speedups = self.prober.speedups(timed, self.probes[task][:NUM_TIMED_PROBES])
            for count in counts:
                points[count]["acceptance"][task] = lengths.get(count, 1.0)  # With no head, decoding is plain.
            for count in span:
                points[count]["speedup"][task] = speedups.get(count, 1.0)
        return list(points.values())


def _run_once(case: Callable[[Path], dict[str, Any]], folder: Path, flags: dict[str, str]) -> dict[str, Any]:
    file = folder / "figures.json"
    if not file.exists() or json.loads(file.read_bytes())["flags"] != flags:
        shutil.rmtree(folder, ignore_errors=True)
        write_json(file, {"flags": flags, "figures": case(folder)})
    return json.loads(file.read_bytes())["figures"]


def _print(case: str, figures: dict[str, Any]) -> None:
    out.print(f"{case}: " + ", ".join(f"{name} {value:.4g}" for name, value in figures.items() if name != "points"))
    for point in figures.get("points", ()):
        lengths = ", ".join(f"{length:.2f} on {task}" for task, length in point["acceptance"].items())
        speedups = ", ".join(f"{speedup:.2f}x on {task}" for task, speedup in point["speedup"].items())
        out.print(f"  After {point['requests']} requests: acceptance length {lengths}; {speedups}")


def main(argv: list[str]) -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--head", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--case", choices=CASES, nargs="+", default=CASES)
    parser.add_argument("--requests", type=int, default=500, help="about code")
    parser.add_argument("--shifted", type=int, default=300, help="about prose, after the shift")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--idle-seconds", type=float, default=0.5, help="the mean idle time for each request")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args(argv)

    benchmark = Benchmark(args)
    flags = {name: str(value) for name, value in vars(args).items() if name not in ("case", "plot", "output")}
    points = {}
    for case in args.case:
        figures = _run_once(getattr(benchmark, case.replace("-", "_")), args.output / case, flags)
        _print(case, figures)
        if "points" in figures:
            points[case] = figures["points"]
    if args.plot:
        plot(points, args.requests, args.plot)


if __name__ == "__main__":
    run_command(main)
