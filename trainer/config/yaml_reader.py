"""Reads a recipe's YAML in any common encoding, and refuses duplicate keys and endless aliases."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from spec_common.data.readers import open_text
from spec_common.errors import InputError, require

MAX_CHARACTERS = 2**20
MAX_VALUES = 10_000  # at one level of nesting
MAX_NESTING = 16


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:  # PyYAML would silently keep the last of two equal keys.
            if str(key.value).lower() in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value).lower())
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            if str(key.value).lower().endswith("_kwargs"):  # No type is known for these values, so YAML's own hold.
                mapping[key.value] = yaml.SafeLoader("").construct_document(value)
        return mapping


# Numbers stay as they were typed until their key's type is known: YAML would read 010 as 8, and a path 1.10 as 1.1.
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_yaml(path: Path) -> Any:
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    require(
        len(text) <= MAX_CHARACTERS, f"{path} has over {MAX_CHARACTERS:,} characters, which is too many for a recipe."
    )
    return parse_yaml(text, str(path))


def parse_yaml(text: str, place: str) -> Any:
    """Parses YAML text, leaving numbers as strings. `place` names the text in an error."""
    try:
        value = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        where = f"{place}, line {mark.line + 1}," if mark else place
        raise InputError(f"{where} is not valid YAML: {cause}. Fix it and run again.") from None
    _check_size(value, place)
    return value


def _check_size(value: Any, place: str) -> None:
    """Walks the value one level at a time, because aliases can make a short text expand without end."""
    level = [value]
    for _ in range(MAX_NESTING):
        level = [child for parent in level for child in _children(parent)]
        require(len(level) <= MAX_VALUES, f"{place} has over {MAX_VALUES:,} values, which is too many for a recipe.")
    require(not level, f"{place} is nested more than {MAX_NESTING} levels deep. Remove the alias that repeats.")


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()
