"""A checkpoint's files, and a hash of the weights in them.

The hash is of the files and not of the loaded model, so that dtype and placement cannot change it.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from pickle import UnpicklingError
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from heads.errors import InputError, first_line

WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # as transformers prefers them
# Of a large tensor, this many evenly spaced runs of this many values are read.
RUNS, RUN_LENGTH = 4, 2048


def find_file(name: str, filename: str) -> Path | None:
    """From a folder, or from a repository on the Hub."""
    try:
        path = cached_file(name, filename)
    except (OSError, ValueError):
        return None
    return Path(path) if path else None


def weight_files(name: str, filenames: Sequence[str] = WEIGHTS) -> list[Path]:
    """The first of `filenames` that there is, whole or in shards."""
    for filename in filenames:
        if whole := find_file(name, filename):
            return [whole]
        if index := find_file(name, f"{filename}.index.json"):
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return [Path(str(cached_file(name, shard))) for shard in shards]
    raise InputError(f"{name} has no {' or '.join(dict.fromkeys(filenames))}. Fetch or save it again, whole.")


def read_weights(name: str, filenames: Sequence[str] = WEIGHTS) -> dict[str, Tensor]:
    try:
        # A pickle's tensors may share their memory.
        return {key: tensor.clone() for path in weight_files(name, filenames) for key, tensor in _tensors(path)}
    except UnpicklingError as error:
        raise InputError(
            f"The weights of {name} are damaged, or are a pickle that would run code, which we never do. "
            "Fetch them again, or ask for them as safetensors."
        ) from error
    except (SafetensorError, EOFError, RuntimeError) as error:
        raise InputError(f"{name} is not whole: {first_line(error).rstrip('.')}. Fetch or copy it again.") from error


def hash_weights(files: Sequence[Path], sample: bool) -> str:
    """The same however the tensors are sharded, and in any dtype that holds their values."""
    hashes = {}
    for path in files:
        for key, tensor in _tensors(path):
            values = tensor.detach().flatten()
            if sample and len(values) > RUNS * RUN_LENGTH:
                values = values.unfold(0, RUN_LENGTH, len(values) // RUNS)
            # One byte a value means quantised, and torch cannot convert all such types.
            values = values.view(torch.uint8) if values.element_size() == 1 else values.double()
            hashes[key] = hashlib.sha256(values.contiguous().numpy().data).hexdigest()
    return hash_json(hashes)


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Mapped, so that only what is looked at is read."""
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            keys = file.keys()
            yield from ((key, file.get_tensor(key)) for key in keys)
    else:
        for key, tensor in torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path)).items():
            yield from _plain_parts(key, tensor)


def _plain_parts(key: str, tensor: object) -> Iterator[tuple[str, Tensor]]:
    """A pickle may hold a quantised tensor as a subclass around its integers and scales."""
    if hasattr(tensor, "__tensor_flatten__"):
        for part in tensor.__tensor_flatten__()[0]:
            yield from _plain_parts(f"{key}.{part}", getattr(tensor, part))
    elif isinstance(tensor, Tensor):
        yield key, tensor
