"""Builds a run's recipes from recipe files and the command line.

Keys come in layers: a file's `base`, the file, the command line. A later layer wins. Within one, a key
under `heads.NAME` wins over the same key for all heads, and that over the head's own `base`.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_type_hints

from heads import HEADS
from spec_common.console import log
from spec_common.errors import InputError, require
from spec_common.typed_config import flatten, nested
from trainer.config.multi_head import OWN_TRAIN_KEYS, SINGLE_HEAD, MultiHeadConfig, about_head, is_head_key
from trainer.config.recipe_layers import (
    EARLIER_RELEASES,
    SHIPPED,
    Layer,
    Settings,
    file_layers,
    override,
    read_layers,
    typed_setting,
)
from trainer.config.schema import Recipe

DEFAULT_KIND = "eagle3"
ATTENTION_SIZES = ["head.attention_heads", "head.head_dim", "head.rope_theta"]
HEAD_SIZES = ["head.draft_vocab_size", "head.intermediate_size", *ATTENTION_SIZES]
SECTIONS: dict[str, Any] = {key: kind for key, kind in get_type_hints(Recipe).items() if is_dataclass(kind)}


def load_multi_head_config(
    name: str, overrides: Sequence[str] | Mapping[str, Any] = (), release: Path | None = None
) -> MultiHeadConfig:
    """Loads a recipe for each head. `overrides` are command-line arguments, or a mapping of keys to values."""
    layers = read_layers(name, overrides, release)
    head_names = _head_names(layers) or [SINGLE_HEAD]
    return MultiHeadConfig({head: _build_recipe(head, layers) for head in head_names})


def load_newest_that_fits(name: str, overrides: Sequence[str] | Mapping[str, Any]) -> MultiHeadConfig:
    """Loads a recipe, with an earlier release's shipped files if the overrides fit only those."""
    try:
        return load_multi_head_config(name, overrides)
    except InputError as error:
        for release in EARLIER_RELEASES:
            with suppress(InputError):
                multi_head = load_multi_head_config(name, overrides, release)
                log.print(f"Using the shipped recipe of release {release.name}, as today's does not fit: {error}")
                return multi_head
        raise


def build_single_recipe(layers: Sequence[Layer]) -> Recipe:
    require(
        not _head_names(layers), "The recipe has several heads, and only one can be used here. Name a recipe of one."
    )
    return _build_recipe(SINGLE_HEAD, layers)


def _head_names(layers: Sequence[Layer]) -> list[str]:
    """Returns the names under `heads` in order, without those that a later layer has dropped."""
    is_kept: dict[str, bool] = {}
    for layer in layers:
        for key in layer.values:
            if key.partition(".")[0] == "heads":
                _record_head(is_kept, key, layer)
    names = [name for name in is_kept if is_kept[name]]
    require(names or not is_kept, "Every head under heads is dropped. Keep one.")
    require(
        len({name.lower() for name in names}) == len(names),
        "Two names under heads differ only in case, and some disks would give them one folder. Rename one.",
    )
    return names


def _record_head(is_kept: dict[str, bool], key: str, layer: Layer) -> None:
    """Checks a key under `heads`, and notes in `is_kept` whether it keeps or drops the head that it names."""
    value = layer.values[key]
    head, _, subkey = key.partition(".")[2].partition(".")
    place = f"{key}, in {layer.place},"
    is_dropped = not subkey and value in (None, "null")
    require(
        re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", head, re.ASCII),
        f"{place} does not name a head. Write heads as a mapping from names of letters, digits, - and _, "
        "as compare_smollm135m.yaml does.",
    )
    require(
        subkey or is_dropped or value == {},
        f"{place} is {value!r}. Give it keys, such as {key}.base, or null to drop it.",
    )
    require(layer.files or is_kept, f"{place} needs a recipe with `heads`, such as compare_smollm135m.yaml.")
    # A mistyped name must not silently drop nothing, or add a head from the command line.
    defines_head = f"heads.{head}.base" in layer.values or f"heads.{head}.head.kind" in layer.values
    may_be_new = not is_dropped and (layer.files or defines_head)
    require(
        may_be_new or head in is_kept,
        f"{place} names none of the heads so far ({', '.join(is_kept)}). To add one, set heads.{head}.base.",
    )
    is_kept[head] = not is_dropped


def _merge_layers(name: str, layers: Sequence[Layer]) -> Settings:
    """Returns the value that wins for each key of the head `name`."""
    settings: Settings = {}
    shared: Settings = {}
    prefix = f"heads.{name}."
    run_files = {layer.files[-1].resolve() for layer in layers if layer.files}
    for layer in layers:
        own = {key.removeprefix(prefix): value for key, value in layer.values.items() if key.startswith(prefix)}
        if f"heads.{name}" in layer.values or "base" in own:  # The head is defined anew.
            settings = dict(shared)
        if "base" in own:
            _override(settings, _base_settings(own.pop("base"), prefix, layer, run_files))
        for key in own:
            require(
                is_head_key(key),
                f"{prefix}{key}, in {layer.place}, cannot be set for a single head. A head may set base, export, "
                f"all keys under head, tree and loss, and under train: {', '.join(OWN_TRAIN_KEYS)}.",
            )
        shared_changes = _shared_settings(layer)
        own_changes = {key: (value, layer.place) for key, value in own.items() if value != {}}
        _override(shared, shared_changes)
        _override(settings, shared_changes | own_changes)
    return settings


def _base_settings(base: Any, prefix: str, layer: Layer, run_files: set[Path]) -> Settings:
    """Returns the keys that a head takes from its own base recipe."""
    bases = file_layers(base, layer.files, layer.release)
    require(
        not _head_names(bases),
        f"{prefix}base, in {layer.place}, is a recipe of several heads. Name a recipe of one.",
    )
    # A file that the whole run builds on has been applied already. Applying it again would undo later layers.
    new_bases = [base_layer for base_layer in bases if base_layer.files[-1].resolve() not in run_files]
    inherited = _merge_layers(SINGLE_HEAD, new_bases)
    _check_keys(inherited)
    return {key: value for key, value in inherited.items() if is_head_key(key)}


def _shared_settings(layer: Layer) -> Settings:
    """Returns the keys that a layer sets for all heads. An empty section sets nothing."""
    settings: Settings = {}
    for key, value in layer.values.items():
        is_empty = value == {} or (value is None and key in SECTIONS)
        if not key.startswith("heads.") and not is_empty:
            settings[key] = (value, layer.place)
    return settings


def _override(settings: Settings, changes: Settings) -> None:
    """Applies the changes. A new head.kind first drops the keys under head that it does not have."""
    if "head.kind" in changes:
        known = key_types(_kind(changes))
        for key in list(settings):
            if key.startswith("head.") and key not in known:
                del settings[key]
    override(settings, changes)


def _build_recipe(name: str, layers: Sequence[Layer]) -> Recipe:
    with about_head(name):
        settings = _merge_layers(name, layers)
        _check_keys(settings)
        kind = _kind(settings)
        sections = _sections(kind)
        types = key_types(kind)
        if layers[-1].release is None:
            _drop_overtaken_keys(settings, types)
        values = {key: typed_setting(key, value, place, types[key]) for key, (value, place) in settings.items()}
        given: dict[str, Any] = {key: {} for key in sections} | nested(values)
        if given.get("minutes"):
            given["train"].setdefault("epochs", None)
        if "depth" not in given["tree"]:  # The default must not be deeper than the head can draft.
            max_depth = sections["head"](**given["head"]).max_depth
            if max_depth:
                given["tree"]["depth"] = min(sections["tree"].depth, max_depth)
        return Recipe(**given | {key: section(**given[key]) for key, section in sections.items()})


def _drop_overtaken_keys(settings: Settings, types: Mapping[str, Any]) -> None:
    """Drops the keys of a shipped recipe that another setting contradicts."""

    def value_of(key: str) -> Any:
        return typed_setting(key, *settings[key], types[key]) if key in settings else None

    overtaken = []
    if value_of("train.warm_start"):
        overtaken += HEAD_SIZES
    exports = value_of("export") or []
    if "eagle" in ([exports] if isinstance(exports, str) else exports):  # That format has the target's attention.
        overtaken += ATTENTION_SIZES
    if value_of("train.optimizer") not in (None, "muon"):
        overtaken.append("train.muon_rows")
    if value_of("head.own_lm_head") and _kind(settings) != "eagle3":  # It is the default of that head.
        overtaken.append("train.freeze_output")
    for key in overtaken:
        if key in settings and Path(settings[key][1]).resolve().is_relative_to(SHIPPED.resolve()):
            del settings[key]


def _kind(settings: Settings) -> str:
    kind = settings["head.kind"][0] if "head.kind" in settings else DEFAULT_KIND
    require(isinstance(kind, str) and kind in HEADS, f"head.kind is {kind!r}. Choose one of {', '.join(HEADS)}.")
    return kind


def _sections(kind: str) -> dict[str, Any]:
    return SECTIONS | {"head": HEADS[kind][0]}


def key_types(kind: str) -> dict[str, Any]:
    """Returns the type of every key of a recipe with this kind of head."""
    types = {key: get_type_hints(section) for key, section in _sections(kind).items()}
    return dict(flatten(get_type_hints(Recipe) | types))


def _check_keys(settings: Settings) -> None:
    """Refuses an unknown key, and suggests the one that was probably meant."""
    kind = _kind(settings)
    known = key_types(kind)
    for key, (_, place) in settings.items():
        if key in known:
            continue
        others = [other for other in HEADS if key in key_types(other)]
        require(not others, f"{key}, in {place}, is a key of {' and '.join(others)} heads, not of {kind}. Remove it.")
        last_part = key.rpartition(".")[2]
        close = [other for other in known if other.endswith(f".{last_part}")] or get_close_matches(key, known, 1)
        advice = f"Did you mean {' or '.join(close)}?" if close else "`headstart fit --help` lists them."
        raise InputError(f"{key}, in {place}, is not a recipe key. {advice}")
