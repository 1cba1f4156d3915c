"""Documents every recipe key from its dataclass. `make keys` saves that, since importing the classes takes seconds."""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from textwrap import fill
from typing import Any, get_type_hints

from heads import HEADS
from spec_common.typed_config import type_name
from trainer.cli.args import KEYS
from trainer.config.data_config import SourceConfig
from trainer.config.schema import Recipe

WIDTH = 100


def key_help() -> str:
    sections = [
        (f"{key}.", kind) for key, kind in get_type_hints(Recipe).items() if is_dataclass(kind) and key != "head"
    ]
    sections += [("head.", config) for config, _ in HEADS.values()]
    parts = [_section("--", Recipe), *(_section(f"--{prefix}", kind) for prefix, kind in sections)]
    return "\n\n".join(map("\n".join, [*parts, _section("", SourceConfig)])) + "\n"


def _section(prefix: str, kind: Any) -> Iterator[str]:
    texts = [inspect.cleandoc(base.__doc__) for base in reversed(kind.__mro__[:-1])]
    meanings = dict(pair for text in texts for pair in re.findall(r"(?m)^    (\w+): (.*(?:\n {8}.*)*)", text))
    yield fill(texts[-1].partition("\n\n")[0], WIDTH)
    for field in fields(kind):
        if not is_dataclass(hint := get_type_hints(kind)[field.name]):
            default = "" if field.default in (MISSING, "") else f" (default: {json.dumps(field.default)})"
            yield f"  {prefix}{field.name}: {type_name(hint)}{default}"
            yield fill(" ".join(meanings[field.name].split()), WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)


if __name__ == "__main__":
    KEYS.write_text(key_help(), encoding="utf-8")
