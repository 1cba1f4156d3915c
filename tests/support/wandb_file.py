"""Reads an offline W&B run, which W&B's Python package cannot. The file is a LevelDB log of protobuf records."""

import json
from pathlib import Path

import pytest

BLOCK, HEADER = 32768, 7
ENDS_A_RECORD = (1, 4)


def records(data):
    # It is imported here so that the other tests of a module run on a machine without wandb.
    record_type = pytest.importorskip("wandb.proto.wandb_internal_pb2").Record
    parts = []
    for block_start in range(0, len(data), BLOCK):
        block, at = data[block_start : block_start + BLOCK], 0 if block_start else HEADER
        while len(block) - at >= HEADER:
            size, kind = int.from_bytes(block[at + 4 : at + 6], "little"), block[at + 6]
            parts.append(block[at + HEADER : at + HEADER + size])
            at += HEADER + size
            if kind in ENDS_A_RECORD:
                yield record_type.FromString(b"".join(parts))
                parts = []


def charts(run_folder):
    """The values logged under each key, in order."""
    pytest.importorskip("wandb.sdk")
    values = {}
    for path in sorted(Path(run_folder).glob("wandb/offline-run-*/*.wandb")):
        for record in records(path.read_bytes()):
            for item in record.history.item:
                values.setdefault(item.key or ".".join(item.nested_key), []).append(json.loads(item.value_json))
    return values
