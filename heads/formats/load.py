"""Loads a head in any supported format. Only JSON and tensors are read: no code that came with the head runs."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_type_hints

import torch
from torch import Tensor

from heads.base import MAX_PADDING, Head
from heads.embeddings import check_table
from heads.formats import import_only, mappings
from heads.formats.config_keys import check_keys, check_types
from heads.formats.convert import convert_head
from heads.formats.llama_config import read_layer_keys
from heads.formats.mappings import FormatMapping, Key, Settings, Tensors, apply_renames
from heads.formats.native import (
    WEIGHTS,
    SavedHead,
    check_version,
    head_from_tensors,
    locate,
    read_checksummed,
    read_config,
    report_malformed,
)
from heads.formats.windows import read_window
from heads.registry import HEADS
from heads.spec import TargetSpec
from heads.weights import find_file, hash_weights, read_weights, weight_files
from spec_common.errors import InputError, require
from spec_common.typed_config import flatten, nested, typed

# This file sits beside an export, and holds what the engine's format has no place for. Engines do not read it.
SIDECAR = "headstart.json"
SIDECAR_VERSION = 1
SPECULATORS = {
    "eagle3": mappings.SPECULATORS_EAGLE3,
    "dflash": mappings.SPECULATORS_DFLASH,
    "dspark": mappings.SPECULATORS_DSPARK,
}
# These read transformers' `hidden_states`, whose last entry is normalised, as our last tap is.
READS_FINAL_STATE = (mappings.DFLASH, mappings.DFLASH2, import_only.EAGLE3_FINAL_STATE)
TARGET_KEYS = ("speculators_config.verifier.name_or_path", "base_model_name_or_path", "target_model_name_or_path")
EMBEDDINGS = ("embed_tokens.weight", "input_embed_fn.weight")  # the second is Hydra's
# The authors' code does not draft with these: they serve training, are never called, or are computed from the config.
UNUSED_TENSORS = r"verifier_(lm_head|norm)\.weight|prefix_embeding_layer\.embed_tokens\.weight|.*\.inv_freq"
# A published head names no tree, so it gets this one, within what it can draft.
DEFAULT_TREE_DEPTH = 6
MAX_TREE_DEPTH = 15
DEFAULT_TREE_TOP_K = 8
DEFAULT_TREE_TOKENS = 47


class OtherTarget(InputError):
    """Reports that the head was made for another model."""


def load_head(name: str | Path, target: TargetSpec | None = None) -> SavedHead:
    """Loads a head from a folder or the Hub, and checks it against `target`.

    Only our own heads and exports can be loaded without a target.
    """
    location = locate(name)
    config = read_config(location)
    with report_malformed(name):
        saved = SavedHead.load(location) if "format_version" in config else _import_head(location, config, target)
    if target:
        check_same_target(saved.head.target, target, str(name))
    return saved


def is_head(name: str, config: Any) -> bool:
    """Tells a head from a language model. An EAGLE-1 head has the config of a model with one layer."""
    if "model_type" not in config or _detect_mapping(config):
        return True
    return config.get("num_hidden_layers") == 1 and any(key.endswith("fc.weight") for key in read_weights(name))


def named_target(config: dict[str, Any]) -> str | None:
    """Returns the target that a published head's config names, if any."""
    settings = dict(flatten(config))
    return next((settings[key] for key in TARGET_KEYS if settings.get(key)), None)


def check_same_target(trained: TargetSpec, target: TargetSpec, head_name: str) -> None:
    """Refuses a target whose sizes or vocabulary differ from those of the one that the head was trained on."""
    differences = [
        f"{field} {getattr(trained, field)} against {getattr(target, field)}"
        for field in ("hidden_size", "num_layers")
        if getattr(trained, field) != getattr(target, field)
    ]
    if trained.tokenizer_hash != target.tokenizer_hash or abs(trained.vocab_size - target.vocab_size) > MAX_PADDING:
        differences.append("another vocabulary")
    if differences:
        raise OtherTarget(
            f"The head {head_name} was made for {trained.name}, not for {target.name} ({', '.join(differences)}). "
            "Use that model, or train a head for this one with `headstart fit --target.model`.",
        )


def weights_fingerprint(mapping: FormatMapping, location: str) -> str:
    """Returns a hash that tells an export's weights from later ones. A change of dtype alone does not change it."""
    return hash_weights(weight_files(location, _weight_filenames(mapping)), sample=True)


def weights_sha256(name: str | Path) -> str:
    """Returns the SHA-256 of the file of weights of a head in any format, or of its shards one after another."""
    location = locate(name)
    config = read_config(location)
    is_native = "format_version" in config
    filenames = [WEIGHTS] if is_native else _weight_filenames(_detect_mapping(config) or mappings.EAGLE)
    digest = hashlib.sha256()
    for path in sorted(weight_files(location, filenames)):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _detect_mapping(config: dict[str, Any]) -> FormatMapping | None:
    """Returns the format that a config's keys identify, if they identify one."""
    architectures = " ".join(config.get("architectures") or ()).lower()
    if "speculators_model_type" in config:
        method = config["speculators_model_type"]
        require(method in SPECULATORS, f"A speculators head of the type {method} is not supported. Choose another.")
        return SPECULATORS[method]
    if "hydra_num_heads" in config:
        return mappings.HYDRA_PREFIX if config.get("hydra_head_arch") == "prefix-mlp" else mappings.HYDRA
    if "medusa_num_layers" in config:
        return mappings.MEDUSA
    if config.get("model_type") == "medusa":
        return mappings.VLLM_MEDUSA
    if mapping := import_only.detect(config, architectures):
        return mapping
    if "dflash2" in architectures or "selector_rank" in (config.get("dflash_config") or ()):
        return mappings.DFLASH2
    if "dflash_config" in config or "dflash" in architectures:
        return mappings.DFLASH
    if "draft_vocab_size" in config or "eagle3" in architectures:
        return mappings.EAGLE3
    return mappings.EAGLE if "eagle" in architectures else None


def _import_head(location: str, config: dict[str, Any], target: TargetSpec | None) -> SavedHead:
    """Loads a head that is in another engine's format: a published one, or one of our exports."""
    mapping = _detect_mapping(config)
    if mapping is None:
        require(
            config.get("num_hidden_layers") == 1,  # an EAGLE-1 head has no other mark
            f"{location} is not a draft head in a format that we know. Give the head/ folder of a `fit` run.",
        )
        mapping = mappings.EAGLE
    sidecar_path = find_file(location, SIDECAR)
    sidecar = json.loads(sidecar_path.read_bytes()) if sidecar_path else None
    if sidecar:
        check_version(sidecar["format_version"], SIDECAR_VERSION, location)
        target = typed(sidecar["target"], TargetSpec, f"The target in {SIDECAR}")
    elif target is None:
        raise InputError(f"The head in {location} does not say which model it is for. Name it with --model.")
    else:
        target = replace(target, name=named_target(config) or "another model")

    settings = dict(flatten(config))
    check_types(mapping, settings)
    with _report_unsupported(location):
        check_keys(mapping, settings)
        window = read_window(mapping, settings, target)
        spec = _read_spec(mapping, nested(settings), target)
        require(not find_file(location, "mask_embedding.pt"), "it has a trained embedding for its mask")
    tensors = _read_tensors(mapping, location, is_ours=bool(sidecar))
    with _report_unsupported(location):
        embeddings = _pop_embeddings(tensors, spec)
        options = _head_options(mapping, settings, tensors, target) | window
        require(
            embeddings is not None or not settings.get("embed_requires_grad"),
            "its embed_requires_grad says that it trained its own embeddings, but it has no embed_tokens.weight",
        )
    if sidecar and mapping.kind == "eagle3":  # our exports always have the matrix, unless they are damaged
        options["own_lm_head"] = True
    head = _build_imported(mapping, options, spec, tensors, location)

    head.own_embeddings = embeddings
    if not sidecar:
        saved = SavedHead(head, None, _default_tree(head))
    elif _weights_were_edited(mapping, location, sidecar):
        # Undoing the export would drop tensors that are no longer copies, and its measurements no longer hold.
        saved = SavedHead.from_metadata(head, sidecar | {"training": None})
    else:
        saved = _undo_export(head, sidecar)
    if saved.head.embed_tokens is None:
        saved.head.own_embeddings = embeddings
    return saved


@contextmanager
def _report_unsupported(location: str) -> Iterator[None]:
    """Completes the message of an `InputError` that holds only a clause about the head, such as "its rope is X"."""
    try:
        yield
    except InputError as error:
        cause = str(error).rstrip(".")
        raise InputError(f"The head in {location} is not supported: {cause}. Choose another, or train one.") from error


def _default_tree(head: Head) -> dict[str, int]:
    return {
        "depth": min(head.config.max_depth or DEFAULT_TREE_DEPTH, MAX_TREE_DEPTH),
        "top_k": min(DEFAULT_TREE_TOP_K, len(head.d2t)),
        "tokens": DEFAULT_TREE_TOKENS,
    }


def _weights_were_edited(mapping: FormatMapping, location: str, sidecar: dict[str, Any]) -> bool:
    exported = sidecar.get("weights_fingerprint")  # the first release stored none
    return exported is not None and exported != weights_fingerprint(mapping, location)


def _weight_filenames(mapping: FormatMapping) -> list[str]:
    return [mapping.weights_file, str(Path(mapping.weights_file).with_suffix(".safetensors")), "pytorch_model.bin"]


def _read_tensors(mapping: FormatMapping, location: str, is_ours: bool) -> Tensors:
    read = read_checksummed if is_ours else read_weights
    tensors: Tensors = {}
    for stored_name, tensor in read(location, _weight_filenames(mapping)).items():
        name = apply_renames(stored_name.removeprefix("model."), mapping.aliases)
        require(
            name not in tensors or torch.equal(tensors[name], tensor),
            f"The weights in {location} hold two different tensors for {name}. Remove the one that is not the head's.",
        )
        if not re.fullmatch(UNUSED_TENSORS, name):
            tensors[name] = tensor
    return tensors


def _pop_embeddings(tensors: Tensors, spec: TargetSpec) -> Tensor | None:
    """Removes the head's embedding table from `tensors`. A second one stays, and is refused as unknown."""
    for name in EMBEDDINGS:
        if name in tensors:
            check_table(name, tensors[name], spec)
            return tensors.pop(name)
    return None


def _explicit_options(mapping: FormatMapping, settings: Settings, target: TargetSpec) -> dict[str, Any]:
    """Returns the options that the config gives. If it has several keys for one option, they must agree."""
    hints = get_type_hints(HEADS[mapping.kind][0])
    options: dict[str, Any] = {}
    first_keys: dict[str, str] = {}
    for key in mapping.keys:
        if settings.get(key.theirs) is None:
            continue
        value = typed(settings[key.theirs], hints[key.ours], f"its {key.theirs}")
        if key.ours not in options:
            options[key.ours] = key.to_ours(value, target)
            first_keys[key.ours] = key.theirs
        elif key.ours != "taps":
            require(value == options[key.ours], f"its {first_keys[key.ours]} and {key.theirs} differ")
        elif options["taps"]:
            _warn_if_taps_disagree(first_keys["taps"], options["taps"], key, value, target)
    return options


def _warn_if_taps_disagree(first_key: str, taps: list[int], key: Key, layer_ids: list[int], target: TargetSpec) -> None:
    expected = key.to_theirs(taps, target)
    if layer_ids == expected:
        return
    advice = "should be the same for this target" if expected == taps else "should each be one less"
    logging.getLogger(__name__).warning(
        f"In this head's config, {first_key} is {taps} and {key.theirs} is {layer_ids}, which {advice}. "
        "Headstart and vLLM read the first, and SGLang the second. "
        "`headstart doctor` tells which taps are right."
    )


def _head_options(mapping: FormatMapping, settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    explicit = _explicit_options(mapping, settings, target)
    options: dict[str, Any] = {"draft_vocab_size": None} | mapping.infer_options(settings, tensors, target) | explicit
    require(
        mapping in READS_FINAL_STATE or target.num_layers not in options.get("taps", ()),
        f"its taps {options.get('taps')} include the last layer's output before the norm, which we do not keep",
    )
    if mapping.kind == "dflash":
        require("mask_token_id" in options, "it has no mask_token_id")
    if mapping is mappings.DFLASH2:
        missing = [name for name in mappings.DFLASH2_OPTIONS if name not in options]
        require(not missing, f"it is a DFlash 2 head without {' or '.join(missing)} in its dflash_config")
    return options


def _read_spec(mapping: FormatMapping, config: dict[str, Any], target: TargetSpec) -> TargetSpec:
    """Returns `target` with the sizes that the head's config gives."""
    if mapping.layer_prefix is None:
        sizes = {key: config[key] for key in ("hidden_size", "vocab_size") if key in config}
        return replace(target, **sizes)
    layer_keys = config[mapping.layer_prefix.removesuffix(".")] if mapping.layer_prefix else config
    spec = read_layer_keys(layer_keys, target)
    require(config.get("target_hidden_size") in (None, spec.hidden_size), "its hidden size is not its target's")
    return replace(spec, num_layers=config.get("num_target_layers") or target.num_layers)


def _build_imported(
    mapping: FormatMapping, options: dict[str, Any], spec: TargetSpec, tensors: Tensors, location: str
) -> Head:
    config_class = HEADS[mapping.kind][0]
    field_names = {field.name for field in fields(config_class)}
    config = config_class(**{name: value for name, value in options.items() if name in field_names})
    is_in_draft_vocab = tensors.pop("t2d", None)  # [V] bool
    if (config.draft_vocab_size or spec.vocab_size) >= spec.vocab_size:
        offsets = tensors.get("d2t")
        require(
            offsets is None or not offsets.any(),
            f"In {location}, d2t maps a draft vocabulary, but draft_vocab_size gives none. Set it to d2t's length.",
        )
        tensors["d2t"] = torch.zeros(spec.vocab_size, dtype=torch.int64)
        is_in_draft_vocab = None
    if mapping.kind in ("eagle", "hydra"):
        tensors.setdefault("embedding_scale.factor", torch.ones(()))
    head = head_from_tensors(config, spec, tensors, location, mapping.stored_name)
    require(
        is_in_draft_vocab is None or is_in_draft_vocab.nonzero()[:, 0].tolist() == head.token_ids.tolist(),
        f"In {location}, d2t and t2d name different draft vocabularies. d2t must hold offsets: id = i + d2t[i].",
    )
    return head


def _undo_export(head: Head, sidecar: dict[str, Any]) -> SavedHead:
    """Returns the head as it was before its export."""
    token_ids = head.token_ids if sidecar["token_ids"] is None else torch.tensor(sidecar["token_ids"])
    head = convert_head(head, sidecar["options"], token_ids, sidecar["embedding_scale"])
    checked = head_from_tensors(head.config, head.target, head.state_dict(), SIDECAR)
    return SavedHead.from_metadata(checked, sidecar)
