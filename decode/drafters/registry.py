"""Parses `--drafter` into configs, and builds one drafter from configs."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from decode.constants import DRAFTERS
from decode.drafters.base import DecodingConfig, Drafter
from decode.drafters.head.configs import HeadDecodingConfig, MTPDecodingConfig
from decode.drafters.lm.draft_model import default_draft_model_config
from decode.drafters.lm.layer_skip import SelfSpeculativeDecodingConfig
from decode.drafters.merged import MergedDrafter
from decode.drafters.model_free.datastore import is_datastore
from decode.drafters.model_free.lookahead import LookaheadDecodingConfig
from decode.drafters.model_free.ngram import NGramDecodingConfig
from decode.drafters.model_free.rest import RESTDecodingConfig
from decode.drafters.model_free.suffix_automaton import SuffixAutomatonDecodingConfig
from decode.drafters.model_free.token_recycling import TokenRecyclingDecodingConfig
from decode.drafters.user_provided import UserProvidedDecodingConfig
from heads import TargetSpec
from heads.formats.load import is_head
from heads.formats.native import MALFORMED
from heads.weights import find_file
from spec_common.errors import require

BUILT_IN: dict[str, Callable[[], DecodingConfig]] = {
    # Each request has its own pool, so that one user's text cannot be inferred from another's timing.
    "ngram": partial(NGramDecodingConfig, is_use_oldest=False, is_public_pool=False),
    "suffix": SuffixAutomatonDecodingConfig,
    "lookahead": LookaheadDecodingConfig,
    "recycle": TokenRecyclingDecodingConfig,
    "self": SelfSpeculativeDecodingConfig,
    "external": partial(UserProvidedDecodingConfig, max_draft_len=16),
    "mtp": MTPDecodingConfig,
}
FLAGS = {
    "max_draft_len": "--draft-depth",
    "dynamic_tree_max_topK": "--draft-top-k",
    "max_total_draft_tokens": "--draft-tokens",
}


def build_drafter(configs: Sequence[DecodingConfig], target: TargetSpec) -> Drafter:
    """Builds the configs' drafters, and merges them if there are several. No config means plain decoding."""
    if not configs:
        return Drafter()
    drafters = [config.build(target) for config in configs]
    return drafters[0] if len(drafters) == 1 else MergedDrafter(drafters)


def parse_drafter(
    name: str, depth: int | None = None, top_k: int | None = None, tokens: int | None = None
) -> list[DecodingConfig]:
    """Returns a config for each drafter in `D` or `D+D2`, with the command line's flags for the tree applied."""
    parts = [name] if Path(name).exists() else name.split("+")
    require(all(parts), f"--drafter {name!r} has an empty name. Write {DRAFTERS}.")
    given = {field: value for field, value in zip(FLAGS, (depth, top_k, tokens), strict=True) if value is not None}
    configs = []
    unused_fields = set(given)
    for part in parts:
        config, used_fields = _apply_tree_flags(_config_for(part), given)
        configs.append(config)
        unused_fields -= used_fields
    unused_flags = sorted(FLAGS[field] for field in unused_fields)
    require(not unused_flags, f"The drafter {name} does not use {' or '.join(unused_flags)}. Remove the flag.")
    return configs


def _apply_tree_flags(config: DecodingConfig, given: Mapping[str, int]) -> tuple[DecodingConfig, set[str]]:
    """Returns the config with the values that apply to it, and the keys of `given` that it used."""
    changes: dict[str, Any] = {field: value for field, value in given.items() if hasattr(config, field)}
    used_fields = set(changes)
    max_tokens = given.get("max_total_draft_tokens")
    depth = changes.get("max_draft_len", getattr(config, "max_draft_len", None))
    if max_tokens is not None and depth is not None and "max_total_draft_tokens" not in changes:
        # This drafter has only a length, so --draft-tokens limits that.
        changes["max_draft_len"] = min(depth, max_tokens)
        used_fields.add("max_total_draft_tokens")
    return replace(config, **changes), used_fields


def _config_for(name: str) -> DecodingConfig:
    """Returns the default config for a built-in drafter, a datastore, a draft model or a head."""
    # A folder with the name of a built-in drafter takes precedence only if it holds a head or a model.
    if name in BUILT_IN and not any(Path(name).glob("**/config.json")):
        return BUILT_IN[name]()
    if is_datastore(name):
        return RESTDecodingConfig(datastore=name)
    with suppress(*MALFORMED):  # Loading it as a head will report what is wrong.
        config_file = find_file(name, "config.json")
        if config_file and not is_head(name, json.loads(config_file.read_bytes())):
            return default_draft_model_config(name)
    return HeadDecodingConfig(speculative_model=name)
