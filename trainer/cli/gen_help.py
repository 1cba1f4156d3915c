"""Generates the help for every recipe key from its config class.

`make keys` saves the text in help.txt, because importing the classes would make `--help` take seconds.
"""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from textwrap import fill
from typing import Any, get_type_hints

from heads import HEADS
from spec_common.typed_config import type_name
from trainer.cli.args import KEYS, LEARN_KEYS
from trainer.config.data_config import SourceConfig
from trainer.config.learn_config import LearnConfig
from trainer.config.learn_loader import FIT_ONLY
from trainer.config.schema import Recipe

WIDTH = 100
INDENT = " " * 6
# This matches an entry under "Args:" in a docstring: the name, and its text with any continuation lines.
ARGUMENT = re.compile(r"^    (\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)


def key_help() -> str:
    """Returns the part of `fit --help` that lists the recipe keys."""
    sections: list[tuple[str, Any]] = [("--", Recipe)]
    for key, section in get_type_hints(Recipe).items():
        if is_dataclass(section) and key != "head":
            sections.append((f"--{key}.", section))
    sections += [("--head.", head_config) for head_config, _ in HEADS.values()]
    sections.append(("", SourceConfig))
    return "\n\n".join("\n".join(_section_lines(prefix, section)) for prefix, section in sections) + "\n"


def learn_key_help() -> str:
    """Returns the part of `learn --help` that lists its keys."""
    shared = (
        "It takes the keys that `fit --help` lists, such as --train.warm_start HEAD, --train.lr and --data.max_length, "
        f"but for the others under: {', '.join(FIT_ONLY)}. It also takes those below."
    )
    return "\n".join([fill(shared, WIDTH), "", *_section_lines("--learn.", LearnConfig), ""])


def _section_lines(prefix: str, section: Any) -> Iterator[str]:
    """Yields a config class's summary, and then the type, default and description of each of its keys."""
    docstrings = [inspect.cleandoc(base.__doc__) for base in reversed(section.__mro__[:-1])]
    descriptions = dict(pair for docstring in docstrings for pair in ARGUMENT.findall(docstring))
    hints = get_type_hints(section)
    yield fill(docstrings[-1].partition("\n\n")[0], WIDTH)
    for field in fields(section):
        if is_dataclass(hints[field.name]):
            continue
        default = "" if field.default in (MISSING, "") else f" (default: {json.dumps(field.default)})"
        yield f"  {prefix}{field.name}: {type_name(hints[field.name])}{default}"
        description = " ".join(descriptions[field.name].split())
        yield fill(description, WIDTH, initial_indent=INDENT, subsequent_indent=INDENT)


if __name__ == "__main__":
    KEYS.write_text(key_help(), encoding="utf-8")
    LEARN_KEYS.write_text(learn_key_help(), encoding="utf-8")
