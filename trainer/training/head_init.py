"""Builds a run's heads, new or from an earlier head."""

import json
from dataclasses import asdict, fields, replace
from typing import Any

import torch

from decode.model.checkpoint import ModelCheckpoint
from heads import HEADS, Head, TargetSpec, build_head
from heads.formats.convert import convert_head, keeping_embeddings
from heads.formats.load import load_head
from heads.formats.mtp_checkpoint import load_released
from heads.models.draft_model import DraftModel
from spec_common.console import log
from spec_common.errors import require
from trainer.config.multi_head import MultiHeadConfig, about_head
from trainer.config.schema import Recipe


def first_heads(multi_head: MultiHeadConfig, target: TargetSpec) -> dict[str, Head]:
    """Returns the initial head of each recipe, by name."""
    heads = {}
    for name, recipe in multi_head.recipes.items():
        with about_head(name):
            heads[name] = first_head(recipe, target)
    return heads


def first_head(recipe: Recipe, target: TargetSpec) -> Head:
    """Returns the head that training starts from. Without a warm start, its draft vocabulary is not yet chosen."""
    torch.manual_seed(recipe.seed)
    warm_start = recipe.train.warm_start
    keeps_embeddings = bool(vars(recipe.head).get("keep_embeddings"))
    if not warm_start:
        require(not keeps_embeddings, "head.keep_embeddings needs a head that has some. Name it in train.warm_start.")
        head = build_head(recipe.head, target)
        load_released(head)
        if isinstance(head, DraftModel):
            _load_pretrained(head)
        return head
    earlier = _choose_embeddings(load_head(warm_start, target).head, keeps_embeddings, warm_start)
    added = recipe.head.added_to(earlier.config) if recipe.head.kind == earlier.config.kind else {}
    config = replace(earlier.config, **added)
    _check_settings(asdict(recipe.head), asdict(config), warm_start)
    head = build_head(config, earlier.target.located_at(target))
    head.load_state_dict(earlier.state_dict(), strict=not added)
    return head


def _choose_embeddings(earlier: Head, keeps_embeddings: bool, warm_start: str) -> Head:
    """Returns the warm start with its own embeddings if the recipe keeps them, and otherwise without."""
    options = vars(earlier.config)
    has_embeddings = earlier.own_embeddings is not None or options.get("keep_embeddings")
    if keeps_embeddings:
        require(has_embeddings, f"{warm_start} has no embeddings of its own. Set head.keep_embeddings to false.")
        return keeping_embeddings(earlier) if "keep_embeddings" in options else earlier
    if has_embeddings:
        unless = ", unless you set head.keep_embeddings" if "keep_embeddings" in options else ""
        log.print(f"{warm_start} came with its own embeddings. Training uses the target's instead{unless}.")
    if options.get("keep_embeddings"):
        return convert_head(earlier, {"keep_embeddings": False}, earlier.token_ids, scale=1)
    return earlier


def _load_pretrained(head: DraftModel) -> None:
    pretrained = ModelCheckpoint(vars(head.config)["model"], "float32", devices=[torch.device("cpu")])
    require(
        pretrained.spec.tokenizer_hash == head.target.tokenizer_hash,
        f"head.model is {pretrained.name}, which has another vocabulary than {head.target.name}. "
        "Choose a smaller model with the same tokenizer.",
    )
    head.load_pretrained(pretrained.load_model())


def _check_settings(wanted: dict[str, Any], found: dict[str, Any], warm_start: str) -> None:
    """Refuses recipe keys that contradict the warm start. A key left at its default takes the warm start's value."""
    kind = wanted["kind"]
    if kind == found["kind"]:
        config_class, _ = HEADS[kind]
        defaults = {field.name: field.default for field in fields(config_class)}
        conflicts = [key for key in wanted if wanted[key] not in (defaults[key], found[key])]
    else:
        conflicts = ["kind"]
    changes = [f"head.{key} to {json.dumps(found[key])}" for key in conflicts]
    require(
        not changes,
        f"The head in {warm_start} does not match the recipe. To start from it, set {' and '.join(changes)}.",
    )
    inherited = [
        f"head.{key} = {json.dumps(found[key])}"
        for key in wanted
        if wanted[key] != found[key] and key != "architecture"
    ]
    if inherited:
        log.print(f"Using these settings from the warm-start head {warm_start}: {', '.join(inherited)}.")
