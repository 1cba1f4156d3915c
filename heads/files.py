"""Writes that a crash cannot leave half done."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from safetensors import SafetensorError

from heads.errors import InputError, first_line, require

PENDING_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` once it is whole. The old one moves to `keep_as`."""
    with _beside(path) as pending:
        yield pending
        _flush(pending)
        if keep_as and path.exists():
            path.replace(keep_as)
        pending.replace(path)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """As `replacing`, for a folder of files. All that the old one held is deleted."""
    folder = folder.resolve()
    with _beside(folder) as pending, _beside(folder) as old:
        pending.mkdir()
        yield pending
        for path in pending.iterdir():
            _flush(path)
        if folder.exists():
            folder.replace(old)
        pending.replace(folder)


@contextmanager
def _beside(path: Path) -> Iterator[Path]:
    # Not named by the process id, which nodes that share a folder may have in common.
    pending = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PENDING_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield pending
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot write {path}: {getattr(error, 'strerror', None) or first_line(error)}. "
            "What was there is unchanged. Free some space or mend the folder, then run this again."
        ) from error
    finally:
        _discard(pending)


def discard_pending(folder: Path) -> None:
    """What a killed process has left there."""
    for pending in folder.glob(f".*{PENDING_SUFFIX}"):
        _discard(pending)


def _discard(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def check_writable(path: Path) -> None:
    """Call it before long work whose result goes to `path`."""
    require(not path.is_dir(), f"{path} is a folder. Name a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write in {path.parent}: {error.strerror}. Choose another place.") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as pending:
        pending.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
