"""Reads a recipe's YAML as people save it, and refuses what YAML would let pass in silence."""

from pathlib import Path
from typing import Any

import yaml

from spec_common.data.readers import open_text
from spec_common.errors import InputError, require

MAX_CHARACTERS, MAX_VALUES, MAX_NESTING = 2**20, 10_000, 16


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:  # YAML would keep the last, and say nothing
            if str(key.value).lower() in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value).lower())
        return super().construct_mapping(node, deep)


# Numbers stay as they were typed until their key's type is known: YAML would read 010 as 8, and a path 1.10 as 1.1.
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_yaml(path: Path) -> Any:
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    require(len(text) <= MAX_CHARACTERS, f"{path} has over {MAX_CHARACTERS:,} characters, and so is no recipe.")
    return parse_yaml(text, str(path))


def parse_yaml(text: str, place: str) -> Any:
    try:
        value = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        mark, cause = (
            getattr(error, "problem_mark", None),
            getattr(error, "problem", None) or str(error).partition("\n")[0],
        )
        raise InputError(
            f"{place}{f', line {mark.line + 1},' if mark else ''} is not valid YAML: {cause}. Mend it."
        ) from None
    level = [value]  # aliases can make a short text endless
    for _ in range(MAX_NESTING):
        level = [y for x in level if isinstance(x, list | dict) for y in (x.values() if isinstance(x, dict) else x)]
        require(len(level) <= MAX_VALUES, f"{place} has over {MAX_VALUES:,} values, and so is no recipe.")
    require(not level, f"{place} is nested more than {MAX_NESTING} levels deep. Remove the alias that repeats.")
    return value
