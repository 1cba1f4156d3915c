"""Benchmarks a run's saved heads, and compares them in a table and a plot."""

import time
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any

from rich.table import Table

from decode.core.sampling_params import SamplingParams
from decode.core.stats import SpecDecodeStats
from decode.drafters.head.configs import HeadDecodingConfig
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.merged import MergedDrafter
from decode.drafters.registry import BUILT_IN
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.eval import bench
from decode.eval.prompts import Question
from decode.eval.replay import Replay
from decode.model.target import Target
from spec_common.atomic_io import atomic_file
from trainer.config.multi_head import MultiHeadConfig
from trainer.config.schema import ValidationConfig
from trainer.distributed.sharded_layers import expert_weights
from trainer.reporting import native_mtp
from trainer.run_dir import RunDir

Row = dict[str, Any]
PROBE_TOKENS = 8
ASSUMED_SPEEDUP = 1.5
# This maps the key of each figure to its heading and its format.
COLUMNS = {
    "training_minutes": ("Its own\ntraining, min", "{:.1f}"),
    "acceptance_length": ("Acceptance\nlength", "{:.3f}"),
    "tokens_per_second": ("Tokens/s", "{:.1f}"),
    "speedup": ("Speed-up", "{:.2f}x"),
}


def measure(
    multi_head: MultiHeadConfig,
    target: Target,
    questions: Sequence[Question],
    run: RunDir,
    curves: Mapping[str, list[tuple[float, float]]],
    whole_replay: Callable[[], Replay],
) -> tuple[list[Row], list[Row]]:
    """Returns a row for each saved head, fastest first, and the rows of the target's own MTP module, if it has one.

    It decodes for real, because validation's replay does not run the target and so cannot measure speed.
    """
    source = target.source
    config = multi_head.shared.validation
    drafters = {name: HeadDecodingConfig(speculative_model=run.head(name)).build(source.spec) for name in curves}
    # The head with the highest acceptance length is also timed together with n-grams.
    best = max(curves, key=lambda name: max(length for _, length in curves[name]))
    drafters[f"{best}+ngram"] = MergedDrafter([copy(drafters[best]), BUILT_IN["ngram"]().build(source.spec)])
    mtp_builders = native_mtp.drafters(source.spec, multi_head.recipes[best].tree.shape)
    mtp_rows: list[Row] = []
    if mtp_builders:
        replay = whole_replay()
        for name, build in mtp_builders.items():
            acceptance = SpecDecodeStats.of(step.emitted for step in replay.steps(build()))
            mtp_rows.append({"name": name, "acceptance_length": acceptance.length})
            drafters[name] = build()
    for drafter in drafters.values():
        if isinstance(drafter, HeadDrafter):  # Drafters of one head then share its experts, and do not each copy them.
            for weight in expert_weights(drafter.trained_head):
                weight.data = weight.data.to(target.device, target.dtype)
    timed = questions[: config.timed_prompts]
    max_seq_len = bench.context_needed(source, timed, config.params)
    report = bench.bench(target, drafters, timed, config.params, max_seq_len, adaptive=True)
    *timings, timing_with_ngram = report["drafters"][: len(curves) + 1]
    for row, timing in zip(mtp_rows, report["drafters"][len(curves) + 1 :], strict=True):
        row |= {key: timing[key] for key in ("tokens_per_second", "speedup")}
    rows = [
        {
            "name": name,
            "training_minutes": curve[-1][0],
            "acceptance_length": max(length for _, length in curve),
            "tokens_per_second": timing["tokens_per_second"],
            "speedup": timing["speedup"],
            "speedup_with_ngram": timing_with_ngram["speedup"] if name == best else None,
            "curve": curve,
        }
        for (name, curve), timing in zip(curves.items(), timings, strict=True)
    ]
    return sorted(rows, key=lambda row: -row["speedup"]), mtp_rows


def seconds_needed(config: ValidationConfig, replay: Replay, num_heads: int) -> float:
    """Estimates the time of `measure` and of the report's sample replies, from a few steps of plain decoding."""
    timed = replay.recorded[: config.timed_prompts]
    prompt = timed[0].tokens[: timed[0].prompt_length]
    engine = Engine(replay.target, config=EngineConfig(max_batch_size=1, max_seq_len=len(prompt) + PROBE_TOKENS))
    request = engine.request(prompt, SamplingParams(PROBE_TOKENS, ignore_eos=True))
    start = time.perf_counter()
    first_token_time, *_ = [time.perf_counter() for _ in engine.run([request])]
    end = time.perf_counter()
    prefill_seconds = (first_token_time - start) * sum(each.prompt_length for each in timed) / len(prompt)
    decode_seconds = (end - first_token_time) * sum(len(each.reply) for each in timed) / PROBE_TOKENS
    drafted_runs = num_heads + 2  # each head, the best with n-grams, and the sample replies
    drafted_runs += native_mtp.num_drafters(replay.target.source.spec)
    return (1 + drafted_runs) * prefill_seconds + (1 + drafted_runs / ASSUMED_SPEEDUP) * decode_seconds


def fastest_way(rows: Sequence[Row]) -> tuple[Row, bool, float]:
    """Returns the head that decodes fastest, whether it does so with n-grams, and its speed-up."""
    ways = [(row, False, row["speedup"]) for row in rows]
    ways += [(row, True, row["speedup_with_ngram"]) for row in rows if row.get("speedup_with_ngram")]
    return max(ways, key=lambda way: way[2])


def table(rows: Sequence[Row]) -> Table:
    result = Table()
    result.add_column("Head", overflow="fold")
    for heading, _ in COLUMNS.values():
        result.add_column(heading, justify="right")
    for row in rows:
        result.add_row(row["name"], *(pattern.format(row[key]) for key, (_, pattern) in COLUMNS.items()))
    return result


def plot(rows: Sequence[Row], path: Path) -> None:
    """Saves a picture of each head's learning curve and speed-up."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(10, 4), layout="constrained")
    learning, speed = figure.subplots(1, 2)
    for row in rows:
        (line,) = learning.plot(*zip(*row["curve"], strict=True), marker="o", label=row["name"])
        bar = speed.barh(row["name"], row["speedup"], color=line.get_color())
        speed.bar_label(bar, fmt="%.2fx", padding=3)
    learning.set(xlabel="Minutes of the head's own training", ylabel="Acceptance length, held out")
    learning.legend()
    speed.set(xlabel="Speed against plain decoding, batch 1")
    speed.axvline(1, color="grey", linestyle=":")
    speed.margins(x=0.15)
    speed.invert_yaxis()
    with atomic_file(path) as pending:
        figure.savefig(pending, format="png", dpi=130)
