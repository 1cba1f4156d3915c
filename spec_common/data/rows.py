"""Streams the rows of several files as one data set. It takes each row's named field, and pairs a batch's lines."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from spec_common.data.logs import FAILED, REQUESTS, has_failed
from spec_common.data.readers import LogFn, Row, SkippedRowError, column_name, parsed, read_rows
from spec_common.data.row_formats import COLUMNS, CONTENTS
from spec_common.errors import InputError, require

BATCH_REQUESTS = {"body", "params"}  # OpenAI's name and Anthropic's
BATCH_RESULTS = {"response", "error", "result"}
OTHER_CONTENTS = {*CONTENTS, *REQUESTS} - BATCH_REQUESTS  # A row with one of these is whole, even if it has an id.
OUTPUT_LINES = "output lines of a batch, which are read with their requests"


def rows_of_files(files: Sequence[Path], log: LogFn, field: str | None = None) -> Iterator[Row]:
    """Yields the rows of the files in order. `field` is the dotted path to the part of a row that is read."""
    return (row for _, rows in rows_by_file(files, log, field) for row in rows)


def rows_by_file(files: Sequence[Path], log: LogFn, field: str | None = None) -> Iterator[tuple[Path, Iterator[Row]]]:
    columns = COLUMNS if field is None else {column_name(field), column_name(field.partition(".")[0])}
    batch = _Batch(row for file in files for row in select_field(read_rows(file, columns, lambda _: None), field))
    for file in files:
        rows = select_field(read_rows(file, columns, log), field)
        yield file, (Row(row.place, partial(batch.read, row)) for row in rows)


def select_field(rows: Iterable[Row], field: str | None) -> Iterator[Row]:
    for row in rows:
        yield row if field is None else Row(row.place, partial(_read_field, row, field))


def _read_field(row: Row, field: str) -> Any:
    """Follows a dotted path through objects, lists and strings of JSON. A name may itself have dots in it."""
    value = row.read()
    steps = field.split(".")
    while steps:
        value = parsed(value)
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        fields = {column_name(name): item for name, item in value.items()} if isinstance(value, dict) else {}
        names = {count: column_name(".".join(steps[:count])) for count in range(len(steps), 0, -1)}
        count = next((count for count, name in names.items() if fields.get(name) not in (None, "")), None)
        if count is None:
            found = ", ".join(fields)[:200] or "none"
            raise InputError(
                f"it has nothing at {field}, since {steps[0]} is missing or empty (the fields are {found})"
            )
        value = fields[names[count]]
        steps = steps[count:]
    return parsed(value)


class _Batch:
    """Pairs a batch's input and output lines by `custom_id`. The files are searched only once such a line turns up."""

    def __init__(self, rows: Iterator[Row]) -> None:
        self.rows = rows

    def read(self, row: Row) -> Any:
        value = row.read()
        if not (_is_input(value) or _is_output(value)):
            return value
        num_inputs, outputs = self._index
        name = str(value["custom_id"])
        if _is_output(value):
            if not num_inputs[name] and _output_failed(value):
                raise SkippedRowError(FAILED)
            require(
                num_inputs[name],
                f"it is a batch's output line, which has no prompt, and no input line has its custom_id {name[:64]!r}. "
                "Name a folder or glob that holds the batch's input file too",
            )
            raise SkippedRowError(OUTPUT_LINES)
        require(
            name not in outputs or num_inputs[name] == 1,
            f"{num_inputs[name]} input lines have its custom_id {name[:64]!r}, so their outputs cannot be told apart. "
            "Give each batch a folder of its own, and name those in data.mix",
        )
        return value | outputs.get(name, {})

    @cached_property
    def _index(self) -> tuple[Counter[str], dict[str, Any]]:
        """Returns the number of input lines and the output line of each id. A retry's success replaces a failure."""
        num_inputs: Counter[str] = Counter()
        outputs: dict[str, Any] = {}
        for value in _good_values(self.rows):
            if _is_input(value):
                num_inputs[str(value["custom_id"])] += 1
            elif _is_output(value) and not (_output_failed(value) and str(value["custom_id"]) in outputs):
                outputs[str(value["custom_id"])] = value
        return num_inputs, outputs


def _good_values(rows: Iterable[Row]) -> Iterator[Any]:
    """Passes over a bad row, and stops at a broken file. Both are reported when their own turn comes."""
    with suppress(InputError):
        for row in rows:
            with suppress(InputError):
                yield row.read()


def _batch_fields(value: Any) -> set[str]:
    """Returns the names of a row's fields if it may be a line of a batch, and none otherwise."""
    if not isinstance(value, dict) or "custom_id" not in value:
        return set()
    names = set(map(column_name, value))
    return set() if names & OTHER_CONTENTS else names


def _is_input(value: Any) -> bool:
    names = _batch_fields(value)
    return bool(names & BATCH_REQUESTS) and not names & BATCH_RESULTS


def _is_output(value: Any) -> bool:
    names = _batch_fields(value)
    return bool(names & BATCH_RESULTS) and not names & BATCH_REQUESTS


def _output_failed(line: dict[str, Any]) -> bool:
    return any(map(has_failed, (line, parsed(line.get("response")), parsed(line.get("result")))))
