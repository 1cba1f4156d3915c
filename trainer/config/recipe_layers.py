"""Reads recipe files and the command line as layers of keys. It does not import torch."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from spec_common.errors import InputError, require
from spec_common.typed_config import flatten, typed
from trainer.config.data_config import DataConfig
from trainer.config.yaml_reader import parse_yaml, read_yaml

# This is found by path, because in an editable install an import could find a user's own recipes/ folder.
SHIPPED = Path(__file__).parents[2] / "recipes"
# Each folder here is named after a release, and holds its version of the recipes that have changed since.
EARLIER_RELEASES = sorted((SHIPPED / "earlier").glob("*/"))
# These keys describe one model, data set or length of run, so they are reset when that is replaced.
DATA_KEYS = (
    "data.path",
    "data.mix",
    "data.field",
    "data.subset",
    "data.split",
    "data.rows",
    "data.chats",
    "data.invent",
)
DEPENDENT_KEYS = {
    "target.model": ("target.revision", "head.taps", "head.mask_token_id"),
    "target.gpus": ("target.tensor_parallel",),
    "target.tensor_parallel": ("target.gpus",),
    "data.path": DATA_KEYS,
    "data.mix": DATA_KEYS,
    "data.replies": ("data.history",),
    "minutes": ("data.chats", "train.epochs"),
}
# Setting one source of data to null leaves the other source, and the size of the run, in place.
KEPT_BY_NULL = ("data.chats", "data.invent", "data.path", "data.mix", "train.epochs")
Settings = dict[str, tuple[Any, str]]  # for each key, the value that wins and where it was set


@dataclass
class Layer:
    """Holds the keys that one recipe file, or the command line, sets."""

    values: dict[str, Any]  # by dotted key
    place: str  # names the layer in errors
    files: tuple[Path, ...] = ()  # the chain of files that led to this layer, ending with its own
    release: Path | None = None  # one of EARLIER_RELEASES, if shipped recipes are read as they were then


def read_layers(name: str, overrides: Sequence[str] | Mapping[str, Any], release: Path | None = None) -> list[Layer]:
    """Returns the layers of the recipe's bases, of the recipe, and of the overrides, in that order."""
    if isinstance(overrides, Mapping):
        last = Layer(_lower_case_keys(flatten(overrides)), "the overrides", release=release)
    else:
        last = Layer(_lower_case_keys(_parse_flags(overrides)), "the command line", release=release)
    return [*file_layers(name, release=release), last]


def override(settings: Settings, changes: Settings) -> None:
    """Applies the changes, and drops the keys that described a model or data set which they replace."""
    for key, dependent_keys in DEPENDENT_KEYS.items():
        if key not in changes:
            continue
        old_value = settings[key][0] if key in settings else None
        new_value = changes[key][0]
        is_first_model = key == "target.model" and key not in settings
        if str(new_value) == str(old_value) or is_first_model:
            continue
        kept = KEPT_BY_NULL if new_value in (None, "null") else ()
        for dependent_key in dependent_keys:
            if dependent_key not in kept:
                settings.pop(dependent_key, None)
    settings.update(changes)


def typed_setting(key: str, value: Any, place: str, kind: Any) -> Any:
    """Converts a value to the type of its key. A flag gives a list as YAML text, and a mapping as JSON."""
    if isinstance(value, str) and value.startswith("{") and key.endswith("_kwargs"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            example = '{"enable_thinking": false}'
            raise InputError(f"{key}, in {place}, is not valid JSON. Write it like '{example}'.") from None
    if isinstance(value, str) and value.startswith("[") and "list" in str(kind):
        value = parse_yaml(value, key)
    return typed(value, kind, f"{key}, in {place},")


def data_section(layers: Sequence[Layer]) -> DataConfig | None:
    """Returns the data section, or None if it is not valid. Loading the whole recipe then reports the mistake."""
    settings: Settings = {}
    for layer in layers:
        values = {key: value for key, value in layer.values.items() if key.startswith("data.") and value != {}}
        override(settings, {key: (value, layer.place) for key, value in values.items()})
    types = get_type_hints(DataConfig)
    fields = {}
    try:
        for key, (value, place) in settings.items():
            name = key.removeprefix("data.")
            if name not in types:
                return None
            fields[name] = typed_setting(key, value, place, types[name])
        return DataConfig(**fields)
    except InputError:
        return None


def default_output(recipe: str | Path) -> Path:
    return Path("runs", Path(recipe).stem)


def _lower_case_keys(pairs: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    """Returns the pairs with their keys in lower case, except for the name of a head."""
    keys = {}
    for key, value in pairs:
        parts = key.lower().split(".")
        if parts[0] == "heads" and len(parts) > 1:
            parts[1] = key.split(".")[1]
        keys[".".join(parts)] = value
    return keys


def _find_recipe(name: str, folder: Path, visited: Sequence[Path]) -> Path:
    """Finds a recipe. A user's file takes precedence over a shipped recipe of its name, but may use it as a base."""
    places = [folder / Path(name).expanduser(), SHIPPED / name, SHIPPED / f"{name}.yaml"]
    found = [path for path in places if path.is_file()]
    shipped = ", ".join(sorted(path.name for path in SHIPPED.glob("*.yaml")))
    require(found, f"There is no recipe {name}. Give the path of a YAML file, or one of: {shipped}.")
    unvisited = [path for path in found if path.resolve() not in map(Path.resolve, visited)]
    require(unvisited, f"{found[0]} is its own base, directly or through other recipes. Remove one of those keys.")
    return unvisited[0]


def file_layers(name: Any, after: tuple[Path, ...] = (), release: Path | None = None) -> list[Layer]:
    """Returns the layers of a recipe's bases and then its own. `after` is the chain of files that led to it."""
    require(
        isinstance(name, str) and name.isprintable(),
        f"A recipe's base is {name!r}. Give the name or path of one recipe.",
    )
    path = _find_recipe(name, after[-1].parent if after else Path(), after)
    values = read_yaml(_as_released(path, release))
    require(isinstance(values, dict), f"{path} holds no keys. Start from a copy of a recipe in {SHIPPED}.")
    twice = [key for key, count in Counter(key for key, _ in flatten(values)).items() if count > 1]
    require(not twice, f"{path} sets {', '.join(twice)} twice, with dots and without. Remove one.")
    values = _lower_case_keys(flatten(values))
    bases = file_layers(values.pop("base"), (*after, path), release) if "base" in values else []
    return [*bases, Layer(values, str(path), (*after, path), release)]


def _as_released(path: Path, release: Path | None) -> Path:
    """Returns the file that holds what `path` held in that release."""
    if release is None or not path.resolve().is_relative_to(SHIPPED.resolve()):
        return path
    earlier = release / path.resolve().relative_to(SHIPPED.resolve())
    return earlier if earlier.exists() else path


def _parse_flags(overrides: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields the key and value of each `--KEY VALUE` or `--KEY=VALUE`."""
    words = iter(overrides)
    for word in words:
        require(word.startswith("--"), f"{word} does not follow a key. Write each as --KEY VALUE.")
        key, equals, given = word[2:].partition("=")
        value = given if equals else next(words, None)
        if value is None or (not equals and value.startswith("--")):
            raise InputError(f"{word} is not a flag of this command, or is a recipe key without a value. See --help.")
        yield key, value
