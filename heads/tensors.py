"""Reading tensors strictly. A head that lacks one would still give the right text, only slowly."""

import json
from collections.abc import Mapping

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from heads.errors import InputError, first_line


def tensor_faults(found: Mapping[str, Tensor], needed: Mapping[str, Tensor]) -> list[str]:
    faults = [f"{key} is missing" for key in needed if key not in found]
    for key, tensor in found.items():
        if key not in needed:
            faults.append(f"{key} is unknown")
        elif tensor.shape != needed[key].shape:
            faults.append(f"{key} is {list(tensor.shape)}, not {list(needed[key].shape)}")
        elif _is_real(tensor) != _is_real(needed[key]):
            faults.append(f"{key} is of the type {str(tensor.dtype).removeprefix('torch.')}")
    return faults


def _is_real(tensor: Tensor) -> bool:
    """Not integers, and not quantised."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def read_under(model: str, prefix: str) -> dict[str, Tensor]:
    """The tensors of a model's checkpoint whose names begin with `prefix`. Only their shards are fetched."""
    tensors: dict[str, Tensor] = {}
    files = {SAFE_WEIGHTS_NAME}
    try:
        if index := cached_file(model, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False):
            with open(index, encoding="utf-8") as text:
                files = {file for name, file in json.load(text)["weight_map"].items() if name.startswith(prefix)}
        for file in files:
            with safe_open(str(cached_file(model, file)), "pt") as shard:
                names = shard.keys()
                tensors |= {name: shard.get_tensor(name) for name in names if name.startswith(prefix)}
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"Cannot read the weights of {model}: {first_line(error)} Fetch it again, whole.") from error
    return tensors
