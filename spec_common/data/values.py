"""Checks and converts the values in a row: objects, lists, texts, and a table's cells that hold any of those.

An argument named `what` is the value's place in its row, such as messages[2].content. Errors name it.
"""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from spec_common.data.readers import check_text, column_name, parse_json
from spec_common.errors import InputError, require

MAX_NESTING = 64
# This matches the end of a value as Python prints it, and any gap before the next, in which NumPy puts no comma.
PRINTED_VALUE = re.compile(r"""('(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?|[\]}\d])(\s++(?=['"\[{\d-]))?""", re.DOTALL)


def fields_of(value: Any, what: str = "it") -> dict[str, Any]:
    """Returns an object's fields under normalised names, without the empty ones."""
    require(isinstance(value, dict), f"{what} is not an object")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        is_nan = item != item  # pandas writes NaN for an empty cell.
        if item is not None and item != [] and not is_nan:
            name = column_name(key)
            require(fields.setdefault(name, item) == item, f"{what} has two fields named {name}")
    return fields


def take_field(row: dict[str, Any], synonyms: Sequence[str]) -> tuple[str, Any]:
    """Removes a field that the row has under one of several names, and returns that name and its value."""
    found = {column: row.pop(column) for column in synonyms if column in row}
    name, first = next(iter(found.items()))
    require(all(value == first for value in found.values()), f"it has both {' and '.join(found)}: keep one")
    return name, first


def parse_cell(value: Any) -> Any:
    """Returns what a table's cell holds as JSON or as pandas prints it. Any other value is returned as it is."""
    if isinstance(value, str):
        with suppress(InputError):
            return parse_json(value)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(PRINTED_VALUE.sub(_comma_for_gap, value.strip()))
    return value


def _comma_for_gap(match: re.Match[str]) -> str:
    value_end, gap = match.groups()
    return f"{value_end}," if gap else value_end


def as_list(value: Any, what: str) -> list[Any]:
    value = parse_cell(value)
    require(isinstance(value, list) and value, f"{what} is not a list, or is an empty one")
    return value


def as_text(value: Any, what: str) -> str:
    """Returns a value as text. A number counts as text, as it would in a table."""
    if not isinstance(value, str | int | float):
        found = {dict: "an object", list: "a list", type(None): "missing"}.get(type(value), type(value).__name__)
        raise InputError(f"{what} is not text: it is {found}")
    check_value(value)
    return str(value)


def as_texts(values: list[Any], what: str) -> list[str]:
    return [as_text(value, f"{what}[{index}]") for index, value in enumerate(values)]


def check_value(value: Any, depth: int = 0) -> None:
    """Rejects a value that is nested too deeply, or that has invalid text anywhere in it."""
    require(depth <= MAX_NESTING, f"it is nested more than {MAX_NESTING} levels deep, which is the limit")
    if isinstance(value, dict):
        value = [*value.keys(), *value.values()]
    if isinstance(value, list):
        for item in value:
            check_value(item, depth + 1)
    elif isinstance(value, str):
        check_text(value)


def is_json(value: Any) -> bool:
    """Tells whether a value stays the same when it is written as JSON and read back."""
    try:
        return json.loads(json.dumps(value, allow_nan=False)) == value
    except (TypeError, ValueError, RecursionError):
        return False


def is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
