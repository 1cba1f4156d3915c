"""The place of an MTP module in a checkpoint of DeepSeek-V3's layout."""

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
from heads.embeddings import ROWS_AT_ONCE, same_rows
from heads.spec import TargetSpec
from heads.weights import read_weights, tensor_faults
from spec_common.errors import require

# The checkpoint repeats these two of the target's beside the module.
COPIES = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}
# A tensor of all experts here, and its parts in the checkpoint, where each expert has its own.
EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def load_module(head: Head) -> None:
    """Fills an MTP head from the layer after the target's last, in the checkpoint's precision."""
    target = head.target
    prefix = f"model.layers.{target.num_layers}."
    found = read_weights(target.name, prefix=prefix)
    require(
        found,
        f"The checkpoint of {target.name} has no tensors under {prefix[:-1]}, where its MTP module should be. "
        "Fine-tunes and conversions often drop it: use the original model, or train a head from nothing.",
    )
    for name, original in COPIES.items():
        if prefix + name in found:
            _compare_copy(prefix + name, found[prefix + name], original, target)
    found = _dequantised({name: found[name] for name in found if name.removeprefix(prefix) not in COPIES}, target)
    _fill(head, found, prefix)


def _compare_copy(name: str, tensor: Tensor, original_name: str, target: TargetSpec) -> None:
    """The module shares these matrices by design. A fine-tune of the target may have left its copies behind."""
    original = read_weights(target.name, prefix=original_name).get(original_name)
    if original is None:  # the target's output matrix is tied to its embeddings
        return
    pairs = zip(tensor.split(ROWS_AT_ONCE), original.split(ROWS_AT_ONCE), strict=False)
    if tensor.shape != original.shape or not all(same_rows(ours.float(), theirs.float()) for ours, theirs in pairs):
        logging.getLogger(__name__).warning(
            f"In {target.name}, {name} is not a copy of {original_name}. The MTP module drafts with the second, so "
            "fewer drafts may be accepted. `fit` with head.native adapts the module to it."
        )


def _fill(head: Head, found: dict[str, Tensor], prefix: str) -> None:
    target, tensors = head.target, {name: tensor for name, tensor in head.state_dict().items() if name != "d2t"}
    parts = {name: _parts(name, tensor, prefix) for name, tensor in tensors.items()}
    faults = tensor_faults(found, {name: part for group in parts.values() for name, part in group.items()})
    require(
        not faults,
        f"The MTP module of {target.name} does not match its config: {'; '.join(faults[:5])}. Fetch it again, whole.",
    )
    loaded = {name: torch.cat([found.pop(key) for key in parts[name]]).view_as(tensors[name]) for name in tensors}
    head.load_state_dict({**loaded, "d2t": head.d2t}, assign=True)


def save_checkpoint(head: Head, folder: Path) -> Head:
    """Writes the target's checkpoint with `head` for its module, and gives the head as the stored types round it.

    Shards without a part of the module are linked, not copied.
    """
    target = head.target
    prefix, source = f"model.layers.{target.num_layers}.", Path(target.name)
    source = source if source.is_dir() else Path(snapshot_download(target.name))
    tensors = {name: tensor.clone() for name, tensor in head.state_dict().items()}
    parts = {k: part for name in tensors if name != "d2t" for k, part in _parts(name, tensors[name], prefix).items()}
    old = read_weights(target.name, prefix=prefix)
    new = {name: part.to(old[name].dtype, copy=True) for name, part in parts.items()}
    for name in (name for name in parts if f"{name}_scale_inv" in old):
        new[name], new[f"{name}_scale_inv"] = _quantised(parts[name], old[name].dtype, target)

    for path in (path for path in source.iterdir() if path.is_file() and path.name != "README.md"):
        if path.suffix != ".safetensors":
            shutil.copyfile(path, folder / path.name)
        elif changed := new.keys() & (shard := load_file(path)).keys():
            save_file(shard | {name: new[name] for name in changed}, folder / path.name, {"format": "pt"})
        else:
            _link(path.resolve(), folder / path.name)
    stored = copy.deepcopy(head)
    _fill(stored, _dequantised(new, target), prefix)
    return stored


def _link(path: Path, link: Path) -> None:
    try:
        link.hardlink_to(path)
    except OSError:  # another disk
        link.symlink_to(path)


def _parts(name: str, tensor: Tensor, prefix: str) -> dict[str, Tensor]:
    """One of the head's tensors as the checkpoint holds it, in the order of its rows."""
    name = prefix + ("shared_head.norm.weight" if name == "norm.weight" else name.removeprefix("layer.stock."))
    stem, _, last = name.rpartition(".")
    if last not in EXPERTS:
        return {name: tensor}
    return {
        f"{stem}.{number}.{projection}.weight": part
        for number, expert in enumerate(tensor)
        for projection, part in zip(EXPERTS[last], expert.chunk(len(EXPERTS[last])), strict=True)
    }


def _dequantised(tensors: Mapping[str, Tensor], target: TargetSpec) -> dict[str, Tensor]:
    """The released weights are FP8, with a scale for each block. One without its scales counts as missing."""
    plain = {}
    for name, tensor in tensors.items():
        if (scales := tensors.get(f"{name}_scale_inv")) is not None:
            plain[name] = (tensor.float() * _for_each_weight(scales, tensor, target)).bfloat16()
        elif tensor.itemsize > 1 and not name.endswith("_scale_inv"):
            plain[name] = tensor
    return plain


def _quantised(weight: Tensor, dtype: torch.dtype, target: TargetSpec) -> tuple[Tensor, Tensor]:
    largest = F.max_pool2d(weight.float().abs()[None], _block_size(target), ceil_mode=True)[0]
    scales = largest.clamp(min=1e-12) / torch.finfo(dtype).max
    return (weight.float() / _for_each_weight(scales, weight, target)).to(dtype), scales


def _for_each_weight(scales: Tensor, weight: Tensor, target: TargetSpec) -> Tensor:
    rows, columns = _block_size(target)
    return scales.repeat_interleave(rows, dim=0).repeat_interleave(columns, dim=1)[: len(weight), : weight.shape[1]]


def _block_size(target: TargetSpec) -> tuple[int, int]:
    quantisation = (target.native_mtp or {}).get("quantization_config") or {}
    rows, columns = quantisation.get("weight_block_size") or (128, 128)
    return rows, columns
