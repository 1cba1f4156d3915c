"""From a file, folder or glob to rows, one at a time, each with the place that an error should name."""

import csv
import glob
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, TextIO

from spec_common.errors import InputError, first_line, require

MAX_CHARACTERS = 2**26  # in a row: some 16 million tokens
TOO_LONG = f"it has over {MAX_CHARACTERS:,} characters, the limit for one row"
QUOTES = 'its quotes do not pair up (a cell with a quote in it needs quotes around it, and that quote as "")'
CHUNK = 2**16  # a tokenizer needs hundreds of bytes for each token, so long texts are read in pieces too
TITLE_LINES, SEPARATORS = 20, ",;\t|"
TABLES, TEXT = (".csv", ".tsv"), ".txt"
SUFFIXES = (".jsonl", ".ndjson", ".json", *TABLES, ".parquet", TEXT)
METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")  # `datasets` writes them
HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
LogFn = Callable[[str], None]


@dataclass(frozen=True)
class Row:
    place: str
    read: Callable[[], Any]  # raises an `InputError` for a broken row, after which the next ones can still be read


def find_files(name: str | Path, say: LogFn) -> list[Path]:
    path = Path(name).expanduser()
    if path.is_file():
        is_known = suffix(path) or not path.suffix  # one without a type is taken for JSON
        require(is_known, f"{path} is of no type that we read: {', '.join(SUFFIXES)}, or those as .gz. Convert it.")
        return [path]
    matches = path.rglob("*") if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))
    root = len(path.parts) if path.is_dir() else -1
    found = sorted(file for file in matches if file.is_file() and not any(p[0] == "." for p in file.parts[root:]))
    require(found or path.is_dir(), f"There is no file at {name}. Check the path.")
    known = [file for file in found if suffix(file) and file.name not in METADATA]
    files = [file for file in known if suffix(file) != TEXT] or known
    require(files, f"{name} has no file of a type that we read: {', '.join(SUFFIXES)}. Name a folder or glob of those.")
    if len(files) > 1:  # a test split or a second copy may be among them
        names = ", ".join([file.name for file in files[:5]] + ["..."] * (len(files) > 5))
        say(f"Reading {len(files)} files in {name}: {names}")
    if stray := sorted({*found} - {*files}):
        say(f"Not reading {len(stray)} other file{'s' * (len(stray) > 1)} in {name}, such as {stray[0].name}.")
    return files


def suffix(path: Path) -> str | None:
    found = Path(path.name.lower().removesuffix(".gz")).suffix
    return found if found in SUFFIXES else None


def read_rows(path: Path, columns: Collection[str], say: LogFn) -> Iterator[Row]:
    """A table's header is known by its having one of `columns`."""
    if suffix(path) == ".parquet":
        yield from _parquet(path)
        return
    with open_text(path) as file:
        if suffix(path) == TEXT:
            yield from _text(path, file)
        elif suffix(path) in TABLES:
            yield from _table(path, _lines(path, file), columns, say)
        else:
            yield from _json(path, file)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Bytes that are no text become lone surrogates, so that whoever reads them can name their line."""
    try:
        with path.open("rb") as raw:
            data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            encoding = json.detect_encoding(data.peek(4)[:4])
            yield io.TextIOWrapper(data, encoding, "surrogateescape" if "8" in encoding else "surrogatepass")
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        cause = "it is cut short" if isinstance(error, EOFError) else getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}. Check it, or copy it again.") from error


def column_name(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).replace("\ufeff", "").strip().lower())


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(_not_json(error)) from None


def _not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON ({error.msg.removesuffix(' at')}, in column {error.colno})"
    return "it is nested too deeply" if isinstance(error, RecursionError) else f"it is not JSON ({first_line(error)})"


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_CHARACTERS + 1), ""), start=1):
        require(len(line) <= MAX_CHARACTERS, f"{path}, line {number}: {TOO_LONG}. Split it.")
        yield line


def _given(value: Any) -> Callable[[], Any]:
    return lambda: value


def _text(path: Path, file: TextIO) -> Iterator[Row]:
    number = 1
    while piece := file.read(CHUNK) + file.readline(CHUNK):
        parts = piece.split("\n") if HALF_A_CHARACTER.search(piece) else [piece]  # so that only its line is bad
        yield from (Row(f"{path}, line {number + n}", _given({"text": x})) for n, x in enumerate(parts) if x.strip())
        number += piece.count("\n")


def _json(path: Path, file: TextIO) -> Iterator[Row]:
    """Whatever the file's name says: a row on each line, rows over several lines, or an array of rows."""
    start = file.read(CHUNK)
    file.seek(0)
    is_array = re.match(r'\s*\[(?!\s*\{\s*"(role|from|content|value)")', start, re.IGNORECASE)  # and no lone chat
    if is_array or re.match(r"\s*[\[{]\s*\n", start) or _spans_lines(start.lstrip()):
        yield from _values(path, file, bool(is_array))
        return
    for number, line in enumerate(_lines(path, file), start=1):
        if line := line.lstrip("\ufeff").strip():  # files that were joined keep their marks
            yield Row(f"{path}, line {number}", partial(parse_json, line))


def _spans_lines(text: str) -> bool:
    try:
        return "\n" in text[: json.JSONDecoder().raw_decode(text)[1]]
    except (ValueError, RecursionError):
        return False


def _values(path: Path, file: TextIO, in_array: bool) -> Iterator[Row]:
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[\s,]*")
    text, at, number, is_open = file.read(CHUNK), 0, 1, False
    while True:
        start = gap.match(text, at).end()  # type: ignore[union-attr]
        number, at = number + text.count("\n", at, start), start
        if in_array and text[at : at + 1] == ("]" if is_open else "["):
            at, is_open = at + 1, not is_open
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            # The row may only be longer than what has been read.
            if len(text) - at <= MAX_CHARACTERS and (more := file.read(max(CHUNK, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text):
                require(
                    not is_open, f"{path}, line {number}: the array has no end. The file is cut short; copy it again."
                )
                return
            is_endless = len(text) - at > MAX_CHARACTERS and getattr(error, "msg", "").startswith("Unterminated")
            number += text.count("\n", at, getattr(error, "pos", at))
            raise InputError(
                f"{path}, line {number}: {TOO_LONG if is_endless else _not_json(error)}. Mend it."
            ) from None
        yield Row(f"{path}, line {number}", _given(value))
        number, at = number + text.count("\n", at, end), end


def _table(path: Path, lines: Iterator[str], columns: Collection[str], say: LogFn) -> Iterator[Row]:
    top = list(islice(lines, TITLE_LINES))
    if not "".join(top).strip():
        return
    csv.field_size_limit(MAX_CHARACTERS)
    above, separator, header = _header(path, top, columns)
    if any(line.strip() for line in top[:above]):
        say(f"The header of {path} is on line {above + 1}. What stands above it is not read.")
    reader = csv.reader(
        chain(top[above + 1 :], lines),
        delimiter=separator if len(header) > 1 else "\x1f",  # in a table of one column, a comma is part of the text
        skipinitialspace=f"{separator} " in top[above],
        strict=True,
    )
    while True:
        before = reader.line_num
        place = f"{path}, line {above + 2 + before}"
        try:
            cells = next(reader, None)
        except csv.Error:
            # After a quote that stays open, nobody can tell where the next row begins.
            require(reader.line_num == before + 1, f"{place}: {QUOTES}.")
            yield Row(place, partial(require, False, QUOTES))
            continue
        if cells is None:
            return
        is_header = list(map(column_name, cells)) == header  # files that were joined repeat it
        if "".join(cells).strip(f"{SEPARATORS} \n") and not is_header:
            yield Row(place, partial(_cells, header, cells))


def _header(path: Path, top: list[str], columns: Collection[str]) -> tuple[int, str, list[str]]:
    """Its line, separator and names. A title above it, or a row below, may name one of `columns` too."""
    readings = []
    for number, separator in product(range(len(top)), SEPARATORS):
        read = partial(csv.reader, delimiter=separator, skipinitialspace=True)
        names = list(map(column_name, next(read([top[number]]), [])))
        if known := sum(name in columns for name in set(names)):
            below = next(filter(any, read(top[number + 1 :])), [])
            is_quoted = "".join(top[:number]).count('"') % 2
            heads_a_table = sum(map(bool, names)) > 1 and len(below) == len(names) and not is_quoted
            readings.append((not heads_a_table, number, -known, separator, names))
    require(
        readings, f"{path}, line 1: no header names a column that we read. Add one, with `prompt` over the prompts."
    )
    _, number, _, separator, names = min(readings, key=lambda reading: reading[:3])
    twice = [name for name in names if name in columns and names.count(name) > 1]
    require(not twice, f"{path}, line {number + 1}: two columns are named {twice[:1]}. Rename one.")
    return number, separator, names


def _cells(header: list[str], cells: list[str]) -> dict[str, str]:
    require(
        len(cells) == len(header) or (len(cells) > len(header) and not "".join(cells[len(header) :]).strip()),
        f"it has {len(cells)} cells, and the header {len(header)} (a cell with a separator in it needs quotes)",
    )
    return dict(zip(header, cells, strict=False))


def _parquet(path: Path) -> Iterator[Row]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise InputError(f"Reading {path} needs pyarrow. Run `pip install pyarrow`.") from error
    try:
        batches = parquet.ParquetFile(path).iter_batches(batch_size=256)
        yield from table_rows(str(path), (row for batch in batches for row in batch.to_pylist()))
    except (ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error).rstrip('.')}. Copy it again, whole.") from error


def table_rows(name: str, rows: Iterable[Any]) -> Iterator[Row]:
    """Of an Arrow table, which gives every object the keys of all the others."""

    def without_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_nulls(item) for key, item in value.items() if item is not None}
        return list(map(without_nulls, value)) if isinstance(value, list) else value

    return (Row(f"{name}, row {n}", partial(without_nulls, row)) for n, row in enumerate(rows, start=1))
