"""Reads an offline W&B run, which W&B's Python package cannot. The file is a LevelDB log of protobuf records."""

import json
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
ENDS_A_RECORD = (1, 4)


def records(data):
    parts = []
    for block_start in range(0, len(data), BLOCK):
        block, at = data[block_start : block_start + BLOCK], 0 if block_start else HEADER
        while len(block) - at >= HEADER:
            size, kind = int.from_bytes(block[at + 4 : at + 6], "little"), block[at + 6]
            parts.append(block[at + HEADER : at + HEADER + size])
            at += HEADER + size
            if kind in ENDS_A_RECORD:
                yield Record.FromString(b"".join(parts))
                parts = []


def charts(run_folder):
    """The values logged under each key, in order."""
    values = {}
    for path in sorted(Path(run_folder).glob("wandb/offline-run-*/*.wandb")):
        for record in records(path.read_bytes()):
            for item in record.history.item:
                values.setdefault(item.key or ".".join(item.nested_key), []).append(json.loads(item.value_json))
    return values
