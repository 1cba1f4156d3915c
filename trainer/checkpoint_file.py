"""Finds and reads a run's checkpoint files. Each holds unsharded tensors, so any number of ranks can resume from it."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from spec_common.console import log
from spec_common.errors import InputError, require
from trainer.run_dir import RunDir

FORMAT_VERSION = 3
DIRECTORY_ATTRIBUTE = 0x10  # This bit marks an entry of a zip file as a directory.
Checkpoint = dict[str, Any]


def newest_checkpoint(run: RunDir) -> Path | None:
    """Returns the newest undamaged checkpoint, or None if the run has no checkpoint."""
    found = run.checkpoints()
    for path in found:
        version = version_if_intact(path)
        if version is not None:
            require(version <= FORMAT_VERSION, f"{path} was written by a later release. Upgrade Headstart.")
            require(version == FORMAT_VERSION, f"{path} is older than the first release. Delete it, and its head.")
            return path
        log.print(f"{path} is damaged.")
    require(not found, f"Every checkpoint is damaged. Delete {' and '.join(map(str, found))} to train from the start.")
    return None


def version_if_intact(path: Path) -> int | None:
    """Returns the format version, or None if damaged. It verifies the zip checksums, which torch ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            # For an entry that is marked as a directory, torch returns uninitialised memory.
            has_directory = any(entry.external_attr & DIRECTORY_ATTRIBUTE for entry in archive.infolist())
            if has_directory or archive.testzip() is not None:
                return None
        return int(read_checkpoint(path)["format_version"])
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Make it readable, then run this again.") from error
    except MemoryError:
        raise
    except Exception:  # Damage makes zipfile, its decompressors and the unpickler raise errors of almost any type.
        return None


def read_checkpoint(path: Path) -> Checkpoint:
    """Memory-maps a checkpoint, so that each rank reads only its own shards."""
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # on a full disk, torch's own clean-up fails too and hides the cause
            raise error.__context__ or error from None
