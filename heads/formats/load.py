"""Loads a head in whatever layout it has. Nothing but JSON and tensors is read: no code that came with it runs."""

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
from heads.formats import mappings
from heads.formats.config_keys import check_keys, check_types
from heads.formats.convert import refit
from heads.formats.llama_config import read_layer_keys
from heads.formats.mappings import FormatMapping, Settings, Tensors, renamed
from heads.formats.native import SavedHead, check_version, explained, filled_head, locate, read_checked, read_config
from heads.registry import HEADS
from heads.spec import TargetSpec
from heads.weights import find_file, hash_weights, read_weights, weight_files
from spec_common.errors import InputError, require
from spec_common.typed_config import flatten, nested, typed

# Beside an export: what we know of the head, and its layout has no place for. Engines do not read it.
NOTES, NOTES_VERSION = "headstart.json", 1
SPECULATORS = {
    "eagle3": mappings.SPECULATORS_EAGLE3,
    "dflash": mappings.SPECULATORS_DFLASH,
    "dspark": mappings.SPECULATORS_DSPARK,
}
EMBEDDINGS = ("embed_tokens.weight", "input_embed_fn.weight")  # the second is Hydra's
# The authors' code does not draft with these: they serve training, are never called, or are computed from the config.
UNUSED = r"verifier_(lm_head|norm)\.weight|prefix_embeding_layer\.embed_tokens\.weight|.*\.inv_freq"


class OtherTarget(InputError):
    """The head was made for another model."""


def load_head(name: str | Path, target: TargetSpec | None = None) -> SavedHead:
    """From a folder or the Hub, and checked against `target`. Only our own heads and exports can do without one."""
    place = locate(name)
    config = read_config(place)
    with explained(name):
        saved = SavedHead.load(place) if "format_version" in config else _imported(place, config, target)
    if target:
        check_same_target(saved.head.target, target, str(name))
    return saved


def is_head(name: str, config: Any) -> bool:
    """Or else a model. An EAGLE-1 head has the config of a model with one layer."""
    if "model_type" not in config or _marked_contract(config):
        return True
    return config.get("num_hidden_layers") == 1 and any(key.endswith("fc.weight") for key in read_weights(name))


def named_target(config: dict[str, Any]) -> str | None:
    """The model that a published head says that it is for."""
    settings = dict(flatten(config))
    return settings.get("speculators_config.verifier.name_or_path") or settings.get("base_model_name_or_path")


def check_same_target(trained: TargetSpec, target: TargetSpec, head_name: str) -> None:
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
            "Use that model, or train a head for this one with `python -m trainer fit --target.model`.",
        )


def _marked_contract(config: dict[str, Any]) -> FormatMapping | None:
    architectures = " ".join(config.get("architectures") or ()).lower()
    if "speculators_model_type" in config:
        method = config["speculators_model_type"]
        require(method in SPECULATORS, f"A speculators head of the type {method} cannot run here. Choose another.")
        return SPECULATORS[method]
    if "hydra_num_heads" in config:
        return mappings.HYDRA_PREFIX if config.get("hydra_head_arch") == "prefix-mlp" else mappings.HYDRA
    if "medusa_num_layers" in config:
        return mappings.MEDUSA
    if config.get("model_type") == "medusa":
        return mappings.VLLM_MEDUSA
    if "dflash_config" in config or "dflash" in architectures or "dspark" in architectures:
        return mappings.DFLASH
    if "draft_vocab_size" in config or "eagle3" in architectures:
        return mappings.EAGLE3
    return mappings.EAGLE if "eagle" in architectures else None


def _imported(place: str, config: dict[str, Any], target: TargetSpec | None) -> SavedHead:
    contract, settings = _marked_contract(config), dict(flatten(config))
    if contract is None:
        is_eagle = config.get("num_hidden_layers") == 1
        require(is_eagle, f"{place} is no draft head in a layout that we know. Name the head/ folder of a `fit` run.")
        contract = mappings.EAGLE
    notes = json.loads(path.read_bytes()) if (path := find_file(place, NOTES)) else None
    if notes:
        check_version(notes["format_version"], NOTES_VERSION, place)
        target = typed(notes["target"], TargetSpec, f"The target in {NOTES}")
    elif target is None:
        raise InputError(f"The head in {place} does not say which model it is for. Name it with --model.")
    else:
        target = replace(target, name=named_target(config) or "another model")

    check_types(contract, settings)
    with _refusing(place):
        check_keys(contract, settings, target)
        spec = _spec(contract, nested(settings), target)
        require(not find_file(place, "mask_embedding.pt"), "it has a trained embedding for its mask")
    tensors = _read_tensors(contract, place, is_ours=bool(notes))
    with _refusing(place):
        embeddings = _take_embeddings(tensors, spec)
        options = _options(contract, settings, tensors, target)
    head = _filled(contract, options, spec, tensors, place)
    if notes and _were_changed(contract, place, notes):
        # Undoing the export would drop tensors that are no longer copies, and its measurements no longer hold.
        saved = SavedHead.described(head, notes | {"training": None})
    elif notes:
        saved = _restored(head, notes)
    else:
        # It names no tree, so it gets the default one.
        depth = min(head.config.max_depth or 6, 15)
        saved = SavedHead(head, None, {"depth": depth, "top_k": min(8, len(head.d2t)), "tokens": 47})
    saved.head.own_embeddings = embeddings
    return saved


@contextmanager
def _refusing(place: str) -> Iterator[None]:
    """Makes a whole message from a clause about the head."""
    try:
        yield
    except InputError as error:
        cause = str(error).rstrip(".")
        raise InputError(f"The head in {place} cannot run here: {cause}. Choose another, or train one.") from error


def weights_fingerprint(contract: FormatMapping, place: str) -> str:
    """Tells an export's weights from later ones in the same folder. A change of dtype alone does not change it."""
    return hash_weights(weight_files(place, _filenames(contract)), sample=True)


def _were_changed(contract: FormatMapping, place: str, notes: dict[str, Any]) -> bool:
    written = notes.get("weights_fingerprint")  # the first release stored none
    return written is not None and written != weights_fingerprint(contract, place)


def _filenames(contract: FormatMapping) -> list[str]:
    return [contract.weights, str(Path(contract.weights).with_suffix(".safetensors")), "pytorch_model.bin"]


def _read_tensors(contract: FormatMapping, place: str, is_ours: bool) -> Tensors:
    read = read_checked if is_ours else read_weights
    tensors: Tensors = {}
    for stored_name, tensor in read(place, _filenames(contract)).items():
        name = renamed(stored_name.removeprefix("model."), contract.aliases)
        require(
            name not in tensors or torch.equal(tensors[name], tensor),
            f"The weights in {place} hold two different tensors for {name}. Remove the one that is not the head's.",
        )
        if not re.fullmatch(UNUSED, name):
            tensors[name] = tensor
    return tensors


def _take_embeddings(tensors: Tensors, spec: TargetSpec) -> Tensor | None:
    """Removes the head's embedding table from `tensors`. A second one stays, and is refused as unknown."""
    for name in EMBEDDINGS:
        if name in tensors:
            check_table(name, tensors[name], spec)
            return tensors.pop(name)
    return None


def _stated_options(contract: FormatMapping, settings: Settings, target: TargetSpec) -> dict[str, Any]:
    """Gives the fields that the config states. Where it has several keys for one field, they must agree."""
    hints = get_type_hints(HEADS[contract.kind][0])
    options: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for key in contract.keys:
        if settings.get(key.theirs) is None:
            continue
        value = typed(settings[key.theirs], hints[key.ours], f"its {key.theirs}")
        if key.ours not in options:
            options[key.ours] = key.read(value, target)
            sources[key.ours] = key.theirs
        elif key.ours != "taps":
            require(value == options[key.ours], f"its {sources[key.ours]} and {key.theirs} differ")
        elif options["taps"] and value != (expected := key.written(options["taps"], target)):
            advice = "should each be one less" if expected != options["taps"] else "should be the same for this target"
            logging.getLogger(__name__).warning(
                f"In this head's config, {sources['taps']} is {options['taps']} and {key.theirs} is {value}, which "
                f"{advice}. We and vLLM read the first, and SGLang the second. "
                "`python -m decode doctor` tells which taps are right."
            )
    return options


def _options(contract: FormatMapping, settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    stated = _stated_options(contract, settings, target)
    options: dict[str, Any] = {"draft_vocab_size": None} | contract.implied(settings, tensors, target) | stated
    # DFlash's authors' code reads transformers' `hidden_states`, as we do.
    require(
        contract is mappings.DFLASH or target.num_layers not in options.get("taps", ()),
        f"its taps {options.get('taps')} include the last layer's output before the norm, which we do not keep",
    )
    if contract.kind == "dflash":
        require("mask_token_id" in options, "it names no mask_token_id")
    return options


def _spec(contract: FormatMapping, config: dict[str, Any], target: TargetSpec) -> TargetSpec:
    layers = config.get("num_target_layers") or target.num_layers
    if contract.layer_keys is None:
        sizes = {key: config[key] for key in ("hidden_size", "vocab_size") if key in config}
        return replace(target, **sizes)
    spec = read_layer_keys(config[contract.layer_keys[:-1]] if contract.layer_keys else config, target)
    require(config.get("target_hidden_size") in (None, spec.hidden_size), "it is not as wide as its target")
    return replace(spec, num_layers=layers)


def _filled(contract: FormatMapping, options: dict[str, Any], spec: TargetSpec, tensors: Tensors, place: str) -> Head:
    config_class = HEADS[contract.kind][0]
    config = config_class(**{one.name: options[one.name] for one in fields(config_class) if one.name in options})
    members = tensors.pop("t2d", None)
    if (config.draft_vocab_size or spec.vocab_size) >= spec.vocab_size:
        offsets = tensors.get("d2t")
        require(
            offsets is None or not offsets.any(),
            f"In {place}, d2t maps a draft vocabulary, and draft_vocab_size names none. Set that key to its length.",
        )
        tensors["d2t"], members = torch.zeros(spec.vocab_size, dtype=torch.int64), None
    if contract.kind in ("eagle", "hydra"):
        tensors.setdefault("embedding_scale.factor", torch.ones(()))
    head = filled_head(config, spec, tensors, place, contract.their_name)
    require(
        members is None or members.nonzero()[:, 0].tolist() == head.token_ids.tolist(),
        f"In {place}, d2t and t2d name different draft vocabularies. d2t must hold offsets: id = i + d2t[i].",
    )
    return head


def _restored(head: Head, notes: dict[str, Any]) -> SavedHead:
    """The head as it was before its export."""
    token_ids = head.token_ids if notes["token_ids"] is None else torch.tensor(notes["token_ids"])
    head = refit(head, notes["options"], token_ids, notes["embedding_scale"])
    return SavedHead.described(filled_head(head.config, head.target, head.state_dict(), NOTES), notes)
