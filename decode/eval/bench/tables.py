"""A report, as the terminal shows it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich import box
from rich.table import Table

from decode.eval.bench.stage_timer import STAGES

Report = dict[str, Any]
Row = dict[str, Any]
# What a column shows of a row, and in which format.
Column = tuple[Callable[[Row], Any], str]


def title(report: Report) -> str:
    setting = "{model}, {dtype} on {device}, {questions} questions, temperature {temperature:g}, batch {batch_size}"
    setting += ", our weights in {weights}" * bool(report["weights"]) + ", adaptive draft" * report["adaptive_draft"]
    return setting.format(**report)


def rows_of(report: Report) -> list[Row]:
    return [*report["peers"], report["plain"], *report["drafters"]]


def describe(report: Report) -> Iterator[str | Table]:
    yield from _warnings(report)
    yield title(report)
    yield _steps(report)
    if limit := report["limit"]:
        size, bandwidth = limit["weight_bytes"] / 1e6, limit["bytes_per_second"] / 1e9
        yield (
            f"Reading {size:,.0f} MB of weights at {bandwidth:,.1f} GB/s takes {limit['step_seconds'] * 1e3:.2f} ms: "
            f"a plain step reaches {limit['reached']:.0%} of that limit."
        )
    yield _by_category(report)
    yield _overall(report)


def _warnings(report: Report) -> Iterator[str]:
    for row in rows_of(report):
        for difference in row["differences"]:
            where = "question {question}, turn {turn}, token {token}".format(**difference)
            gap = "" if difference["logit_gap"] is None else f": logit gap {difference['logit_gap']:.3g}"
            yield f"{row['name']} first differs from plain decoding at {where}{gap}"
        if cached := row["cached_prompt_tokens"]:
            yield f"{row['name']} took {cached} prompt tokens from a cache, and no other did. Turn that cache off."


def _steps(report: Report) -> Table:
    def stage(name: str) -> Column:
        return lambda row: row["stage_seconds"] and row["stage_seconds"][name] * 1e3, "{:.2f}"

    columns = {name.capitalize(): stage(name) for name in STAGES}
    columns |= {"Step": _milliseconds("step_seconds", "{:.2f}"), "In plain\nsteps": _figure("step_cost", "{:.2f}")}
    return _table("A step, ms", [report["plain"], *report["drafters"]], columns)


def _by_category(report: Report) -> Table:
    def category(name: str) -> Column:
        return lambda row: row["speedup_by_category"][name], "{:.2f}x"

    columns = {name: category(name) for name in report["plain"]["speedup_by_category"]}
    rows = [*report["peers"], *report["drafters"]] or [report["plain"]]
    return _table("Speed-up", rows, columns | {"Overall": _figure("speedup", "{:.2f}x")})


def _overall(report: Report) -> Table:
    columns = {
        "Acceptance\nlength": _figure("acceptance_length", "{:.2f}"),
        "First\ntoken, ms": _milliseconds("first_token_seconds", "{:.0f}"),
        "Tokens/s": _figure("tokens_per_second", "{:.1f}"),
        **({"Batch's\ntokens/s": _figure("throughput", "{:.1f}")} if report["batch_size"] > 1 else {}),
        "Speed-up": _figure("speedup", "{:.2f}x"),
        "95%\ninterval": _figure("speedup_interval", "{0[0]:.2f}-{0[1]:.2f}"),
        "Same\ntext": _figure("identical", "{:.0%}"),
    }
    return _table("Decoding", rows_of(report), columns)


def _figure(key: str, pattern: str) -> Column:
    return lambda row: row[key], pattern


def _milliseconds(key: str, pattern: str) -> Column:
    return lambda row: row[key] and row[key] * 1e3, pattern


def _table(subject: str, rows: Sequence[Row], columns: dict[str, Column]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(subject, overflow="fold")
    for heading in columns:
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        cells = ((read(row), pattern) for read, pattern in columns.values())
        table.add_row(row["name"], *("-" if value is None else pattern.format(value) for value, pattern in cells))
    return table
