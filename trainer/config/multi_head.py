"""The heads of one run, and what they share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from spec_common.errors import InputError
from spec_common.typed_config import flatten, nested
from trainer.config.schema import Recipe

SOLE_HEAD = ""  # the name of the head in a recipe without `heads`
OWN_TRAIN_KEYS = ("depth", "anchor_stride", "optimizer", "lr", "momentum", "warm_start")


@dataclass
class MultiHeadConfig:
    """The heads of a run, by name. Each has a whole recipe, and those differ only where `is_head_key`."""

    recipes: dict[str, Recipe]

    @property
    def shared(self) -> Recipe:
        return next(iter(self.recipes.values()))

    def as_dict(self) -> dict[str, Any]:
        """As a recipe file would have it."""
        if SOLE_HEAD in self.recipes:
            return asdict(self.shared)
        heads = {name: _pick(recipe, own=True) for name, recipe in self.recipes.items()}
        return _pick(self.shared, own=False) | {"heads": heads}


def is_head_key(key: str) -> bool:
    """Whether the heads of one run may differ in it."""
    section, _, name = key.partition(".")
    return section in ("head", "tree", "loss", "export") or (section == "train" and name in OWN_TRAIN_KEYS)


@contextmanager
def about_head(name: str) -> Iterator[None]:
    """Says in an error which of several heads it concerns."""
    try:
        yield
    except InputError as error:
        if name == SOLE_HEAD:
            raise
        raise InputError(f"For the head {name}: {error}") from error


def chart(head: str, key: str) -> str:
    """The name of one of a head's curves."""
    return key if head == SOLE_HEAD else f"{head}/{key}"


def without_server(keys: dict[str, Any]) -> dict[str, Any]:
    """Cards and reports get passed on, and the name of a host may be private."""
    return keys | {"data": keys["data"] | {"server": None}}


def _pick(recipe: Recipe, own: bool) -> dict[str, Any]:
    return nested({key: value for key, value in flatten(asdict(recipe)) if is_head_key(key) == own})
