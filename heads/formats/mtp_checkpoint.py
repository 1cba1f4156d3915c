"""Reads and writes the MTP module inside a target's checkpoint."""

import copy
import logging
import shutil
from collections.abc import Container, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor

from heads.base import Head
from heads.embeddings import ROWS_PER_CHUNK, same_rows
from heads.models.mtp import MTPConfig
from heads.mtp_families import family_of
from heads.quantization.schemes import SchemeMap, find_settings, read_schemes
from heads.quantization.tensors import StoredMatrix, sort_tensors
from heads.spec import TargetSpec
from heads.weights import describe_faults, is_quantized, map_weights, read_weights, tensor_mismatches
from spec_common.errors import InputError, require

# A checkpoint in DeepSeek-V3's layout repeats these two of the target's tensors inside the module.
COPIES = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}
# We keep all experts in one tensor. Most checkpoints have these projections for each expert.
EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
SCALE_SUFFIX = "_scale_inv"  # added to an FP8 weight's name, it names the weight's scales
MIN_BLOCK_MAGNITUDE = 1e-12  # keeps a block of zeros from having a scale of zero


def ships_module(target: TargetSpec) -> bool:
    """Tells whether the target's checkpoint holds an MTP module that we can run. Fine-tunes often drop it."""
    if target.native_mtp is None:
        return False
    return bool(map_weights(target.name, prefix=_module_prefix(target), revision=target.pinned_commit))


def load_released(head: Head) -> None:
    """Loads the weights, if any, that were released with the target."""
    if isinstance(head.config, MTPConfig) and head.config.native:
        _load_module(head)


def _load_module(head: Head) -> None:
    """Fills an MTP head from the target's own module, in the checkpoint's precision."""
    target = head.target
    prefix = _module_prefix(target)
    stored = read_weights(target.name, prefix=prefix, revision=target.pinned_commit)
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
    _fill(head, stored)


def save_checkpoint(head: Head, folder: Path) -> Head:
    """Writes the target's checkpoint with `head` as its MTP module. Returns the head as the stored dtypes round it."""
    target = head.target
    prefix = _module_prefix(target)
    old_tensors = read_weights(target.name, prefix=prefix, revision=target.pinned_commit)
    old_matrices = _block_fp8_matrices(old_tensors, target)
    new_tensors = {}
    for name, tensor in _weights(head).items():
        for stored_name, part in _checkpoint_parts(name, tensor, target, old_tensors).items():
            if stored_name in old_matrices:
                quantised, scales = _quantise(part, old_matrices[stored_name])
                new_tensors[stored_name] = quantised
                new_tensors[stored_name + SCALE_SUFFIX] = scales
            else:
                new_tensors[stored_name] = part.to(old_tensors[stored_name].dtype, copy=True)
    _copy_checkpoint(target, folder, new_tensors)

    rounded = copy.deepcopy(head)
    _fill(rounded, _dequantise(new_tensors, target))
    return rounded


def _module_prefix(target: TargetSpec) -> str:
    return family_of(target).layout.prefix.format(layers=target.num_layers)


def _weights(head: Head) -> dict[str, Tensor]:
    """Returns the head's tensors that the checkpoint holds, which is all but the vocabulary map."""
    return {name: tensor for name, tensor in head.state_dict().items() if name != "d2t"}


def _warn_if_not_a_copy(name: str, tensor: Tensor, original_name: str, target: TargetSpec) -> None:
    """Compares a matrix that the module shares with its target. A fine-tune may have left a stale copy of it."""
    original = read_weights(target.name, prefix=original_name, revision=target.pinned_commit).get(original_name)
    if original is None:  # the target's output matrix is tied to its embeddings
        return
    chunks = zip(tensor.split(ROWS_PER_CHUNK), original.split(ROWS_PER_CHUNK), strict=False)
    if tensor.shape != original.shape or not all(same_rows(ours.float(), theirs.float()) for ours, theirs in chunks):
        logging.getLogger(__name__).warning(
            f"In {target.name}, {name} is not a copy of {original_name}. The MTP module drafts with the second, so "
            "fewer drafts may be accepted. To adapt the module to it, run `fit` with head.native."
        )


def _fill(head: Head, stored: dict[str, Tensor]) -> None:
    """Moves the checkpoint's tensors out of `stored` and into the head, so that no weight is held twice."""
    weights = _weights(head)
    parts = {name: _checkpoint_parts(name, tensor, head.target, stored) for name, tensor in weights.items()}
    needed = {stored_name: part for group in parts.values() for stored_name, part in group.items()}
    faults = tensor_mismatches(stored, needed)
    require(
        not faults,
        f"The MTP module of {head.target.name} does not match its config: "
        f"{describe_faults(faults)}. Download the checkpoint again.",
    )
    loaded = {"d2t": head.d2t}
    for name, tensor in weights.items():
        loaded[name] = torch.cat([stored.pop(stored_name) for stored_name in parts[name]]).view_as(tensor)
    head.load_state_dict(loaded, assign=True)


def _copy_checkpoint(target: TargetSpec, folder: Path, new_tensors: dict[str, Tensor]) -> None:
    """Copies a checkpoint with some tensors replaced. Shards that hold none of them are linked, not copied."""
    source = Path(target.name)
    if not source.is_dir():
        source = Path(snapshot_download(target.name, revision=target.pinned_commit))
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


def _stored_name(name: str, target: TargetSpec) -> str:
    for ours, theirs in family_of(target).layout.names.items():
        if name.startswith(ours):
            return _module_prefix(target) + theirs + name.removeprefix(ours)
    return _module_prefix(target) + name


def _checkpoint_parts(name: str, tensor: Tensor, target: TargetSpec, stored: Container[str]) -> dict[str, Tensor]:
    """Splits one of the head's tensors into those that the checkpoint holds, in the order of its rows."""
    name = _stored_name(name, target)
    stem, _, last = name.rpartition(".")
    if last not in EXPERTS or name in stored:  # Some of Qwen's checkpoints stack the experts as we do.
        return {name: tensor}
    projections = EXPERTS[last]
    parts = {}
    for index, expert in enumerate(tensor):
        for projection, part in zip(projections, expert.chunk(len(projections)), strict=True):
            parts[f"{stem}.{index}.{projection}.weight"] = part
    return parts


def _dequantise(tensors: Mapping[str, Tensor], target: TargetSpec) -> dict[str, Tensor]:
    """Converts quantised weights to bfloat16. One without its scales is left out, and so is reported as missing."""
    if not any(map(is_quantized, tensors.values())):  # Many quantised targets have a module that is not.
        return dict(tensors)
    stored = sort_tensors(target.name, tensors, _schemes(target))
    plain = {name: tensor for name, tensor in stored.plain.items() if not is_quantized(tensor)}
    return plain | {name: matrix.read().dequantize(torch.bfloat16) for name, matrix in stored.matrices.items()}


def _schemes(target: TargetSpec) -> SchemeMap:
    stated = (target.native_mtp or {}).get("quantization_config")
    settings = find_settings(target.name, target.pinned_commit, stated) or {"quant_method": "fp8"}
    schemes = read_schemes(target.name, settings)
    if schemes is None:
        raise InputError(
            f"The MTP module of {target.name} is quantised with {settings.get('quant_method')}, in a way that we do "
            "not read. Use the unquantised model, or train a head from scratch."
        )
    return schemes


def _block_fp8_matrices(tensors: Mapping[str, Tensor], target: TargetSpec) -> dict[str, StoredMatrix]:
    """Returns the module's quantised matrices, and refuses any that `_quantise` cannot write again."""
    if not any(map(is_quantized, tensors.values())):
        return {}
    matrices = sort_tensors(target.name, tensors, _schemes(target)).matrices
    for name, matrix in matrices.items():
        require(
            name + SCALE_SUFFIX in tensors and matrix.scheme.name == "block FP8",
            f"The MTP module of {target.name} is stored in {matrix.scheme.name}, and we write only plain weights "
            "and DeepSeek's block FP8. Serve the head from its own folder, or train it on another checkpoint.",
        )
    return matrices


def _quantise(weight: Tensor, old: StoredMatrix) -> tuple[Tensor, Tensor]:
    """Returns the FP8 weight and its scales. A block's scale is its max magnitude over the dtype's max value."""
    rows, columns = old.scheme.block
    assert columns is not None
    dtype = old.parts["values"].dtype
    block_max = F.max_pool2d(weight.float().abs()[None], (rows, columns), ceil_mode=True)[0]
    limit = torch.finfo(dtype).max
    scales = (block_max.clamp(min=MIN_BLOCK_MAGNITUDE) / limit).to(old.parts["scales"].dtype)
    each = scales.repeat_interleave(rows, dim=0).repeat_interleave(columns, dim=1)[: len(weight), : weight.shape[1]]
    # A scale that was rounded down could take a weight past the limit.
    return (weight.float() / each).clamp(-limit, limit).to(dtype), scales
