"""Writes a head in an engine's format, and checks the result by loading it again."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from heads.base import Head
from heads.embeddings import resized
from heads.formats import language_model, llama_cpp, mtp_checkpoint
from heads.formats.convert import TargetLoader, convert_head, embedding_scale
from heads.formats.engines import GGUF, OURS, HeadSupport, support_for
from heads.formats.llama_config import write_layer_keys
from heads.formats.load import SIDECAR, SIDECAR_VERSION, load_head, weights_fingerprint
from heads.formats.mappings import FormatMapping, Settings, Tensors
from heads.formats.native import CONFIG, SavedHead
from heads.formats.windows import write_window
from heads.models.draft_model import DraftModel
from heads.registry import build_head
from heads.weights import dtype_name
from spec_common.atomic_io import write_json
from spec_common.checksums import save_tensors
from spec_common.typed_config import nested

# An export may change these options, or express them in another way. The sidecar file keeps the originals.
CONVERTED_OPTIONS = (
    *("draft_vocab_size", "own_lm_head", "bias", "keep_embeddings"),
    *("intermediate_size", "attention_heads", "head_dim", "rope_theta", "sliding_window"),
)


class ExportMismatchError(Exception):
    """Reports an export that does not load as the head that it was made from. That is a bug in Headstart."""


def write_head(saved: SavedHead, format_name: str, folder: Path, load_target: TargetLoader) -> None:
    """Writes the head into an empty folder, loads it again, and compares the two bit for bit."""
    if format_name == OURS:
        saved.save(folder)
        _check_same(saved.head, load_head(folder).head)
        return
    support = support_for(saved.head, format_name)
    if support.mapping is None:
        _write_into_checkpoint(saved.head, folder)
    elif isinstance(saved.head, DraftModel):
        write = language_model.write_gguf if format_name == GGUF else language_model.write_transformers
        _raise_if_any(_differing_tensors(*write(saved.head, folder)))
    elif format_name == GGUF:
        _write_gguf(saved.head, support, support.mapping, folder, load_target)
    else:
        _write_mapped(saved, support, support.mapping, folder, load_target)
        _check_same(saved.head, load_head(folder).head)


def drafts_more_tokens(head: Head, format_name: str) -> bool:
    """Tells whether the engine would draft from the whole vocabulary with a head that has a draft vocabulary."""
    if format_name == OURS or len(head.d2t) == head.target.vocab_size:
        return False
    if head.own_outputs():
        return isinstance(head, DraftModel)
    support = support_for(head, format_name)
    gets_own_matrix = support.mapping is not None and support.mapping.forced_options.get("own_lm_head")
    return not (support.has_draft_vocab or gets_own_matrix)


def _write_into_checkpoint(head: Head, folder: Path) -> None:
    rounded = mtp_checkpoint.save_checkpoint(head, folder)
    reloaded = build_head(head.config, replace(head.target, name=str(folder)))
    mtp_checkpoint.load_released(reloaded)
    reloaded.d2t = head.d2t
    _check_same(rounded, reloaded)


def _write_gguf(
    head: Head, support: HeadSupport, mapping: FormatMapping, folder: Path, load_target: TargetLoader
) -> None:
    """Writes the GGUF file. Headstart cannot load that as a head, so only its tensors are read back and compared."""
    converted = _convert_for(head, support, mapping, load_target)
    tensors = llama_cpp.gguf_tensors(converted, mapping)
    path = folder / mapping.weights_file
    llama_cpp.write_gguf(path, mapping.kind, llama_cpp.gguf_keys(converted, mapping), tensors)
    _raise_if_any(_differing_tensors(tensors, llama_cpp.read_gguf_tensors(path)))


def _write_mapped(
    saved: SavedHead, support: HeadSupport, mapping: FormatMapping, folder: Path, load_target: TargetLoader
) -> None:
    head = saved.head
    converted = _convert_for(head, support, mapping, load_target)
    tensors = _stored_tensors(converted, mapping)
    if "embed_tokens" in tensors:
        tensors["embed_tokens.weight"] = tensors.pop("embed_tokens")
    elif mapping.includes_embeddings:
        embeddings = load_target().get_input_embeddings().weight.to(next(head.parameters()).dtype)
        tensors["embed_tokens.weight"] = resized(embeddings, head.target.vocab_size)
    if mapping.weights_file.endswith(".safetensors"):
        save_tensors(folder / mapping.weights_file, tensors, {"format": "pt"})
    else:
        torch.save(tensors, folder / mapping.weights_file)
    write_json(folder / CONFIG, nested(_stored_settings(converted, mapping) | dict(support.config_overrides)))
    sidecar = {
        "format_version": SIDECAR_VERSION,
        **saved.metadata(),
        "options": {key: value for key, value in vars(head.config).items() if key in CONVERTED_OPTIONS},
        "weights_fingerprint": weights_fingerprint(mapping, str(folder)),
        "embedding_scale": embedding_scale(head),
        "token_ids": None if len(converted.d2t) == len(head.d2t) else head.token_ids.tolist(),
    }
    write_json(folder / SIDECAR, sidecar)


def _convert_for(head: Head, support: HeadSupport, mapping: FormatMapping, load_target: TargetLoader) -> Head:
    options = dict(mapping.forced_options)
    if len(head.d2t) == head.target.vocab_size or not support.has_draft_vocab:
        options["draft_vocab_size"] = None
        token_ids = torch.arange(head.target.vocab_size)
    else:
        options["draft_vocab_size"] = len(head.d2t)
        token_ids = head.token_ids
        if not head.own_outputs():  # no engine selects the rows of the target's matrix by itself
            options["own_lm_head"] = True
    return convert_head(head, options, token_ids, scale=1, load_target=load_target)


def _stored_tensors(head: Head, mapping: FormatMapping) -> Tensors:
    tensors = {mapping.stored_name(name): tensor.contiguous() for name, tensor in head.state_dict().items()}
    tensors.pop("embedding_scale.factor", None)
    if head.config.draft_vocab_size is None:
        del tensors["d2t"]
    else:
        tensors["t2d"] = torch.zeros(head.target.vocab_size, dtype=torch.bool).index_fill(0, head.token_ids, True)
    return tensors


def _stored_settings(head: Head, mapping: FormatMapping) -> Settings:
    dtype = dtype_name(next(head.parameters()).dtype)
    settings = mapping.base_config(head) | {"dtype": dtype, "torch_dtype": dtype}
    if mapping.layer_prefix is not None:
        settings |= {mapping.layer_prefix + key: value for key, value in write_layer_keys(head).items()}
    settings |= write_window(head, mapping)
    for key in mapping.keys:
        value = getattr(head.config, key.ours)
        if value is not None:
            settings[key.theirs] = key.to_theirs(value, head.target)
    return settings


def _check_same(head: Head, reloaded: Head) -> None:
    found_settings = _settings_of(reloaded)
    differences = [key for key, value in _settings_of(head).items() if found_settings[key] != value]
    _raise_if_any(differences + _differing_tensors(head.state_dict(), reloaded.state_dict()))


def _raise_if_any(differences: list[str]) -> None:
    if differences:
        raise ExportMismatchError(f"The export differs from the head in {', '.join(differences)}.")


def _settings_of(head: Head) -> dict[str, Any]:
    return {**asdict(head.config), "rope": head.target.rope, "norm_eps": head.target.norm_eps}


def _differing_tensors(expected: Tensors, found: Tensors) -> list[str]:
    """Returns the names that only one side has, or whose bits differ. Comparing bits makes a NaN equal itself."""
    differing = sorted(expected.keys() ^ found.keys())
    for name in expected:
        if name in found and not _bytes_of(expected[name]).equal(_bytes_of(found[name])):
            differing.append(name)
    return differing


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().view(torch.uint8)
