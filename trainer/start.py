"""A head's first weights: the target's rows for the most frequent tokens, or an earlier head's."""

import json
from dataclasses import asdict, replace

import torch

from decode.drafters.head_configs import check_same_target
from heads import Head, TargetSpec, build_head
from heads.errors import require
from heads.saved import SavedHead
from trainer.recipe import Lineup, Recipe, about_head


def first_heads(lineup: Lineup, target: TargetSpec) -> dict[str, Head]:
    heads = {}
    for name, recipe in lineup.recipes.items():
        with about_head(name):
            heads[name] = first_head(recipe, target)
    return heads


def first_head(recipe: Recipe, target: TargetSpec) -> Head:
    """Without a warm start, its vocabulary is still to be chosen."""
    torch.manual_seed(recipe.seed)
    head = build_head(recipe.head, target)
    if name := recipe.train.warm_start:
        earlier = SavedHead.load(name).head
        check_same_target(earlier.target, target, name)
        wanted, found = asdict(head.config), asdict(earlier.config)
        keys = [key for key in found if key not in wanted or wanted[key] != found[key]]
        changes = [f"head.{key} to {json.dumps(found[key])}" for key in keys]
        require(not changes, f"The head {name} has another shape. To start from it, set {' and '.join(changes)}.")
        head = build_head(recipe.head, replace(earlier.target, name=target.name))
        head.load_state_dict(earlier.state_dict())
    else:
        head.load_released()
    return head
