"""Reads an offline W&B run, which W&B's Python package cannot. The file is a LevelDB log of protobuf records."""

import json
from pathlib import Path

import pytest

BLOCK = 32768
HEADER = 7
ENDS_A_RECORD = (1, 4)


def records(data):
    # It is imported here so that the other tests of a module run on a machine without wandb.
    record_type = pytest.importorskip("wandb.proto.wandb_internal_pb2").Record
    parts = []
    for block_start in range(0, len(data), BLOCK):
        block = data[block_start : block_start + BLOCK]
        offset = 0 if block_start else HEADER
        while len(block) - offset >= HEADER:
            size = int.from_bytes(block[offset + 4 : offset + 6], "little")
            kind = block[offset + 6]
            parts.append(block[offset + HEADER : offset + HEADER + size])
            offset += HEADER + size
            if kind in ENDS_A_RECORD:
                yield record_type.FromString(b"".join(parts))
                parts = []


def charts(run_folder):
    """Returns the values that were logged under each key, in order."""
    pytest.importorskip("wandb.sdk")
    values = {}
    for path in sorted(Path(run_folder).glob("wandb/offline-run-*/*.wandb")):
        for record in records(path.read_bytes()):
            for item in record.history.item:
                values.setdefault(item.key or ".".join(item.nested_key), []).append(json.loads(item.value_json))
    return values


def summary(run_folder):
    """Returns the last value that was put into the run's summary under each key."""
    pytest.importorskip("wandb.sdk")
    return {
        item.key or ".".join(item.nested_key): json.loads(item.value_json)
        for path in sorted(Path(run_folder).glob("wandb/offline-run-*/*.wandb"))
        for record in records(path.read_bytes())
        for item in record.summary.update
    }
