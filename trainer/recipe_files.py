"""From recipe files and the command line to a run's recipes.

Keys come in layers: a file's `base`, the file, the command line. A later layer wins. Within one, a key
under `heads.NAME` wins over the same key for all heads, and that over the head's own `base`.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_type_hints

from heads import HEADS
from heads.errors import InputError, require
from heads.values import flatten, typed
from trainer.lineup import OWN_TRAIN_KEYS, SOLE_HEAD, Lineup, about_head, is_head_key
from trainer.recipe import Recipe
from trainer.recipe_yaml import parse_yaml, read_yaml

# Found by path: in an editable install, a user's own recipes/ folder would answer an import.
SHIPPED = Path(__file__).parent.with_name("recipes")
DEFAULT_KIND = "eagle3"
SECTIONS: dict[str, Any] = {key: kind for key, kind in get_type_hints(Recipe).items() if is_dataclass(kind)}
# Keys that describe one model or one data set, and so do not outlive it.
OF_THE_DATA = ("data.path", "data.mix", "data.subset", "data.split", "data.rows", "data.chats")
DEPENDANTS = {"target.model": ("head.taps", "head.mask_token_id"), "data.path": OF_THE_DATA, "data.mix": OF_THE_DATA}
Settings = dict[str, tuple[Any, str]]  # for each key, the value that wins and where it stands


@dataclass
class Layer:
    values: dict[str, Any]  # under keys as the command line spells them
    place: str
    files: tuple[Path, ...] = ()  # its own, after those that led to it


def load_lineup(name: str, overrides: Sequence[str] | Mapping[str, Any] = ()) -> Lineup:
    """`overrides` are words of the command line, or keys with their values."""
    if isinstance(overrides, Mapping):
        last = Layer(_keys(flatten(overrides)), "the overrides")
    else:
        last = Layer(_keys(_flags(overrides)), "the command line")
    layers = [*_file_layers(name), last]
    return Lineup({head: _recipe(head, layers) for head in _names(layers) or [SOLE_HEAD]})


def default_output(recipe: str | Path) -> Path:
    return Path("runs", Path(recipe).stem)


def _keys(pairs: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    """In lower case, but for the name of a head."""
    keys = {}
    for key, value in pairs:
        parts = key.split(".")
        is_name = [n == 1 and parts[0].lower() == "heads" for n in range(len(parts))]
        keys[".".join(part if kept else part.lower() for part, kept in zip(parts, is_name, strict=True))] = value
    return keys


def _find(name: str, folder: Path, unless: Sequence[Path]) -> Path:
    """A file of the user's comes before a shipped recipe of that name, but may build on it."""
    places = [folder / Path(name).expanduser(), SHIPPED / name, SHIPPED / f"{name}.yaml"]
    found = [path for path in places if path.is_file()]
    shipped = ", ".join(sorted(path.name for path in SHIPPED.glob("*.yaml")))
    require(found, f"There is no recipe {name}. Give the path of a YAML file, or one of: {shipped}.")
    fresh = [path for path in found if path.resolve() not in map(Path.resolve, unless)]
    require(fresh, f"{found[0]} is its own base, directly or through other recipes. Remove one of those keys.")
    return fresh[0]


def _file_layers(name: Any, after: tuple[Path, ...] = ()) -> list[Layer]:
    require(
        isinstance(name, str) and name.isprintable(),
        f"A recipe's base is {name!r}. Give the name or path of one recipe.",
    )
    path = _find(name, after[-1].parent if after else Path(), after)
    values = read_yaml(path)
    require(isinstance(values, dict), f"{path} holds no keys. Start from a copy of a recipe in {SHIPPED}.")
    twice = [key for key, count in Counter(key for key, _ in flatten(values)).items() if count > 1]
    require(not twice, f"{path} sets {', '.join(twice)} twice, with dots and without. Remove one.")
    values = _keys(flatten(values))
    bases = _file_layers(values.pop("base"), (*after, path)) if "base" in values else []
    return [*bases, Layer(values, str(path), (*after, path))]


def _flags(overrides: Sequence[str]) -> Iterator[tuple[str, str]]:
    words = iter(overrides)
    for word in words:
        require(word.startswith("--"), f"{word} belongs to no key. Write each as --KEY VALUE.")
        key, equals, given = word[2:].partition("=")
        value = given if equals else next(words, None)
        if value is None or (not equals and value.startswith("--")):
            raise InputError(f"{word} is no flag of fit, or is a recipe key without a value. See `fit --help`.")
        yield key, value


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
            bases = _file_layers(own.pop("base"), layer.files)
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
    for key, dependants in DEPENDANTS.items():
        if key in changes and str(changes[key][0]) != str(settings.get(key, [None])[0]):
            is_cleared = changes[key][0] in (None, "null")
            for dependant in dependants if key in settings or key.startswith("data.") else ():
                if not (is_cleared and dependant in ("data.chats", "data.path", "data.mix")):
                    settings.pop(dependant, None)
    settings.update(changes)


def _recipe(name: str, layers: Sequence[Layer]) -> Recipe:
    with about_head(name):
        settings = _settings(name, layers)
        _check_keys(settings)
        sections, types = _sections(_kind(settings)), _types(_kind(settings))
        given: dict[str, Any] = {key: {} for key in sections}
        for key, (value, place) in settings.items():
            section, _, field = key.rpartition(".")
            if isinstance(value, str) and value.startswith("[") and "list" in str(types[key]):  # a flag's
                value = parse_yaml(value, key)
            (given[section] if section else given)[field] = typed(value, types[key], f"{key}, in {place},")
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
