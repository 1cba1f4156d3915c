"""From recipe files and the command line to a run's recipes.

Keys come in layers: a file's `base`, the file, the command line. A later layer wins. Within one, a key
under `heads.NAME` wins over the same key for all heads, and that over the head's own `base`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from difflib import get_close_matches
from typing import Any, get_type_hints

from heads import HEADS
from spec_common.errors import InputError, require
from spec_common.typed_config import flatten
from trainer.config.multi_head import OWN_TRAIN_KEYS, SOLE_HEAD, MultiHeadConfig, about_head, is_head_key
from trainer.config.recipe_layers import Layer, Settings, file_layers, override, read_layers, typed_setting
from trainer.config.schema import Recipe

DEFAULT_KIND = "eagle3"
SECTIONS: dict[str, Any] = {key: kind for key, kind in get_type_hints(Recipe).items() if is_dataclass(kind)}


def load_multi_head_config(name: str, overrides: Sequence[str] | Mapping[str, Any] = ()) -> MultiHeadConfig:
    """`overrides` are words of the command line, or keys with their values."""
    layers = read_layers(name, overrides)
    return MultiHeadConfig({head: _recipe(head, layers) for head in _names(layers) or [SOLE_HEAD]})


def _names(layers: Sequence[Layer]) -> list[str]:
    """Of the heads under `heads`, in order."""
    wanted: dict[str, bool] = {}
    for layer in layers:
        for key, value in layer.values.items():
            if key.partition(".")[0] != "heads":
                continue
            _, head, rest = [*key.split(".", 2), "", ""][:3]
            place, drop = f"{key}, in {layer.place},", not rest and value in (None, "null")
            require(
                re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", head, re.ASCII),
                f"{place} does not name a head. Write heads as a mapping from names of letters, digits, - and _, "
                "as compare_smollm135m.yaml does.",
            )
            require(
                rest or drop or value == {},
                f"{place} is {value!r}. Give it keys, such as {key}.base, or null to drop it.",
            )
            require(layer.files or wanted, f"{place} needs a recipe with `heads`, such as compare_smollm135m.yaml.")
            # A mistyped name must neither drop nothing, nor, as a flag, add a head.
            added = not drop and (layer.files or {f"heads.{head}.base", f"heads.{head}.head.kind"} & {*layer.values})
            require(
                added or head in wanted,
                f"{place} names none of the heads so far ({', '.join(wanted)}). To add one, set heads.{head}.base.",
            )
            wanted[head] = not drop
    names = [name for name in wanted if wanted[name]]
    require(names or not wanted, "Every head under heads is dropped. Keep one.")
    require(
        len({name.lower() for name in names}) == len(names),
        "Two names under heads differ only in case, and some disks would give them one folder. Rename one.",
    )
    return names


def _settings(name: str, layers: Sequence[Layer]) -> Settings:
    settings: Settings = {}
    for_all: Settings = {}
    prefix, run_files = f"heads.{name}.", {layer.files[-1].resolve() for layer in layers if layer.files}
    for layer in layers:
        own = {key.removeprefix(prefix): value for key, value in layer.values.items() if key.startswith(prefix)}
        if f"heads.{name}" in layer.values or "base" in own:  # the head starts afresh
            settings = dict(for_all)
        if "base" in own:
            bases = file_layers(own.pop("base"), layer.files)
            require(
                not _names(bases),
                f"{prefix}base, in {layer.place}, is a recipe of several heads. Name a recipe of one.",
            )
            # A file that the whole run builds on has had its say, and must not undo what came after it.
            inherited = _settings(SOLE_HEAD, [base for base in bases if base.files[-1].resolve() not in run_files])
            _check_keys(inherited)
            _override(settings, {key: value for key, value in inherited.items() if is_head_key(key)})
        for key in own:
            require(
                is_head_key(key),
                f"{prefix}{key}, in {layer.place}, is no key of a single head. Those are base, export, all under head, "
                f"tree and loss, and under train: {', '.join(OWN_TRAIN_KEYS)}.",
            )
        # An empty mapping sets nothing.
        common = {
            k: (v, layer.place)
            for k, v in layer.values.items()
            if not k.startswith("heads.") and v != {} and (v is not None or k not in SECTIONS)
        }
        _override(for_all, common)
        _override(settings, common | {k: (v, layer.place) for k, v in own.items() if v != {}})
    return settings


def _override(settings: Settings, changes: Settings) -> None:
    if "head.kind" in changes:  # another kind keeps only what it understands
        known = _types(_kind(changes))
        for key in [key for key in settings if key.startswith("head.") and key not in known]:
            del settings[key]
    override(settings, changes)


def _recipe(name: str, layers: Sequence[Layer]) -> Recipe:
    with about_head(name):
        settings = _settings(name, layers)
        _check_keys(settings)
        sections, types = _sections(_kind(settings)), _types(_kind(settings))
        given: dict[str, Any] = {key: {} for key in sections}
        for key, (value, place) in settings.items():
            section, _, field = key.rpartition(".")
            (given[section] if section else given)[field] = typed_setting(key, value, place, types[key])
        if "depth" not in given["tree"] and (most := sections["head"](**given["head"]).max_depth):
            given["tree"]["depth"] = min(sections["tree"].depth, most)
        return Recipe(**given | {key: section(**given[key]) for key, section in sections.items()})


def _kind(settings: Settings) -> str:
    kind = settings["head.kind"][0] if "head.kind" in settings else DEFAULT_KIND
    require(isinstance(kind, str) and kind in HEADS, f"head.kind is {kind!r}. Choose one of {', '.join(HEADS)}.")
    return kind


def _sections(kind: str) -> dict[str, Any]:
    return SECTIONS | {"head": HEADS[kind][0]}


def _types(kind: str) -> dict[str, Any]:
    """Of every key that a recipe with that kind of head has."""
    types = {key: get_type_hints(section) for key, section in _sections(kind).items()}
    return dict(flatten(get_type_hints(Recipe) | types))


def _check_keys(settings: Settings) -> None:
    kind = _kind(settings)
    known = _types(kind)
    for key, (_, place) in settings.items():
        if key in known:
            continue
        others = [other for other in HEADS if key in _types(other)]
        require(not others, f"{key}, in {place}, is a key of {' and '.join(others)} heads, not of {kind}. Remove it.")
        close = [k for k in known if k.endswith(f".{key.rpartition('.')[2]}")] or get_close_matches(key, known, 1)
        advice = f"Did you mean {' or '.join(close)}?" if close else "`python -m trainer fit --help` lists them."
        raise InputError(f"{key}, in {place}, is not a recipe key. {advice}")
