"""Builds a run's heads, new or from an earlier head."""

import json
from dataclasses import asdict, replace

import torch

from heads import HEADS, Head, TargetSpec, build_head
from heads.formats.load import load_head
from spec_common.console import log
from spec_common.errors import require
from trainer.config.multi_head import MultiHeadConfig, about_head
from trainer.config.schema import Recipe


def first_heads(multi_head: MultiHeadConfig, target: TargetSpec) -> dict[str, Head]:
    heads = {}
    for name, recipe in multi_head.recipes.items():
        with about_head(name):
            heads[name] = first_head(recipe, target)
    return heads


def first_head(recipe: Recipe, target: TargetSpec) -> Head:
    """Without a warm start, its vocabulary is still to be chosen."""
    torch.manual_seed(recipe.seed)
    if not (name := recipe.train.warm_start):
        head = build_head(recipe.head, target)
        head.load_released()
        return head
    earlier = load_head(name, target).head
    if earlier.own_embeddings is not None:
        log.print(f"{name} came with its own embeddings. Training uses the target's instead.")
    wanted, found, kind = asdict(recipe.head), asdict(earlier.config), recipe.head.kind
    defaults = asdict(HEADS[kind][0](kind))
    keys = (
        [key for key in wanted if wanted[key] not in (defaults[key], found[key])] if kind == found["kind"] else ["kind"]
    )
    changes = [f"head.{key} to {json.dumps(found[key])}" for key in keys]
    require(not changes, f"The head {name} has another shape. To start from it, set {' and '.join(changes)}.")
    if taken := [f"head.{key} {json.dumps(found[key])}" for key in wanted if wanted[key] != found[key]]:
        log.print(f"From {name} come {', '.join(taken)}.")
    head = build_head(earlier.config, replace(earlier.target, name=target.name))
    head.load_state_dict(earlier.state_dict())
    return head
