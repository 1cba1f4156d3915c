"""Finds, reads, checks and hashes files of weights."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from pickle import UnpicklingError
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from spec_common.errors import InputError, first_line, require

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in transformers' order of preference
# A sampled hash reads only a few evenly spaced slices of each large tensor.
NUM_SLICES = 4
SLICE_LENGTH = 2048
MAX_FAULTS_IN_MESSAGE = 8


def find_file(name: str, filename: str, revision: str | None = None) -> Path | None:
    """Returns a file of a folder or of a Hub repository, or None if there is no such file."""
    try:
        path = cached_file(name, filename, revision=revision)
    except (OSError, ValueError):
        return None
    return Path(path) if path else None


def weight_files(
    name: str, filenames: Sequence[str] = WEIGHT_FILES, prefix: str = "", revision: str | None = None
) -> list[Path]:
    """Returns the first of `filenames` that exists, or those of its shards that have a tensor under `prefix`."""
    for filename in filenames:
        single_file = find_file(name, filename, revision)
        if single_file:
            return [single_file]
        index = find_file(name, f"{filename}.index.json", revision)
        if index:
            weight_map = json.loads(index.read_bytes())["weight_map"]
            shards = {shard for key, shard in weight_map.items() if key.startswith(prefix)}
            return [Path(str(cached_file(name, shard, revision=revision))) for shard in shards]
    raise InputError(f"{name} has no {' or '.join(dict.fromkeys(filenames))}. Download or save all of its files again.")


def read_weights(
    name: str, filenames: Sequence[str] = WEIGHT_FILES, prefix: str = "", revision: str | None = None
) -> dict[str, Tensor]:
    """Returns the tensors whose names begin with `prefix`, from a folder or a Hub repository."""
    # The copies do not change with the file, and do not share memory as a pickle's tensors may.
    return {key: tensor.clone() for key, tensor in map_weights(name, filenames, prefix, revision).items()}


def map_weights(
    name: str, filenames: Sequence[str] = WEIGHT_FILES, prefix: str = "", revision: str | None = None
) -> dict[str, Tensor]:
    """Does what `read_weights` does, but returns views of the files, which take no memory until they are used."""
    try:
        found = (pair for path in weight_files(name, filenames, prefix, revision) for pair in _tensors(path))
        return {key: tensor for key, tensor in found if key.startswith(prefix)}
    except UnpicklingError as error:
        raise InputError(
            f"The weights of {name} are damaged, or are a pickle that would run code, which is not allowed. "
            "Fetch them again, or ask for them as safetensors."
        ) from error
    except (SafetensorError, EOFError, RuntimeError, OSError, KeyError, json.JSONDecodeError) as error:
        cause = first_line(error).rstrip(".")
        raise InputError(f"{name} is incomplete or damaged: {cause}. Download or copy it again.") from error


def stored_dtypes(name: str, revision: str | None) -> dict[str, torch.dtype]:
    """Returns the dtype of each floating-point tensor of a model, or none unless its files are whole safetensors."""
    try:
        paths = weight_files(name, ["model.safetensors"], revision=revision)
        return {key: tensor.dtype for path in paths for key, tensor in _tensors(path) if tensor.is_floating_point()}
    except Exception:  # Loading the model reports whatever is wrong with its files.
        return {}


def tensor_mismatches(found: Mapping[str, Tensor], needed: Mapping[str, Tensor]) -> list[str]:
    """Lists the tensors that are missing, unknown, or of the wrong shape or type.

    This must be strict, because a head with wrong weights still gives the right text, only slowly.
    """
    faults = [f"{key} is missing" for key in needed if key not in found]
    for key, tensor in found.items():
        if key not in needed:
            faults.append(f"{key} is unknown")
        elif tensor.shape != needed[key].shape:
            faults.append(f"{key} is {list(tensor.shape)}, not {list(needed[key].shape)}")
        elif is_quantized(tensor) != is_quantized(needed[key]):
            faults.append(f"{key} is of the type {dtype_name(tensor.dtype)}")
    return faults


def describe_faults(faults: Sequence[str]) -> str:
    """Joins the first few faults into a clause of a message, and counts the others."""
    listed = "; ".join(faults[:MAX_FAULTS_IN_MESSAGE])
    num_others = len(faults) - MAX_FAULTS_IN_MESSAGE
    return f"{listed}; and {num_others} more" if num_others > 0 else listed


def is_quantized(tensor: Tensor) -> bool:
    return tensor.itemsize == 1 or not tensor.is_floating_point()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def hash_weights(files: Sequence[Path], sample: bool) -> str:
    """Hashes the weights in the files rather than in a loaded model, so that device placement has no effect.

    It is the same however the tensors are sharded, and in any dtype that holds their values.
    """
    hashes = {}
    for path in files:
        for key, tensor in _tensors(path):
            values = tensor.detach().flatten()
            if sample and len(values) > NUM_SLICES * SLICE_LENGTH:
                values = values.unfold(0, SLICE_LENGTH, len(values) // NUM_SLICES)
            # One byte a value means quantised, and torch cannot convert all such types.
            values = values.view(torch.uint8) if values.element_size() == 1 else values.double()
            hashes[key] = hashlib.sha256(values.contiguous().numpy().data).hexdigest()
    return hash_json(hashes)


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Yields a file's tensors. They are memory-mapped, so that only the parts that are used are read."""
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            keys = file.keys()
            yield from ((key, file.get_tensor(key)) for key in keys)
    else:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
        require(isinstance(tensors, Mapping), f"{path} does not hold named tensors. Save a state dict there.")
        for key, tensor in tensors.items():
            yield from _plain_parts(key, tensor)


def _plain_parts(key: str, tensor: object) -> Iterator[tuple[str, Tensor]]:
    """Yields plain tensors. A pickle may hold a quantised one as a subclass around its integers and scales."""
    if hasattr(tensor, "__tensor_flatten__"):
        for part in tensor.__tensor_flatten__()[0]:
            yield from _plain_parts(f"{key}.{part}", getattr(tensor, part))
    elif isinstance(tensor, Tensor):
        yield key, tensor
