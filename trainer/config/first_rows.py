"""Checks the first rows of local data before torch loads, so that a wrong path or shape is reported at once.

It refuses only what `UserData` would refuse later, when it checks every row with the target's tokenizer.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from spec_common.data.bad_rows import SKIP, advice_for_first_row
from spec_common.data.readers import Row, find_files, read_rows, suffix
from spec_common.data.row_formats import COLUMNS, parse_row
from spec_common.errors import InputError, require
from trainer.config.data_config import DataConfig, SourceConfig

FIRST_ROWS = 100


def is_hub_name(name: str) -> bool:
    """A Hub name is owner/name. Anything else was meant as a path."""
    path = Path(name).expanduser()
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not (path.parent.exists() or suffix(path))


def check_first_rows(data: DataConfig, limit: int | None = FIRST_ROWS) -> int:
    """Reads up to `limit` rows of each local source, and returns how many were good. It prints nothing."""
    good_rows = 0
    for source in data.sources:
        if is_hub_name(source.path):
            continue
        files = find_files(source.path, _say_nothing)
        require(
            (source.subset, source.split) == (None, "train"),
            f"A subset and a split choose within a Hub data set, and {source.path} is local. Remove them.",
        )
        if all(file.is_file() for file in files):  # a pipe can be read only once
            rows = islice(_rows(files), source.rows)
            good_rows += _check_source(source, rows, data.skip_bad_rows, limit)
    return good_rows


def _check_source(source: SourceConfig, rows: Iterator[Row], skip_bad_rows: bool, limit: int | None) -> int:
    good_rows = 0
    first_fault = ""
    for row in islice(rows, limit):
        try:
            _check_row(row)
            good_rows += 1
        except InputError as error:
            fault = f"{row.place}: {str(error).rstrip('.')}."
            if not skip_bad_rows:
                advice = SKIP if good_rows else advice_for_first_row(rows, _check_row)
                raise InputError(f"{fault} {advice}") from None
            first_fault = first_fault or fault
    if not good_rows and next(rows, None) is None:
        raise InputError(f"{first_fault} {source.path} has no rows to learn from. Check the file.".lstrip())
    return good_rows


def _check_row(row: Row) -> None:
    parse_row(row.read())


def _rows(files: Iterable[Path]) -> Iterator[Row]:
    for file in files:
        yield from read_rows(file, COLUMNS, _say_nothing)


def _say_nothing(_: str) -> None:
    pass
