"""Checks the first rows of local data before torch loads, so that a wrong path or format is reported at once.

It rejects only what `UserData` would reject later, when that checks every row with the target's tokenizer.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from spec_common.data.bad_rows import bad_row_error, describe_bad_row, describe_skipped
from spec_common.data.readers import LogFn, Row, SkippedRowError, find_files, suffix
from spec_common.data.recorded_rows import RecordedRows
from spec_common.data.row_formats import parse_row
from spec_common.data.rows import rows_of_files
from spec_common.errors import InputError, require
from spec_common.recording import is_recording
from trainer.config.data_config import DataConfig, SourceConfig

FIRST_ROWS = 100


def is_hub_name(name: str) -> bool:
    """Tells whether `name` has the form owner/name, and does not look like a local path."""
    path = Path(name).expanduser()
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not (path.parent.exists() or suffix(path))


def log_nothing(_: str) -> None:
    """Discards a reader's notes."""


def local_files(source: SourceConfig, log: LogFn) -> list[Path]:
    """Returns the files of a source that is not on the Hub."""
    files = find_files(source.path, log)
    require(
        source.subset is None and source.split == "train",
        f"A subset and a split apply only to a Hub data set, and {source.path} is local. Remove them.",
    )
    return files


def recorded_rows(source: SourceConfig) -> RecordedRows | None:
    """Returns the source's rows if it is a server's recording."""
    folder = Path(source.path).expanduser()
    if not is_recording(folder):
        require(
            not is_recording(folder / "recording"), f"{source.path} holds a recording. Name its subfolder, recording."
        )
        return None
    require(
        (source.subset, source.split, source.field) == (None, "train", None),
        f"{source.path} is a recording, which has no subset, split or field. Remove them.",
    )
    return RecordedRows(folder, source.rows)


def check_first_rows(data: DataConfig, limit: int | None = FIRST_ROWS) -> int:
    """Reads up to `limit` rows of each local source, and returns how many were good. It prints nothing."""
    num_good_rows = 0
    for source in data.sources:
        if recorded := recorded_rows(source):
            rows = recorded.rows(log_nothing)
        elif is_hub_name(source.path):
            continue
        else:
            files = local_files(source, log_nothing)
            rows = islice(rows_of_files(files, log_nothing, source.field), source.rows)
        num_good_rows += _check_source(source, rows, data.skip_bad_rows, limit)
    return num_good_rows


def _check_source(source: SourceConfig, rows: Iterator[Row], skip_bad_rows: bool, limit: int | None) -> int:
    num_good_rows = 0
    first_problem = ""
    skipped: Counter[str] = Counter()
    for row in islice(rows, limit):
        try:
            _check_row(row)
            num_good_rows += 1
        except SkippedRowError as reason:
            skipped[str(reason)] += 1
        except InputError as error:
            if not skip_bad_rows:
                raise bad_row_error(row, error, num_good_rows, rows, _check_row) from None
            first_problem = first_problem or describe_bad_row(row, error)
    if not num_good_rows and next(rows, None) is None:
        causes = f"{first_problem} {describe_skipped(skipped)}".lstrip()
        raise InputError(f"{causes}{source.path} has no rows to learn from. Check the file.")
    return num_good_rows


def _check_row(row: Row) -> None:
    parse_row(row.read())
