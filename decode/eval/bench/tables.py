"""Formats a benchmark's report as text and tables for the terminal."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich import box
from rich.table import Table

from decode.eval.bench.stage_timer import STAGES

Report = dict[str, Any]
Row = dict[str, Any]
# A column is a function that takes its value from a row, and the format of that value.
Column = tuple[Callable[[Row], Any], str]


def title(report: Report) -> str:
    setting = "{model}, {dtype} on {device}, {questions} questions, temperature {temperature:g}, batch {batch_size}"
    if report["weights"]:
        setting += ", our weights in {weights}"
    if report["tensor_parallel_size"] > 1:
        setting += ", {tensor_parallel_size} tensor-parallel ranks"
    if report["adaptive_draft"]:
        setting += ", adaptive draft"
    return setting.format(**report)


def rows_of(report: Report) -> list[Row]:
    return [*report["peers"], report["plain"], *report["drafters"]]


def describe(report: Report) -> Iterator[str | Table]:
    """Yields the lines and tables of the report, in the order in which they are printed."""
    yield from _warnings(report)
    yield title(report)
    yield _step_table(report)
    limit = report["limit"]
    if limit:
        size = limit["weight_bytes"] / 1e6
        bandwidth = limit["bytes_per_second"] / 1e9
        yield (
            f"Reading {size:,.0f} MB of weights at {bandwidth:,.1f} GB/s takes {limit['step_seconds'] * 1e3:.2f} ms: "
            f"a plain step reaches {limit['reached']:.0%} of that limit."
        )
    unconstrained_step = report["unconstrained_step_seconds"]
    plain_step = report["plain"]["step_seconds"]
    if unconstrained_step and plain_step:
        yield (
            f"Without the constraints a plain step takes {unconstrained_step * 1e3:.2f} ms: "
            f"constrained steps run at {unconstrained_step / plain_step:.2f} of that speed."
        )
    yield _category_table(report)
    yield _overall_table(report)


def _warnings(report: Report) -> Iterator[str]:
    for row in rows_of(report):
        for difference in row["differences"]:
            where = "question {question}, turn {turn}, token {token}".format(**difference)
            gap = "" if difference["logit_gap"] is None else f": logit gap {difference['logit_gap']:.3g}"
            yield f"{row['name']} first differs from plain decoding at {where}{gap}"
        if cached := row["cached_prompt_tokens"]:
            yield f"{row['name']} took {cached} prompt tokens from a cache, which favours it. Turn that cache off."


def _step_table(report: Report) -> Table:
    def stage(name: str) -> Column:
        return lambda row: row["stage_seconds"] and row["stage_seconds"][name] * 1e3, "{:.2f}"

    columns = {name.capitalize(): stage(name) for name in STAGES}
    columns |= {
        "Step": _milliseconds_column("step_seconds", "{:.2f}"),
        "In plain\nsteps": _column("step_cost", "{:.2f}"),
    }
    return _table("A step, ms", [report["plain"], *report["drafters"]], columns)


def _category_table(report: Report) -> Table:
    def category(name: str) -> Column:
        return lambda row: row["speedup_by_category"][name], "{:.2f}x"

    columns = {name: category(name) for name in report["plain"]["speedup_by_category"]}
    rows = [*report["peers"], *report["drafters"]] or [report["plain"]]
    return _table("Speed-up", rows, columns | {"Overall": _column("speedup", "{:.2f}x")})


def _overall_table(report: Report) -> Table:
    columns = {
        "Acceptance\nlength": _column("acceptance_length", "{:.2f}"),
        "First\ntoken, ms": _milliseconds_column("first_token_seconds", "{:.0f}"),
        "Tokens/s": _column("tokens_per_second", "{:.1f}"),
    }
    if report["batch_size"] > 1:
        columns["Batch's\ntokens/s"] = _column("throughput", "{:.1f}")
    columns |= {
        "Speed-up": _column("speedup", "{:.2f}x"),
        "95%\ninterval": _column("speedup_interval", "{0[0]:.2f}-{0[1]:.2f}"),
        "After the\nprefill": _column("decode_speedup", "{:.2f}x"),
        "Same\ntext": _column("identical", "{:.0%}"),
    }
    return _table("Decoding", rows_of(report), columns)


def _column(key: str, pattern: str) -> Column:
    return lambda row: row[key], pattern


def _milliseconds_column(key: str, pattern: str) -> Column:
    return lambda row: row[key] and row[key] * 1e3, pattern


def _table(subject: str, rows: Sequence[Row], columns: dict[str, Column]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(subject, overflow="fold")
    for heading in columns:
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        cells = []
        for value_of, pattern in columns.values():
            value = value_of(row)
            cells.append("-" if value is None else pattern.format(value))
        table.add_row(row["name"], *cells)
    return table
