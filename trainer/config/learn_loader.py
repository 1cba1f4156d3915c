"""Builds the settings of `learn` from a recording, a recipe and the command line."""

from collections.abc import Sequence
from typing import Any, get_type_hints

from heads.formats.native import SavedHead
from spec_common.console import log
from spec_common.errors import require
from spec_common.recording import Recording
from trainer.config.learn_config import LearnConfig
from trainer.config.loader import build_single_recipe
from trainer.config.recipe_layers import SHIPPED, Layer, read_layers, typed_setting
from trainer.config.schema import Recipe

DEFAULT_RECIPE = "base/learn.yaml"
PREFIX = "learn."
# Only `fit` has a use for these keys and sections, apart from data.max_length.
FIT_ONLY = (
    "data",
    "tree.static",
    "validation",
    "parallel",
    "minutes",
    "export",
    "target.tensor_parallel",
    "train.epochs",
    "train.accumulate",
    "train.feature_cache_gib",
    "train.checkpoint_steps",
    "wandb.log_head",
)


class LearnLayers:
    """Holds the layers of keys: the recording's target, then the recipe's files, then the command line."""

    def __init__(self, recording: Recording, recipe_name: str | None, overrides: Sequence[str]) -> None:
        *self.files, self.command_line = read_layers(recipe_name or DEFAULT_RECIPE, overrides)
        self.recorded = _recorded_layer(recording)
        self.learn = _take_learn_section([*self.files, self.command_line])
        refused = list(filter(is_fit_only, self.command_line.values))
        require(not refused, f"learn has no use for {', '.join(refused)}. Remove that, or see `learn --help`.")
        unused = _take_fit_only_keys(self.files)
        if unused:
            log.print(f"Only fit uses these parts of the recipe: {', '.join(unused)}.")

    def recipe(self, start: SavedHead | None = None) -> Recipe:
        """Builds the recipe. The default one, also as a base, yields to the head that learning starts from."""
        files = [_yielding_to(start, layer) if start and _is_default(layer) else layer for layer in self.files]
        return build_single_recipe([self.recorded, *files, self.command_line])


def _recorded_layer(recording: Recording) -> Layer:
    target = recording.target
    values = {
        "target.model": target.model,
        "target.adapter": target.adapter,
        "target.revision": target.revision,
        # A CPU's float32 is its default, under which the head still trains in mixed precision.
        "target.dtype": "auto" if target.dtype == "float32" else target.dtype,
        "data.path": str(recording.folder),
        "data.replies": "data",
    }
    return Layer(values, f"the recording {recording.folder}")


def _take_learn_section(layers: Sequence[Layer]) -> LearnConfig:
    """Removes the keys under `learn` from the layers, and returns that section."""
    types = get_type_hints(LearnConfig)
    values: dict[str, Any] = {}
    for layer in layers:
        for key in [key for key in layer.values if key.startswith(PREFIX)]:
            name = key.removeprefix(PREFIX)
            require(name in types, f"{key}, in {layer.place}, is not a key. Those under learn are {', '.join(types)}.")
            values[name] = typed_setting(key, layer.values.pop(key), layer.place, types[name])
    return LearnConfig(**values)


def _take_fit_only_keys(layers: Sequence[Layer]) -> list[str]:
    """Removes from the layers what only `fit` uses, and names it."""
    taken = []
    for layer in layers:
        for key in list(filter(is_fit_only, layer.values)):
            del layer.values[key]
            taken.append(key)
    return [part for part in FIT_ONLY if any(_is_under(key, part) for key in taken)]


def is_fit_only(key: str) -> bool:
    return key != "data.max_length" and any(_is_under(key, part) for part in FIT_ONLY)


def _is_under(key: str, part: str) -> bool:
    return key == part or key.startswith(f"{part}.")


def _is_default(layer: Layer) -> bool:
    return layer.files[-1].resolve() == (SHIPPED / DEFAULT_RECIPE).resolve()


def _yielding_to(start: SavedHead, layer: Layer) -> Layer:
    """Returns a layer that has this head's kind and tree in place of its own."""
    config = start.head.config
    values = {key: value for key, value in layer.values.items() if not _is_under(key, "head")}
    values["head.kind"] = config.kind
    values |= {f"tree.{key}": value for key, value in start.tree.items()}
    if config.max_depth or not config.needs_unrolling:
        del values["train.depth"]
    return Layer(values, layer.place, layer.files)
