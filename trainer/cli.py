"""`python -m trainer`: a recipe file, then the overrides on the command line."""

import argparse
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_type_hints

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from heads.errors import InputError, require
from trainer.recipe import Recipe, flatten

# Found by path: in an editable install, a user's own recipes/ folder would answer an import.
SHIPPED = Path(__file__).parent.with_name("recipes")


def find_recipe(name: str) -> Path:
    """A file of the user's comes before a shipped recipe of that name."""
    for path in (Path(name).expanduser(), SHIPPED / name, SHIPPED / f"{name}.yaml"):
        if path.is_file():
            return path
    shipped = ", ".join(sorted(path.name for path in SHIPPED.glob("*.yaml")))
    raise InputError(f"There is no recipe {name}. Give the path of a YAML file, or one of: {shipped}.")


def load_recipe(name: str, overrides: list[str]) -> Recipe:
    path = find_recipe(name)
    try:
        values = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Mend it there.") from error
    require(isinstance(values, dict), f"{path} holds no keys. Start from a copy of a recipe in {SHIPPED}.")
    values = dict(flatten(values))
    for key in values:
        _check_key(key, str(path))
    for flag in overrides:
        if flag.startswith("--"):
            _check_key(flag[2:].partition("=")[0], "the command line")

    parser = _recipe_parser()
    try:
        config = parser.parse_args(overrides, namespace=parser.parse_object(values))
    except ArgumentError as error:
        cause = " ".join(str(error).split("Errors:")[0].split())
        raise InputError(f"{cause} (`python -m trainer fit --help` gives each key's type.)") from error
    given = config.as_dict()
    kinds: dict[str, Any] = {key: kind for key, kind in get_type_hints(Recipe).items() if is_dataclass(kind)}
    sections = {key: kind(**given[key]) for key, kind in kinds.items()}
    return Recipe(**given | sections)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m trainer", description="Train a draft head.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    fit_parser = commands.add_parser(
        "fit",
        help="train a head from a recipe",
        usage="python -m trainer fit --recipe NAME_OR_PATH [--output DIR] [--resume] [--any.recipe.key VALUE]",
        epilog=_key_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = fit_parser.add_argument
    add("--recipe", required=True, help="a YAML file, or the name of a shipped recipe")
    add("--output", type=Path, help="the run's folder (default: runs/ and the recipe's name)")
    add("--resume", action="store_true", help="go on from the folder's checkpoint, if it has one")
    args, overrides = parser.parse_known_args(argv)
    recipe = load_recipe(args.recipe, overrides)

    from trainer.fit import fit  # Lightning takes seconds to import, and a typo should not wait for it

    fit(recipe, args.output or Path("runs", Path(args.recipe).stem), args.resume)


def _recipe_parser() -> ArgumentParser:
    parser = ArgumentParser(usage="", add_help=False, exit_on_error=False, allow_abbrev=False)
    parser.add_class_arguments(Recipe)
    return parser


def _key_help() -> str:
    """Without the usage line, and the flags that would load a whole section from a file, which we do not take."""
    text = _recipe_parser().format_help().partition("\n\n")[2]
    return re.sub(r"(?m)^  --\w+ CONFIG\s.*\n", "", text).replace("%", "%%")


def _keys(config: Any, prefix: str = "") -> Iterator[str]:
    for field in fields(config):
        kind = get_type_hints(config)[field.name]
        yield from _keys(kind, f"{prefix}{field.name}.") if is_dataclass(kind) else [prefix + field.name]


def _check_key(key: str, place: str) -> None:
    known = list(_keys(Recipe))
    if key not in known:
        close = [k for k in known if k.endswith(f".{key.rpartition('.')[2]}")] or get_close_matches(key, known, 1)
        advice = f"Did you mean {' or '.join(close)}?" if close else "`python -m trainer fit --help` lists them."
        raise InputError(f"{key}, in {place}, is not a recipe key. {advice}")
