"""Loads a head in whatever layout it has. Nothing but JSON and tensors is read: no code that came with it runs."""

import json
import logging
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from heads.base import Head, TargetSpec
from heads.errors import InputError, require
from heads.formats import contracts
from heads.formats.contracts import Contract, Settings, Tensors, renamed
from heads.formats.layer_keys import read_layer_keys
from heads.formats.refit import refit
from heads.registry import HEADS
from heads.saved import SavedHead, check_version, explained, filled_head, locate, read_config
from heads.values import flatten, typed
from heads.weights import find_file, read_weights

# Beside an export: what we know of the head, and its layout has no place for. Engines do not read it.
NOTES, NOTES_VERSION = "headstart.json", 1
SPECULATORS = {
    "eagle3": contracts.SPECULATORS_EAGLE3,
    "dflash": contracts.SPECULATORS_DFLASH,
    "dspark": contracts.SPECULATORS_DSPARK,
}
# The target's own, or computed from the config.
COPIES = r"(.*\.)?embed_tokens\.weight|input_embed_fn\.weight|verifier_(lm_head|norm)\.weight|.*\.inv_freq"
MOST_PADDING = 512  # rows by which two models with one tokenizer differ
SAMPLED_EMBEDDINGS = 1024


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
    if trained.tokenizer_hash != target.tokenizer_hash or abs(trained.vocab_size - target.vocab_size) > MOST_PADDING:
        differences.append("another vocabulary")
    if differences:
        raise OtherTarget(
            f"The head {head_name} was made for {trained.name}, not for {target.name} ({', '.join(differences)}). "
            "Use that model, or train a head for this one with `python -m trainer fit --target.model`.",
        )


def _marked_contract(config: dict[str, Any]) -> Contract | None:
    architectures = " ".join(config.get("architectures") or ()).lower()
    if "speculators_model_type" in config:
        method = config["speculators_model_type"]
        require(method in SPECULATORS, f"A speculators head of the type {method} cannot run here. Choose another.")
        return SPECULATORS[method]
    if "hydra_num_heads" in config:
        return contracts.HYDRA_PREFIX if config.get("hydra_head_arch") == "prefix-mlp" else contracts.HYDRA
    if "medusa_num_layers" in config:
        return contracts.MEDUSA
    if config.get("model_type") == "medusa":
        return contracts.VLLM_MEDUSA
    if "dflash_config" in config or "dflash" in architectures:
        return contracts.DFLASH
    if "draft_vocab_size" in config or "eagle3" in architectures:
        return contracts.EAGLE3
    return contracts.EAGLE if "eagle" in architectures else None


def _imported(place: str, config: dict[str, Any], target: TargetSpec | None) -> SavedHead:
    contract, settings = _marked_contract(config), dict(flatten(config))
    if contract is None:
        is_eagle = config.get("num_hidden_layers") == 1
        require(is_eagle, f"{place} is no draft head in a layout that we know. Name the head/ folder of a `fit` run.")
        contract = contracts.EAGLE
    notes = json.loads(path.read_bytes()) if (path := find_file(place, NOTES)) else None
    if notes:
        check_version(notes["format_version"], NOTES_VERSION, place)
        target = typed(notes["target"], TargetSpec, f"The target in {NOTES}")
    elif target is None:
        raise InputError(f"The head in {place} does not say which model it is for. Name it with --model.")
    else:
        target = replace(target, name=named_target(config) or "another model")

    files = (contract.weights, str(Path(contract.weights).with_suffix(".safetensors")), "pytorch_model.bin")
    found = read_weights(place, files)
    found = {renamed(name.removeprefix("model."), contract.aliases): tensor for name, tensor in found.items()}
    tensors = {name: tensor for name, tensor in found.items() if not re.fullmatch(COPIES, name)}
    try:
        options = _options(contract, settings, tensors, target)
        require(not find_file(place, "mask_embedding.pt"), "it has a trained embedding for its mask")
        spec = _spec(contract, config, target)
    except InputError as error:
        raise InputError(f"The head in {place} cannot run here: {error}. Choose another, or train one.") from error
    head = _filled(contract, options, spec, tensors, place)
    if notes:
        return _restored(head, notes)
    # It names no tree, so it gets the default one.
    depth = min(head.config.max_depth or 6, 15)
    saved = SavedHead(head, None, {"depth": depth, "top_k": min(8, len(head.d2t)), "tokens": 47})
    if "embed_tokens.weight" in found:
        saved.target_embeddings = found["embed_tokens.weight"][:SAMPLED_EMBEDDINGS].clone()
    return saved


def _options(contract: Contract, settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    for name, only in contract.only.items():
        require(settings.get(name) in (None, only), f"its {name} is {settings.get(name)}, and we support only {only}")
    options: dict[str, Any] = {"draft_vocab_size": None} | contract.implied(settings, tensors, target)
    for key in reversed(contract.keys):
        if (value := settings.get(key.theirs)) is not None:
            options[key.ours] = [tap - key.shift for tap in value] if key.ours == "taps" else value
    stated = {key: settings[key.theirs] for key in contract.keys if key.ours == "taps" and settings.get(key.theirs)}
    if any([tap - key.shift for tap in taps] != options["taps"] for key, taps in stated.items()):
        lists = " and ".join(f"{key.theirs} is {taps}" for key, taps in stated.items())
        logging.getLogger(__name__).warning(
            f"In this head's config, {lists}, which should each be one less. We and vLLM read the first, and SGLang "
            "the second. `python -m decode doctor` tells which taps are right."
        )
    # DFlash's authors' code reads transformers' `hidden_states`, as we do.
    require(
        contract is contracts.DFLASH or target.num_layers not in options.get("taps", ()),
        f"its taps {options.get('taps')} include the last layer's output before the norm, which we do not keep",
    )
    if contract.kind == "dflash":
        require("mask_token_id" in options, "it names no mask_token_id")
    return options


def _spec(contract: Contract, config: dict[str, Any], target: TargetSpec) -> TargetSpec:
    layers = config.get("num_target_layers") or target.num_layers
    if contract.layer_keys is None:
        sizes = {key: config[key] for key in ("hidden_size", "vocab_size") if key in config}
        return replace(target, **sizes)
    spec = read_layer_keys(config[contract.layer_keys[:-1]] if contract.layer_keys else config, target)
    require(config.get("target_hidden_size") in (None, spec.hidden_size), "it is not as wide as its target")
    return replace(spec, num_layers=layers)


def _filled(contract: Contract, options: dict[str, Any], spec: TargetSpec, tensors: Tensors, place: str) -> Head:
    config_class = HEADS[contract.kind][0]
    config = config_class(**{one.name: options[one.name] for one in fields(config_class) if one.name in options})
    members = tensors.pop("t2d", None)
    if (config.draft_vocab_size or spec.vocab_size) >= spec.vocab_size:
        tensors["d2t"], members = torch.zeros(spec.vocab_size, dtype=torch.int64), None
    if contract.kind in ("eagle", "hydra"):
        tensors["embedding_scale.factor"] = torch.ones(())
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
