"""Runs the `eval` command, which measures acceptance lengths by replay."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from rich import box
from rich.table import Table

from decode.core.sampling_params import SamplingParams
from decode.drafters.base import Drafter
from decode.eval.acceptance import evaluate
from decode.eval.bench import context_needed
from decode.eval.prompts import by_task, read_questions, take_evenly
from decode.model.checkpoint import ModelCheckpoint
from decode.model.target import Target
from spec_common.atomic_io import check_writable, write_json
from spec_common.console import out, print_report
from spec_common.errors import require_positive

Row = Mapping[str, Any]


def run(
    args: Namespace,
    source: ModelCheckpoint,
    drafters: dict[str, Drafter],
    params: SamplingParams,
    loading: AbstractContextManager[Target],
) -> None:
    require_positive(args, "limit", prefix="--")
    questions = take_evenly(by_task(read_questions(args.questions)), args.limit)
    context_needed(source, questions, params)  # It refuses a chat that is too long, before the weights load.
    if args.json:
        check_writable(args.json)

    with loading as target:
        rows = evaluate(target, drafters, questions, params)
    temperature = params.effective_temperature
    out.print(f"{source.name}, {len(questions)} questions, temperature {temperature:g}")
    print_report(*_tables(rows))
    if args.json:
        report = {
            "model": source.name,
            "commit": source.commit,
            "adapter": source.adapter,
            "weights": source.weights,
            "questions": len(questions),
            "max_tokens": params.max_tokens,
            "temperature": temperature,
            "drafters": rows,
        }
        write_json(args.json, report)


def _tables(rows: Sequence[Row]) -> Iterator[Table]:
    names = [row["name"] for row in rows]
    by_depth = [dict(enumerate(row["acceptance_by_depth"], start=1)) for row in rows]
    yield _breakdown("Accepted at depth", names, by_depth, "{:.0%}")
    yield _breakdown("Context, up to", names, [row["acceptance_by_context"] for row in rows], "{:.2f}")
    yield _breakdown("Category", names, [row["acceptance_by_category"] for row in rows], "{:.2f}")
    overall = _table("Drafter", ["Acceptance length", "95% interval"])
    for row in rows:
        interval = row["acceptance_interval"]
        bounds = "{:.2f}-{:.2f}".format(*interval) if interval else "-"
        overall.add_row(row["name"], f"{row['acceptance_length']:.3f}", bounds)
    yield overall


def _breakdown(subject: str, names: Sequence[str], figures: Sequence[Mapping[Any, float]], pattern: str) -> Table:
    """Returns a table with a column for each drafter, and a row for each key of its figures."""
    table = _table(subject, names)
    for key in sorted({key for column in figures for key in column}):
        table.add_row(str(key), *(pattern.format(column[key]) if key in column else "-" for column in figures))
    return table


def _table(subject: str, headings: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(subject, overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table
