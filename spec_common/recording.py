"""Writes and reads a recording: the requests that a server has finished, as tokens.

The folder holds a manifest and shards of JSON lines, each named after the number of its first row. One writer appends
to the newest shard and deletes the oldest, while any number of readers follow. No byte is ever rewritten: after a
failed write or a restart, the writer begins another shard, so a torn line can only be the last of its file.
"""

import errno
import fcntl
import json
import os
import re
import secrets
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from io import FileIO
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config

from spec_common.atomic_io import discard_pending, write_json
from spec_common.errors import InputError, first_line, require

FORMAT_VERSION = 1
MANIFEST = "recording.json"
LOCK = ".lock"
SHARD_NAME = re.compile(r"rows-(\d{12,})\.jsonl")
ROW_NUMBER = re.compile(rb'\{"number":(\d{1,18}),')  # It lets a reader skip a row without parsing it.
MIN_BYTES = 4096
MAX_SHARD_BYTES = 8 * 2**20
MIN_SHARDS = 16  # Deleting the oldest shard then frees only a small part of the limit.
FOLDER_MODE = 0o700
FILE_MODE = 0o600


@with_config(ConfigDict(strict=True))
@dataclass(frozen=True)
class RecordedTarget:
    """Identifies the model that wrote the replies, and says how to load it."""

    model: str  # a Hub name or an absolute path
    tokenizer_hash: str
    vocab_size: int
    weights_hash: str | None = None  # None if the weights are under an unusual file name
    adapter: str | None = None
    dtype: str = "auto"
    weights: str | None = None  # what a CPU rounded the weights to
    revision: str | None = None  # the commit on the Hub, if the server was given a revision


@with_config(ConfigDict(strict=True, allow_inf_nan=False))
@dataclass(frozen=True)
class RecordedRequest:
    """Holds one prompt with its reply."""

    tokens: list[Annotated[int, Field(ge=0)]]
    prompt_length: int
    temperature: Annotated[float, Field(ge=0)] = 0.0  # 0 for every way of asking for greedy decoding
    seed: int = 0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    finish_reason: str = "stop"  # or "length"
    number: int = 0  # The writer sets it. It starts at 1 and rises across restarts, with gaps after failed writes.

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_length]

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]


@dataclass(frozen=True)
class _Manifest:
    format_version: int
    target: RecordedTarget
    id: str


class _Bookmark(NamedTuple):
    """Marks how far a shard has been read."""

    path: Path
    offset: int
    number: int  # No row before the offset has a higher one.


_MANIFEST = TypeAdapter(_Manifest)
_ROW = TypeAdapter(RecordedRequest)


def is_recording(path: str | Path) -> bool:
    return os.path.isfile(Path(path) / MANIFEST)


class Recording:
    """Reads a recording, which a server may be writing at the same time."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._manifest_stamp = _manifest_stamp(self.folder)
        manifest = _read_manifest(self.folder)
        self.target = manifest.target
        self.id = manifest.id  # A recording that is deleted and begun again has another, and starts again at row 1.
        self.damaged_rows: set[tuple[str, int]] = set()  # the file and the offset of each row that was skipped
        self._bookmark: _Bookmark | None = None

    def has_new_manifest(self) -> bool:
        """Tells whether the manifest has been replaced since this object read it."""
        return _manifest_stamp(self.folder) != self._manifest_stamp

    def check_tokenizer(self, model: str, tokenizer_hash: str) -> None:
        require(
            tokenizer_hash == self.target.tokenizer_hash,
            f"{self.folder} holds the tokens of {self.target.model}, whose tokenizer is not that of {model}. "
            f"Use it with {self.target.model}, or record the traffic of {model}.",
        )

    def rows(self, after: int = 0) -> Iterator[RecordedRequest]:
        """Yields the rows whose numbers are above `after`, oldest first, up to the last that is whole by now."""
        try:
            firsts = _first_numbers(self.folder)
            for first in firsts[max(0, bisect_right(firsts, after + 1) - 1) :]:
                with suppress(FileNotFoundError):  # The writer has deleted it to make room.
                    yield from self._shard_rows(_shard_path(self.folder, first), after)
        except OSError as error:
            raise InputError(f"Cannot read the recording {self.folder}: {error.strerror}.") from error

    def _shard_rows(self, path: Path, after: int) -> Iterator[RecordedRequest]:
        """Goes on from the bookmark where it can, so that a reader that follows the writer reads each line once."""
        mark = self._bookmark
        offset = mark.offset if mark and mark.path == path and mark.number <= after else 0
        highest = after
        for line in _whole_lines(path, offset):
            number = ROW_NUMBER.match(line)
            if not number or int(number[1]) > after:
                row = self._parse(line) if number else None
                if row:
                    highest = max(highest, row.number)
                    yield row
                else:
                    self.damaged_rows.add((path.name, offset))
            offset += len(line)
        self._bookmark = _Bookmark(path, offset, highest)

    def _parse(self, line: bytes) -> RecordedRequest | None:
        try:
            row = _ROW.validate_json(line)
        except ValidationError:
            return None
        is_sound = 0 < row.prompt_length < len(row.tokens) and max(row.tokens) < self.target.vocab_size
        return row if is_sound else None


class RecordingWriter:
    """Appends to a recording, or begins one. It holds a lock on the folder, which is freed however the process ends."""

    def __init__(self, folder: str | Path, target: RecordedTarget, max_bytes: int) -> None:
        """The shards together never exceed `max_bytes`, once a row has been appended."""
        require(max_bytes >= MIN_BYTES, f"A recording of {max_bytes} bytes is too small. Allow at least {MIN_BYTES}.")
        self.folder = Path(folder)
        self.target = target
        self.max_bytes = max_bytes
        self._shard_bytes = min(MAX_SHARD_BYTES, max_bytes // MIN_SHARDS)
        self._shard: FileIO | None = None
        self._rowless_shard: int | None = None  # one in which no write has succeeded
        try:
            with ExitStack() as on_failure:
                self._lock = on_failure.enter_context(_claim(self.folder))
                _write_manifest(self.folder, target)
                # This gives each shard's size by its first number, oldest first.
                self._sizes = {
                    first: _shard_path(self.folder, first).stat().st_size for first in _first_numbers(self.folder)
                }
                self._last_number = self._find_last_number()
                on_failure.pop_all()
        except OSError as error:
            raise InputError(f"Cannot record in {self.folder}: {error.strerror}. Choose another folder.") from error

    def append(self, request: RecordedRequest) -> int | None:
        """Returns the row's number, or None for a row that alone exceeds the size limit and is left out.

        An `OSError`, such as from a full disk, loses only this row. The next call tries again.
        """
        number = self._last_number + 1
        fields = {"number": number} | {name: value for name, value in vars(request).items() if name != "number"}
        line = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
        if len(line) > self.max_bytes:
            return None
        self._last_number = number
        try:
            shard = self._shard_for(number, len(line))
            self._make_room(len(line))
            newest = next(reversed(self._sizes))
            while line:
                written = shard.write(line)
                self._sizes[newest] += written
                line = line[written:]
        except OSError:
            self._close_shard()
            raise
        self._rowless_shard = None
        return number

    def close(self) -> None:
        self._close_shard()
        self._lock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find_last_number(self) -> int:
        if not self._sizes:
            return 0
        first = next(reversed(self._sizes))
        lines = list(_whole_lines(_shard_path(self.folder, first)))
        if not lines:
            self._rowless_shard = first
        return first + max(0, len(lines) - 1)  # Within a shard, the numbers have no gaps.

    def _shard_for(self, number: int, length: int) -> FileIO:
        """Returns the open shard if it has room and no one has deleted it, or else a new one."""
        if self._shard:
            status = os.fstat(self._shard.fileno())
            if status.st_nlink and status.st_size + length <= self._shard_bytes:
                return self._shard
        self._close_shard()
        self._replace_deleted_manifest()
        self._shard = _open_private(_shard_path(self.folder, number), "x")
        self._sizes[number] = 0
        # The newest shard's name keeps the count, so the one before it is deleted only now.
        rowless, self._rowless_shard = self._rowless_shard, number
        if rowless is not None:
            self._delete(rowless)
        return self._shard

    def _replace_deleted_manifest(self) -> None:
        """Begins another recording if the owner has emptied the folder, since shards alone could not be read."""
        if self.folder.is_dir() and not is_recording(self.folder):
            try:
                _write_manifest(self.folder, self.target)
            except InputError as error:
                raise OSError(errno.EIO, f"{MANIFEST} was deleted, and cannot be written again") from error

    def _make_room(self, length: int) -> None:
        excess = sum(self._sizes.values()) + length - self.max_bytes
        while excess > 0:
            oldest = next(iter(self._sizes))
            excess -= self._sizes[oldest]
            self._delete(oldest)

    def _delete(self, first: int) -> None:
        _shard_path(self.folder, first).unlink(missing_ok=True)
        del self._sizes[first]

    def _close_shard(self) -> None:
        shard, self._shard = self._shard, None
        if shard:
            with suppress(OSError), shard:
                os.fsync(shard.fileno())


def _claim(folder: Path) -> FileIO:
    """Makes the folder private, and returns its lock."""
    folder.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
    require(
        is_recording(folder) or all(name.startswith(".") for name in os.listdir(folder)),
        f"{folder} holds other files, and no {MANIFEST}. Choose a new folder, an empty one or a recording.",
    )
    folder.chmod(FOLDER_MODE)
    lock = _open_private(folder / LOCK, "a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some network file systems have no locks at all.
        if error.errno in (errno.EAGAIN, errno.EACCES):
            lock.close()
            raise InputError(f"Another server is recording in {folder}. Give each server its own folder.") from None
    discard_pending(folder)
    return lock


def _write_manifest(folder: Path, target: RecordedTarget) -> None:
    """Refuses another model's recording. The same model may have moved, or be loaded in another dtype."""
    manifest = _Manifest(FORMAT_VERSION, target, secrets.token_hex(8))
    if is_recording(folder):
        earlier = _read_manifest(folder)
        if earlier.target == target:
            return
        same_weights = target.weights_hash is not None and target.weights_hash == earlier.target.weights_hash
        same_name = (target.model, target.adapter) == (earlier.target.model, earlier.target.adapter)
        has_no_hashes = target.weights_hash is None and earlier.target.weights_hash is None
        require(
            target.tokenizer_hash == earlier.target.tokenizer_hash and (same_weights or (same_name and has_no_hashes)),
            f"{folder} is a recording of {earlier.target.model}, with other weights or another tokenizer than "
            f"{target.model} has now. Choose another folder.",
        )
        manifest = replace(earlier, target=target)
    write_json(folder / MANIFEST, asdict(manifest))
    (folder / MANIFEST).chmod(FILE_MODE)


def _read_manifest(folder: Path) -> _Manifest:
    path = folder / MANIFEST
    try:
        text = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"{folder} is not a recording that can be read: {MANIFEST}: {error.strerror}. "
            "Name a folder that `serve --record` has written, as the user who ran it."
        ) from error
    try:
        if json.loads(text)["format_version"] <= FORMAT_VERSION:
            return _MANIFEST.validate_json(text)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Restore it, or record in a new folder.") from error
    raise InputError(f"{folder} was written by a later release. Upgrade Headstart.")


def _manifest_stamp(folder: Path) -> tuple[int, int] | None:
    try:
        status = (folder / MANIFEST).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _open_private(path: Path, mode: str) -> FileIO:
    return FileIO(path, mode, opener=lambda name, flags: os.open(name, flags, FILE_MODE))


def _shard_path(folder: Path, first: int) -> Path:
    return folder / f"rows-{first:012d}.jsonl"


def _first_numbers(folder: Path) -> list[int]:
    matches = map(SHARD_NAME.fullmatch, os.listdir(folder))
    return sorted(int(match[1]) for match in matches if match)


def _whole_lines(path: Path, offset: int = 0) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return  # It is torn, or is being written at this moment.
            yield line
