"""Reads recipe files and the command line as layers of keys. It needs no torch, and nor does the data section."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from spec_common.errors import InputError, require
from spec_common.typed_config import flatten, typed
from trainer.config.data_config import DataConfig
from trainer.config.yaml_reader import parse_yaml, read_yaml

# Found by path: in an editable install, a user's own recipes/ folder would answer an import.
SHIPPED = Path(__file__).parents[2] / "recipes"
# Keys that describe one model or one data set, and so do not outlive it.
OF_THE_DATA = ("data.path", "data.mix", "data.subset", "data.split", "data.rows", "data.chats")
DEPENDANTS = {"target.model": ("head.taps", "head.mask_token_id"), "data.path": OF_THE_DATA, "data.mix": OF_THE_DATA}
Settings = dict[str, tuple[Any, str]]  # for each key, the value that wins and where it stands


@dataclass
class Layer:
    values: dict[str, Any]  # under keys as the command line spells them
    place: str
    files: tuple[Path, ...] = ()  # its own, after those that led to it


def read_layers(name: str, overrides: Sequence[str] | Mapping[str, Any]) -> list[Layer]:
    """Returns the layers of the recipe's bases, of the recipe, and of the overrides, in that order."""
    if isinstance(overrides, Mapping):
        last = Layer(_keys(flatten(overrides)), "the overrides")
    else:
        last = Layer(_keys(_flags(overrides)), "the command line")
    return [*file_layers(name), last]


def override(settings: Settings, changes: Settings) -> None:
    """Applies the changes, and drops the keys that described a model or data set which they replace."""
    for key, dependants in DEPENDANTS.items():
        if key in changes and str(changes[key][0]) != str(settings.get(key, [None])[0]):
            is_cleared = changes[key][0] in (None, "null")
            for dependant in dependants if key in settings or key.startswith("data.") else ():
                if not (is_cleared and dependant in ("data.chats", "data.path", "data.mix")):
                    settings.pop(dependant, None)
    settings.update(changes)


def typed_setting(key: str, value: Any, place: str, kind: Any) -> Any:
    """Converts a value to the type of its key. A flag gives a list as YAML text."""
    if isinstance(value, str) and value.startswith("[") and "list" in str(kind):
        value = parse_yaml(value, key)
    return typed(value, kind, f"{key}, in {place},")


def data_section(layers: Sequence[Layer]) -> DataConfig | None:
    """Returns None if the section is not valid. Loading the whole recipe then says why, and can suggest any key."""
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


def file_layers(name: Any, after: tuple[Path, ...] = ()) -> list[Layer]:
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
    bases = file_layers(values.pop("base"), (*after, path)) if "base" in values else []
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
