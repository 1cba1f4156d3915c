"""Stores a checksum inside JSON and safetensors files, and verifies it.

Files of the first release have no checksum, so a file without one is accepted.
"""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from spec_common.errors import first_line

CHECKSUM = "checksum"
MISMATCH = "its contents do not match their checksum"


class DamagedFileError(ValueError):
    """A stored file is not what was written. The caller rebuilds the file, or reports it by name."""


def json_checksum(value: object) -> str:
    """Returns a checksum that does not depend on spacing or on the order of keys."""
    as_read = json.loads(json.dumps(value))  # JSON turns every key into a string, which changes their order.
    text = json.dumps(as_read, sort_keys=True)
    return f"{zlib.crc32(text.encode()):08x}"


def with_checksum(content: Mapping[str, Any]) -> dict[str, Any]:
    return {**content, CHECKSUM: json_checksum(content)}


def verify_json(content: Mapping[str, Any]) -> None:
    """Raises DamagedFileError if `content` has changed since `with_checksum` returned it."""
    rest = {key: value for key, value in content.items() if key != CHECKSUM}
    if CHECKSUM in content and content[CHECKSUM] != json_checksum(rest):
        raise DamagedFileError(MISMATCH)


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Writes contiguous CPU tensors, with a checksum that also covers their names, types, shapes and metadata."""
    save_file(tensors, path, {**metadata, CHECKSUM: _tensors_checksum(tensors, metadata)})


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors and the metadata of a file, or raises FileNotFoundError or DamagedFileError."""
    try:
        with safe_open(path, "pt") as file:
            metadata = dict(file.metadata() or {})
            names = file.keys()
            # The tensors are copied, so that what was verified cannot change with the file.
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except FileNotFoundError:
        raise
    except (OSError, SafetensorError) as error:
        raise DamagedFileError(first_line(error)) from error
    stored = metadata.pop(CHECKSUM, None)
    if stored is not None and stored != _tensors_checksum(tensors, metadata):
        raise DamagedFileError(MISMATCH)
    return tensors, metadata


def _tensors_checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    summaries = {}
    for name, tensor in tensors.items():
        data = tensor.detach().flatten().view(torch.uint8).numpy().data
        summaries[name] = [str(tensor.dtype), list(tensor.shape), zlib.crc32(data)]
    return json_checksum([summaries, dict(metadata)])
