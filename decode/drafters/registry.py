"""From what `--drafter` names to configs, and from configs to one drafter."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from decode.constants import DRAFTERS
from decode.drafters.base import DecodingConfig, Drafter
from decode.drafters.head.configs import HeadDecodingConfig, MTPDecodingConfig
from decode.drafters.lm.draft_model import DraftTargetDecodingConfig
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
    # A pool of its own for each request, so that one user's text does not show in another's timing.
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


def build_drafter(configs: DecodingConfig | Sequence[DecodingConfig] | None, target: TargetSpec) -> Drafter:
    if not isinstance(configs, Sequence):
        return configs.build(target) if configs else Drafter()
    drafters = [config.build(target) for config in configs] or [Drafter()]
    return drafters[0] if len(drafters) == 1 else MergedDrafter(drafters)


def parse_drafter(
    name: str, depth: int | None = None, top_k: int | None = None, tokens: int | None = None
) -> list[DecodingConfig]:
    """From the command line's `D` or `D+D2`, and its flags for the tree."""
    parts = [name] if Path(name).exists() else name.split("+")
    require(all(parts), f"--drafter {name!r} has an empty name. Write {DRAFTERS}.")
    wishes = {field: value for field, value in zip(FLAGS, (depth, top_k, tokens), strict=True) if value is not None}
    configs, unused = [], set(wishes)
    for config in map(_named, parts):
        changes: dict[str, Any] = {field: value for field, value in wishes.items() if hasattr(config, field)}
        unused -= set(changes)
        length = changes.get("max_draft_len", getattr(config, "max_draft_len", None))
        if tokens is not None and length is not None and "max_total_draft_tokens" not in changes:  # a chain
            changes["max_draft_len"] = min(length, tokens)
            unused.discard("max_total_draft_tokens")
        configs.append(replace(config, **changes))
    require(not unused, f"{name} has no use for {' or '.join(sorted(map(FLAGS.__getitem__, unused)))}. Drop it.")
    return configs


def _named(name: str) -> DecodingConfig:
    # A folder of that name is meant only if it holds a head or a model.
    if name in BUILT_IN and not any(Path(name).glob("**/config.json")):
        return BUILT_IN[name]()
    if is_datastore(name):
        return RESTDecodingConfig(datastore=name)
    with suppress(*MALFORMED):  # loading it as a head will say what is wrong
        if (config := find_file(name, "config.json")) and not is_head(name, json.loads(config.read_bytes())):
            return DraftTargetDecodingConfig(speculative_model=name)
    return HeadDecodingConfig(speculative_model=name)
