"""Settings from YAML, JSON, Python or a flag: their dotted keys, and the types that their dataclasses declare."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from os import PathLike, fspath
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from spec_common.errors import InputError, require

NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}
PLURALS = {int: "whole numbers", float: "numbers", str: "names"}
WORDS = {"true": True, "false": False, "yes": True, "no": False, "null": None}


def typed(value: Any, kind: Any, key: str) -> Any:
    """`key` names it in an error."""
    try:
        return _converted(value, kind, key)
    except _Mismatch:
        require(value is not None, f"{key} is empty. Give it a value, or remove it for the default.")
        raise InputError(f"{key} is {repr(value)[:80]}. Give {type_name(kind)}.") from None


def type_name(kind: Any) -> str:
    if get_origin(kind) is list:
        return f"a list of {PLURALS.get(get_args(kind)[0], 'mappings' if is_dataclass(get_args(kind)[0]) else 'lists')}"
    if get_origin(kind) is dict or is_dataclass(kind):
        return "a mapping"
    if get_origin(kind) is Literal:
        return " or ".join(map(str, get_args(kind)))
    return NAMES.get(kind) or " or ".join(map(type_name, get_args(kind)))


class _Mismatch(Exception):
    pass


def _converted(value: Any, kind: Any, key: str) -> Any:
    origin, value = get_origin(kind), fspath(value) if isinstance(value, PathLike) else value
    word = WORDS.get(value.lower(), value) if isinstance(value, str) else value
    if origin in (Union, UnionType):
        for option in sorted(get_args(kind), key=lambda option: option is not NoneType):
            with suppress(_Mismatch):
                return _converted(value, option, key)
    elif origin is Literal:
        if found := [option for option in get_args(kind) if str(option) == str(value).lower()]:
            return found[0]
    elif origin is list:
        if isinstance(value, list | tuple):
            return [_converted(item, get_args(kind)[0], key) for item in value]
    elif origin is dict:
        if isinstance(value, dict):
            return {name: _converted(item, get_args(kind)[1], key) for name, item in value.items()}
    elif kind is Any:
        return value
    elif is_dataclass(kind):
        return _instance(value, kind, key)
    elif kind in (bool, NoneType):
        if isinstance(word, kind):
            return word
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        if kind is str:
            require(str(value).isprintable(), f"{key} has a character that cannot be printed. Remove it.")
            return str(value)
        with suppress(ValueError, OverflowError):
            return kind(str(value)) if kind is float or str(value).lstrip("-").isdecimal() else _whole(float(value))
    raise _Mismatch


def _whole(number: float) -> int:
    """Such as 1e5."""
    if number != int(number):
        raise _Mismatch
    return int(number)


def _instance(value: Any, kind: Any, key: str) -> Any:
    if not isinstance(value, dict):
        raise _Mismatch
    hints, given = get_type_hints(kind), {str(name).lower(): item for name, item in value.items()}
    needed = {field.name for field in fields(kind) if field.default is MISSING}
    require(
        needed <= given.keys() <= hints.keys(),
        f"{key} has an entry with {', '.join(given) or 'no keys'}. Give it {', '.join(needed)}, and any of "
        f"{', '.join(name for name in hints if name not in needed)}.",
    )
    return kind(**{name: typed(item, hints[name], f"{name}, in {key}") for name, item in given.items()})


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested keys as the command line spells them, such as `train.lr`."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `flatten`."""
    config: dict[str, Any] = {}
    for key, value in settings.items():
        *path, last = key.split(".")
        section = config
        for name in path:
            section = section.setdefault(name, {})
        section[last] = value
    return config
