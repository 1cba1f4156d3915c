"""Holds the recipes of the heads that one run trains, and says which keys they share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from spec_common.errors import InputError
from spec_common.typed_config import flatten, nested
from trainer.config.schema import Recipe

SINGLE_HEAD = ""  # the name of the head in a recipe without `heads`
OWN_TRAIN_KEYS = ("depth", "anchor_stride", "optimizer", "lr", "momentum", "muon_rows", "freeze_output", "warm_start")


@dataclass
class MultiHeadConfig:
    """Holds a whole recipe for each head, by name. They differ only in the keys that `is_head_key` allows."""

    recipes: dict[str, Recipe]

    @property
    def shared(self) -> Recipe:
        """Returns one of the recipes, from which to read the keys that all heads share."""
        return next(iter(self.recipes.values()))

    def as_dict(self) -> dict[str, Any]:
        """Returns the keys as a recipe file would have them."""
        if SINGLE_HEAD in self.recipes:
            return asdict(self.shared)
        heads = {name: _select_keys(recipe, own=True) for name, recipe in self.recipes.items()}
        return _select_keys(self.shared, own=False) | {"heads": heads}


def is_head_key(key: str) -> bool:
    """Tells whether the heads of one run may differ in this key."""
    section, _, name = key.partition(".")
    return section in ("head", "tree", "loss", "export") or (section == "train" and name in OWN_TRAIN_KEYS)


@contextmanager
def about_head(name: str) -> Iterator[None]:
    """Says in an error which of several heads it concerns."""
    try:
        yield
    except InputError as error:
        if name == SINGLE_HEAD:
            raise
        raise InputError(f"For the head {name}: {error}") from error


def chart(head: str, key: str) -> str:
    """Returns the name under which a head's metric is logged."""
    return key if head == SINGLE_HEAD else f"{head}/{key}"


def without_server(keys: dict[str, Any]) -> dict[str, Any]:
    """Blanks data.server, because model cards and reports get shared and a host's name may be private."""
    return keys | {"data": keys["data"] | {"server": None}}


def _select_keys(recipe: Recipe, own: bool) -> dict[str, Any]:
    """Returns either the head's own keys or the shared ones."""
    return nested({key: value for key, value in flatten(asdict(recipe)) if is_head_key(key) == own})
