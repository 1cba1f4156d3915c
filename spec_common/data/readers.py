"""Streams the rows of a file, folder or glob, each with the place that an error should name."""

import csv
import glob
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, TextIO

from spec_common.errors import InputError, first_line, require

MAX_CHARACTERS = 2**26  # in one row, which is about 16 million tokens
TOO_LONG = f"it has over {MAX_CHARACTERS:,} characters, the limit for one row"
UNBALANCED_QUOTES = 'its quotes are unbalanced (a cell with a quote in it needs quotes around it, and that quote as "")'
CHUNK = 2**16  # A tokenizer needs hundreds of bytes for each token, so long texts are read in pieces too.
MAX_TITLE_LINES = 20  # A table's header must be within this many lines.
MAX_LISTED_FILES = 5
PARQUET_BATCH_ROWS = 256
SEPARATORS = ",;\t|"
UNUSED_SEPARATOR = "\x1f"
TABLES = (".csv", ".tsv")
TEXT = ".txt"
SUFFIXES = (".jsonl", ".ndjson", ".json", *TABLES, ".parquet", TEXT)
METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")  # `datasets` writes them.
GZIP_MAGIC = b"\x1f\x8b"
BYTE_ORDER_MARK = "\ufeff"
SURROGATE = re.compile("[\ud800-\udfff]")
# This matches the start of an array, unless its first item is a message: then the array is one chat, and so one row.
ARRAY_OF_ROWS = re.compile(r'\s*\[(?!\s*\{\s*"(role|from|content|value)")', re.IGNORECASE)
INDENTED_JSON = re.compile(r"\s*[\[{]\s*\n")
BETWEEN_JSON_VALUES = re.compile(r"[\s,]*")
LogFn = Callable[[str], None]


class SkippedRowError(InputError):
    """Marks a row that is normal in a log but holds no chat. Such rows are counted under its message, a plural."""


@dataclass(frozen=True)
class Row:
    """Holds a row's place, such as "a.jsonl, line 3", and a function that returns its value."""

    place: str
    read: Callable[[], Any]  # It raises an `InputError` for a broken row, after which later rows can still be read.


def find_files(name: str | Path, log: LogFn) -> list[Path]:
    """Returns the data files that a path, folder or glob names. Text files count only if there are no others."""
    path = Path(name).expanduser()
    supported = ", ".join(SUFFIXES)
    if path.is_file():
        is_supported = suffix(path) or not path.suffix  # A file without a suffix is read as JSON.
        require(is_supported, f"{path} has an unsupported file type. Convert it to {supported}, optionally gzipped.")
        return [path]
    found = _visible_files(path)
    require(found or path.is_dir(), f"There is no file at {name}. Check the path.")
    known = [file for file in found if suffix(file) and file.name not in METADATA]
    files = [file for file in known if suffix(file) != TEXT] or known
    require(files, f"{name} has no file of a supported type ({supported}). Name a folder or glob that has some.")
    if len(files) > 1:  # The user should see whether a test split or a second copy is among them.
        names = ", ".join(file.name for file in files[:MAX_LISTED_FILES])
        if len(files) > MAX_LISTED_FILES:
            names += ", ..."
        log(f"Reading {len(files)} files in {name}: {names}")
    ignored = sorted(set(found) - set(files))
    if ignored:
        noun = "file" if len(ignored) == 1 else "files"
        log(f"Not reading {len(ignored)} other {noun} in {name}, such as {ignored[0].name}.")
    return files


def _visible_files(path: Path) -> list[Path]:
    """Returns the files in a folder or matching a glob, in order, without the hidden ones."""
    matches: Iterable[Path]
    if path.is_dir():
        matches = path.rglob("*")
        first_checked_part = len(path.parts)  # Everything below the folder is checked.
    else:
        matches = map(Path, glob.glob(str(path), recursive=True))
        first_checked_part = -1  # Only the file's own name is checked.
    visible = (file for file in matches if not any(part.startswith(".") for part in file.parts[first_checked_part:]))
    return sorted(file for file in visible if file.is_file())


def suffix(path: Path) -> str | None:
    """Returns the file's type, ignoring case and .gz, or None if it is not one of `SUFFIXES`."""
    found = Path(path.name.lower().removesuffix(".gz")).suffix
    return found if found in SUFFIXES else None


def read_rows(path: Path, columns: Collection[str], log: LogFn) -> Iterator[Row]:
    """Yields the rows of one file. A table's header is recognised by naming one of `columns`."""
    if suffix(path) == ".parquet":
        yield from _parquet_rows(path)
        return
    with open_text(path) as file:
        if suffix(path) == TEXT:
            yield from _text_rows(path, file)
        elif suffix(path) in TABLES:
            yield from _csv_rows(path, _lines(path, file), columns, log)
        else:
            yield from _json_rows(path, file)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a UTF-8, UTF-16 or UTF-32 file, which may be gzipped. All data and recipes are decoded here.

    Invalid bytes do not end the file, since they may be in an unused column or in a row that is skipped. Python keeps
    them as surrogates, which `check_text` rejects in every text that is used.
    """
    try:
        with path.open("rb") as raw:
            data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
            encoding = json.detect_encoding(data.peek(4)[:4])
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            yield io.TextIOWrapper(data, encoding, errors)
    except EOFError as error:
        raise InputError(f"Cannot read {path}: it is cut short. Copy it again.") from error
    except UnicodeDecodeError as error:
        cause = f"it is not valid {error.encoding.upper()} ({error.reason})"
        raise InputError(f"Cannot read {path}: {cause}. Copy it again, or save it as UTF-8.") from error
    except (OSError, zlib.error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise InputError(f"Cannot read {path}: {cause}. Check it, or copy it again.") from error


def check_text(text: str) -> None:
    """Rejects a text with bytes that did not decode, or with a lone surrogate, which a JSON escape can also give."""
    found = None if text.isascii() else SURROGATE.search(text)
    if found is None:
        return
    try:
        byte = found[0].encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InputError(f"it has a lone surrogate (U+{ord(found[0]):04X}), which is not valid Unicode") from None
    raise InputError(f"its byte 0x{byte.hex()} is not valid UTF-8, so the file may be saved in another encoding")


def column_name(name: Any) -> str:
    """Normalises a field's name to lower case with underscores. Exported tables often have a byte-order mark in one."""
    plain = str(name).replace(BYTE_ORDER_MARK, "").strip().lower()
    return re.sub(r"[\s-]+", "_", plain)


def parse_json(text: str) -> Any:
    """Parses JSON, allowing control characters in strings. Its error is a clause to put after a place."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(_not_json(error)) from None


def parsed(value: Any) -> Any:
    """Returns the object or list that a string holds as JSON, and any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(InputError):
            return parse_json(value)
    return value


def _not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON ({error.msg.removesuffix(' at')}, in column {error.colno})"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return f"it is not JSON ({first_line(error)})"


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    """Yields the file's lines, without ever loading one that is over the limit."""
    lines = iter(lambda: file.readline(MAX_CHARACTERS + 1), "")
    for number, line in enumerate(lines, start=1):
        require(len(line) <= MAX_CHARACTERS, f"{path}, line {number}: {TOO_LONG}. Split it.")
        yield line


def _parsed_row(path: Path, line_number: int, value: Any) -> Row:
    return Row(f"{path}, line {line_number}", lambda: value)


def _text_rows(path: Path, file: TextIO) -> Iterator[Row]:
    """Yields a plain text in pieces of about `CHUNK` characters, which end with a line where possible."""
    line_number = 1
    while piece := file.read(CHUNK) + file.readline(CHUNK):
        # A piece with invalid bytes is yielded line by line, so that only the affected lines are bad rows.
        parts = piece.split("\n") if SURROGATE.search(piece) else [piece]
        for offset, part in enumerate(parts):
            if part.strip():
                yield _parsed_row(path, line_number + offset, {"text": part})
        line_number += piece.count("\n")


def _json_rows(path: Path, file: TextIO) -> Iterator[Row]:
    """Reads JSON Lines, rows that span several lines, or an array of rows, whatever the file's suffix says."""
    start = file.read(CHUNK)
    file.seek(0)
    is_array = bool(ARRAY_OF_ROWS.match(start))
    if is_array or INDENTED_JSON.match(start) or _first_value_spans_lines(start.lstrip()):
        yield from _json_values(path, file, is_array)
        return
    for number, line in enumerate(_lines(path, file), start=1):
        line = line.lstrip(BYTE_ORDER_MARK).strip()  # Concatenated files keep their byte-order marks.
        if line:
            yield Row(f"{path}, line {number}", partial(parse_json, line))


def _first_value_spans_lines(text: str) -> bool:
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return False
    return "\n" in text[:end]


def _json_values(path: Path, file: TextIO, in_array: bool) -> Iterator[Row]:
    """Streams consecutive JSON values or the items of an array, counting lines for error messages."""
    decoder = json.JSONDecoder(strict=False)
    buffer = file.read(CHUNK)
    position = 0
    line_number = 1
    array_is_open = False
    while True:
        start = BETWEEN_JSON_VALUES.match(buffer, position).end()  # type: ignore[union-attr]
        line_number += buffer.count("\n", position, start)
        position = start
        if in_array and buffer.startswith("]" if array_is_open else "[", position):
            position += 1
            array_is_open = not array_is_open
            continue
        try:
            value, end = decoder.raw_decode(buffer, position)
        except (ValueError, RecursionError) as error:
            num_unparsed = len(buffer) - position
            # The row may only be longer than the buffer, which is doubled until the row fits.
            more = file.read(max(CHUNK, num_unparsed)) if num_unparsed <= MAX_CHARACTERS else ""
            if more:
                buffer = buffer[position:] + more
                position = 0
                continue
            if not num_unparsed:
                require(
                    not array_is_open,
                    f"{path}, line {line_number}: the array has no end. The file is cut short; copy it again.",
                )
                return
            is_too_long = num_unparsed > MAX_CHARACTERS and getattr(error, "msg", "").startswith("Unterminated")
            line_number += buffer.count("\n", position, getattr(error, "pos", position))
            cause = TOO_LONG if is_too_long else _not_json(error)
            raise InputError(f"{path}, line {line_number}: {cause}. Fix that line.") from None
        yield _parsed_row(path, line_number, value)
        line_number += buffer.count("\n", position, end)
        position = end


def _csv_rows(path: Path, lines: Iterator[str], columns: Collection[str], log: LogFn) -> Iterator[Row]:
    top = list(islice(lines, MAX_TITLE_LINES))
    if not "".join(top).strip():
        return
    csv.field_size_limit(MAX_CHARACTERS)
    header_index, separator, header = _find_header(path, top, columns)
    if any(line.strip() for line in top[:header_index]):
        log(f"The header of {path} is on line {header_index + 1}. The lines above it are ignored.")
    reader = csv.reader(
        chain(top[header_index + 1 :], lines),
        delimiter=separator if len(header) > 1 else UNUSED_SEPARATOR,  # In a single column, a comma is just text.
        skipinitialspace=f"{separator} " in top[header_index],
        strict=True,
    )
    first_row_line = header_index + 2
    while True:
        lines_read = reader.line_num
        place = f"{path}, line {first_row_line + lines_read}"
        try:
            cells = next(reader, None)
        except csv.Error:
            # If the bad row spans lines, a quote was left open, and there is no telling where the next row begins.
            require(reader.line_num == lines_read + 1, f"{place}: {UNBALANCED_QUOTES}.")
            yield Row(place, _raise_unbalanced_quotes)
            continue
        if cells is None:
            return
        is_blank = not "".join(cells).strip(f"{SEPARATORS} \n")
        is_header = list(map(column_name, cells)) == header  # Concatenated files repeat it.
        if not is_blank and not is_header:
            yield Row(place, partial(_cells_by_column, header, cells))


def _raise_unbalanced_quotes() -> None:
    raise InputError(UNBALANCED_QUOTES)


def _find_header(path: Path, top: list[str], columns: Collection[str]) -> tuple[int, str, list[str]]:
    """Returns the header's index in `top`, its separator and its column names.

    A title above the header, or a row below it, may name one of `columns` too. So candidates are ranked: first those
    with several cells, as many as the next row has, and outside a quoted cell; then the earliest; then the one that
    names the most of `columns`.
    """
    candidates = []
    for index, separator in product(range(len(top)), SEPARATORS):
        read = partial(csv.reader, delimiter=separator, skipinitialspace=True)
        names = [column_name(cell) for cell in next(read([top[index]]), [])]
        num_known = sum(name in columns for name in set(names))
        if not num_known:
            continue
        next_row = next(filter(any, read(top[index + 1 :])), [])
        is_inside_quotes = "".join(top[:index]).count('"') % 2
        heads_a_table = sum(map(bool, names)) > 1 and len(next_row) == len(names) and not is_inside_quotes
        rank = (not heads_a_table, index, -num_known)
        candidates.append((rank, index, separator, names))
    require(candidates, f"{path}, line 1: no header has a known column. Add one that names the prompts `prompt`.")
    _, index, separator, names = min(candidates, key=lambda candidate: candidate[0])
    repeated = [name for name in names if name in columns and names.count(name) > 1]
    if repeated:
        raise InputError(f"{path}, line {index + 1}: two columns are named {repeated[0]!r}. Rename one.")
    return index, separator, names


def _cells_by_column(header: list[str], cells: list[str]) -> dict[str, str]:
    extra_cells_are_blank = not "".join(cells[len(header) :]).strip()
    require(
        len(cells) >= len(header) and extra_cells_are_blank,
        f"it has {len(cells)} cells, but the header has {len(header)} (a cell with a separator in it needs quotes)",
    )
    return dict(zip(header, cells, strict=False))


def _parquet_rows(path: Path) -> Iterator[Row]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise InputError(f"Reading {path} needs pyarrow. Run `pip install pyarrow`.") from error
    try:
        batches = parquet.ParquetFile(path).iter_batches(batch_size=PARQUET_BATCH_ROWS)
        yield from table_rows(str(path), (row for batch in batches for row in batch.to_pylist()))
    except (ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error).rstrip('.')}. Copy the whole file again.") from error


def table_rows(name: str, rows: Iterable[Any]) -> Iterator[Row]:
    """Yields the rows of an Arrow table without their nulls, since Arrow gives every object the keys of all others."""
    for number, row in enumerate(rows, start=1):
        yield Row(f"{name}, row {number}", partial(_without_nulls, row))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
