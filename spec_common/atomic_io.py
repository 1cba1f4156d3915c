"""Writes files and folders so that a crash cannot leave them half done.

Each write happens in a hidden staging folder beside its destination. The writer holds a lock in that folder, which the
system frees however the process ends. A later writer can therefore tell what was abandoned from what is in use.
"""

import fcntl
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from safetensors import SafetensorError

from spec_common.errors import InputError, first_line, require

PENDING_SUFFIX = ".partial"
STAGING_NAME = re.compile(rf"\.(?P<destination>.+)\.[0-9a-f]{{8}}{re.escape(PENDING_SUFFIX)}", re.DOTALL)
# A staging folder holds the lock, the new contents, and for a moment the folder that they replace.
LOCK = "lock"
NEW = "new"
OLD = "old"
# On a file system without locks, a staging folder counts as abandoned at this age.
ABANDONED_SECONDS = 24 * 3600


@contextmanager
def atomic_file(path: Path, keep_as: Path | None = None, tidy: bool = True) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` once it is whole. The old one moves to `keep_as`.

    With `tidy`, it first calls `discard_pending`. That lists the folder, so a writer of many files turns it off.
    """
    with _staging(path, tidy) as staging:
        pending = staging / NEW
        yield pending
        _follow_umask(pending, staging)
        _flush(pending)
        if keep_as and path.exists():
            path.replace(keep_as)
        pending.replace(path)


@contextmanager
def atomic_dir(folder: Path) -> Iterator[Path]:
    """Does what `atomic_file` does, for a folder of files. All that the old folder held is deleted."""
    folder = folder.resolve()
    with _staging(folder, tidy=True) as staging:
        pending = staging / NEW
        pending.mkdir()
        yield pending
        for path in pending.iterdir():
            if path.is_file():
                _follow_umask(path, staging)
                _flush(path)
        if folder.exists():
            folder.replace(staging / OLD)
        pending.replace(folder)


def discard_pending(folder: Path) -> None:
    """Removes what killed writers have left in `folder`, and puts back any folder that they had moved aside."""
    for staging in folder.glob(f".*{PENDING_SUFFIX}"):
        match = STAGING_NAME.fullmatch(staging.name)
        if not match or staging.is_symlink():
            continue
        with suppress(OSError):  # It may be gone by now, or belong to another user.
            if staging.is_dir():
                _discard_if_abandoned(staging, folder / match["destination"])
            else:
                staging.unlink()  # The first release staged a file without a folder around it.


@contextmanager
def _staging(path: Path, tidy: bool) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if tidy:
            discard_pending(path.parent)
        staging, lock = _locked_staging(path)
        try:
            yield staging
        finally:
            _discard(staging, lock, path)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(
            f"Cannot write {path}: {cause}. "
            "What was there is unchanged. Free some space or fix the folder, then run this again."
        ) from error


def _locked_staging(path: Path) -> tuple[Path, BinaryIO]:
    """Makes a staging folder and locks it. It starts again if another writer discards the folder in between."""
    while True:
        # The name is random, because nodes that share a folder may have the same process ids.
        staging = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PENDING_SUFFIX}")
        staging.mkdir()
        try:
            lock = (staging / LOCK).open("ab")
        except FileNotFoundError:
            continue
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if (staging / LOCK).exists():
            return staging, lock
        lock.close()


def _discard_if_abandoned(staging: Path, destination: Path) -> None:
    with (staging / LOCK).open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return
        except OSError:
            if time.time() - staging.stat().st_mtime < ABANDONED_SECONDS:
                return
        _discard(staging, lock, destination)


def _discard(staging: Path, lock: BinaryIO, destination: Path) -> None:
    """Deletes a staging folder, after restoring the old contents if they were moved aside and not replaced."""
    with suppress(OSError):
        with lock:
            stopped_between_renames = (staging / OLD).exists() and (staging / NEW).exists()
            if stopped_between_renames and not destination.exists():
                (staging / OLD).replace(destination)
            shutil.rmtree(staging, ignore_errors=True)
        staging.rmdir()  # NFS keeps the folder for as long as the lock is open.


def _follow_umask(path: Path, staging: Path) -> None:
    """Gives `path` the mode of a newly made file, since safetensors makes files that only their owner can read."""
    if path.is_symlink() or not path.is_file() or path.stat().st_nlink > 1:
        return  # A link shares its mode with a file that is not ours.
    with suppress(OSError):  # Some file systems have no modes.
        shutil.copymode(staging / LOCK, path)


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def check_writable(path: Path) -> None:
    """Raises an `InputError` if `path` cannot be written. Call it before long work whose result goes there."""
    require(not path.is_dir(), f"{path} is a folder. Name a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write in {path.parent}: {error.strerror}. Choose another place.") from error


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as pending:
        pending.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
