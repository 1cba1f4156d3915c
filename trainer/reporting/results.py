"""Benchmarks a run's saved heads, and compares them in a table and a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

from decode.drafters.head.configs import HeadDecodingConfig
from decode.eval import bench
from decode.eval.prompts import Question
from decode.model.target import Target
from spec_common.atomic_io import atomic_file
from trainer.config.multi_head import MultiHeadConfig
from trainer.run_dir import RunDir

Row = dict[str, Any]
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
) -> list[Row]:
    """Returns a row for each saved head, fastest first.

    It decodes for real, because validation's replay does not run the target and so cannot measure speed.
    """
    source = target.source
    config = multi_head.shared.validation
    drafters = {name: HeadDecodingConfig(speculative_model=run.head(name)).build(source.spec) for name in curves}
    timed = questions[: config.timed_prompts]
    max_seq_len = bench.context_needed(source, timed, config.params)
    report = bench.bench(target, drafters, timed, config.params, max_seq_len, adaptive=True)
    rows = [
        {
            "name": name,
            "training_minutes": curve[-1][0],
            "acceptance_length": max(length for _, length in curve),
            "tokens_per_second": timing["tokens_per_second"],
            "speedup": timing["speedup"],
            "curve": curve,
        }
        for (name, curve), timing in zip(curves.items(), report["drafters"], strict=True)
    ]
    return sorted(rows, key=lambda row: -row["speedup"])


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
