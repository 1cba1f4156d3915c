"""Reads and writes the MTP module inside a checkpoint that has DeepSeek-V3's layout."""

import copy
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor

from heads.base import Head
from heads.embeddings import ROWS_PER_CHUNK, same_rows
from heads.models.mtp import MTPConfig
from heads.spec import TargetSpec
from heads.weights import read_weights, tensor_mismatches
from spec_common.errors import require

# The checkpoint repeats these two of the target's tensors inside the module.
COPIES = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}
# We keep all experts in one tensor. The checkpoint has these projections for each expert.
EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
SCALE_SUFFIX = "_scale_inv"  # added to an FP8 weight's name, it names the weight's scales
DEFAULT_BLOCK_SIZE = (128, 128)  # the rows and columns that share one FP8 scale
MIN_BLOCK_MAGNITUDE = 1e-12  # keeps a block of zeros from having a scale of zero
MAX_FAULTS_IN_MESSAGE = 5


def load_released(head: Head) -> None:
    """Loads the weights, if any, that were released with the target."""
    if isinstance(head.config, MTPConfig) and head.config.native:
        _load_module(head)


def _load_module(head: Head) -> None:
    """Fills an MTP head from the layer after the target's last, in the checkpoint's precision."""
    target = head.target
    prefix = _module_prefix(target)
    stored = read_weights(target.name, prefix=prefix)
    require(
        stored,
        f"The checkpoint of {target.name} has no tensors under {prefix[:-1]}, where its MTP module should be. "
        "Fine-tunes and conversions often drop it. Use the original model, or train a head from scratch.",
    )
    for name, original_name in COPIES.items():
        if prefix + name in stored:
            _warn_if_not_a_copy(prefix + name, stored[prefix + name], original_name, target)
    stored = {name: tensor for name, tensor in stored.items() if name.removeprefix(prefix) not in COPIES}
    stored = _dequantise(stored, target)
    _fill(head, stored, prefix)


def save_checkpoint(head: Head, folder: Path) -> Head:
    """Writes the target's checkpoint with `head` as its MTP module. Returns the head as the stored dtypes round it."""
    target = head.target
    prefix = _module_prefix(target)
    old_tensors = read_weights(target.name, prefix=prefix)
    new_tensors = {}
    for name, tensor in _weights(head).items():
        for stored_name, part in _checkpoint_parts(name, tensor, prefix).items():
            dtype = old_tensors[stored_name].dtype
            if stored_name + SCALE_SUFFIX in old_tensors:
                quantised, scales = _quantise(part, dtype, target)
                new_tensors[stored_name] = quantised
                new_tensors[stored_name + SCALE_SUFFIX] = scales
            else:
                new_tensors[stored_name] = part.to(dtype, copy=True)
    _copy_checkpoint(target.name, folder, new_tensors)

    rounded = copy.deepcopy(head)
    _fill(rounded, _dequantise(new_tensors, target), prefix)
    return rounded


def _module_prefix(target: TargetSpec) -> str:
    return f"model.layers.{target.num_layers}."


def _weights(head: Head) -> dict[str, Tensor]:
    """Returns the head's tensors that the checkpoint holds, which is all but the vocabulary map."""
    return {name: tensor for name, tensor in head.state_dict().items() if name != "d2t"}


def _warn_if_not_a_copy(name: str, tensor: Tensor, original_name: str, target: TargetSpec) -> None:
    """Compares a matrix that the module shares with its target. A fine-tune may have left a stale copy of it."""
    original = read_weights(target.name, prefix=original_name).get(original_name)
    if original is None:  # the target's output matrix is tied to its embeddings
        return
    chunks = zip(tensor.split(ROWS_PER_CHUNK), original.split(ROWS_PER_CHUNK), strict=False)
    if tensor.shape != original.shape or not all(same_rows(ours.float(), theirs.float()) for ours, theirs in chunks):
        logging.getLogger(__name__).warning(
            f"In {target.name}, {name} is not a copy of {original_name}. The MTP module drafts with the second, so "
            "fewer drafts may be accepted. To adapt the module to it, run `fit` with head.native."
        )


def _fill(head: Head, stored: dict[str, Tensor], prefix: str) -> None:
    """Moves the checkpoint's tensors out of `stored` and into the head, so that no weight is held twice."""
    weights = _weights(head)
    parts = {name: _checkpoint_parts(name, tensor, prefix) for name, tensor in weights.items()}
    needed = {stored_name: part for group in parts.values() for stored_name, part in group.items()}
    faults = tensor_mismatches(stored, needed)
    require(
        not faults,
        f"The MTP module of {head.target.name} does not match its config: "
        f"{'; '.join(faults[:MAX_FAULTS_IN_MESSAGE])}. Download the checkpoint again.",
    )
    loaded = {"d2t": head.d2t}
    for name, tensor in weights.items():
        loaded[name] = torch.cat([stored.pop(stored_name) for stored_name in parts[name]]).view_as(tensor)
    head.load_state_dict(loaded, assign=True)


def _copy_checkpoint(model: str, folder: Path, new_tensors: dict[str, Tensor]) -> None:
    """Copies a checkpoint with some tensors replaced. Shards that hold none of them are linked, not copied."""
    source = Path(model) if Path(model).is_dir() else Path(snapshot_download(model))
    for path in source.iterdir():
        if not path.is_file() or path.name == "README.md":
            continue
        if path.suffix != ".safetensors":
            shutil.copyfile(path, folder / path.name)
            continue
        shard = load_file(path)
        replaced = {name: new_tensors[name] for name in shard if name in new_tensors}
        if replaced:
            save_file(shard | replaced, folder / path.name, {"format": "pt"})
        else:
            _link(path.resolve(), folder / path.name)


def _link(path: Path, link: Path) -> None:
    try:
        link.hardlink_to(path)
    except OSError:  # the two are on different disks
        link.symlink_to(path)


def _checkpoint_parts(name: str, tensor: Tensor, prefix: str) -> dict[str, Tensor]:
    """Splits one of the head's tensors into those that the checkpoint holds, in the order of its rows."""
    name = prefix + ("shared_head.norm.weight" if name == "norm.weight" else name.removeprefix("layer.stock."))
    stem, _, last = name.rpartition(".")
    if last not in EXPERTS:
        return {name: tensor}
    projections = EXPERTS[last]
    parts = {}
    for index, expert in enumerate(tensor):
        for projection, part in zip(projections, expert.chunk(len(projections)), strict=True):
            parts[f"{stem}.{index}.{projection}.weight"] = part
    return parts


def _dequantise(tensors: Mapping[str, Tensor], target: TargetSpec) -> dict[str, Tensor]:
    """Converts FP8 weights to bfloat16. One without its scales is left out, and so is reported as missing."""
    dequantised = {}
    for name, tensor in tensors.items():
        scales = tensors.get(name + SCALE_SUFFIX)
        if scales is not None:
            dequantised[name] = (tensor.float() * _expand_scales(scales, tensor, target)).bfloat16()
        elif tensor.itemsize > 1 and not name.endswith(SCALE_SUFFIX):
            dequantised[name] = tensor
    return dequantised


def _quantise(weight: Tensor, dtype: torch.dtype, target: TargetSpec) -> tuple[Tensor, Tensor]:
    """Returns the FP8 weight and its scales. A block's scale is its max magnitude over the dtype's max value."""
    block_max = F.max_pool2d(weight.float().abs()[None], _block_size(target), ceil_mode=True)[0]
    scales = block_max.clamp(min=MIN_BLOCK_MAGNITUDE) / torch.finfo(dtype).max
    return (weight.float() / _expand_scales(scales, weight, target)).to(dtype), scales


def _expand_scales(scales: Tensor, weight: Tensor, target: TargetSpec) -> Tensor:
    """Repeats each block's scale, so that there is one for every element of the weight."""
    rows, columns = _block_size(target)
    expanded = scales.repeat_interleave(rows, dim=0).repeat_interleave(columns, dim=1)
    return expanded[: len(weight), : weight.shape[1]]


def _block_size(target: TargetSpec) -> tuple[int, int]:
    quantisation = (target.native_mtp or {}).get("quantization_config") or {}
    rows, columns = quantisation.get("weight_block_size") or DEFAULT_BLOCK_SIZE
    return rows, columns
