"""A dry run refuses what `fit` would refuse before it loads the target, without writing or using the network."""

import os
from pathlib import Path

from decode.model.checkpoint import ModelCheckpoint
from spec_common.console import out
from spec_common.errors import require, require_package
from trainer.callbacks.checkpoint import newest_checkpoint
from trainer.config.first_rows import check_first_rows, is_hub_name
from trainer.config.multi_head import MultiHeadConfig, about_head
from trainer.config.schema import Recipe
from trainer.data import chat_samples
from trainer.data.sources import UserData
from trainer.data.split import hold_out
from trainer.distributed.launch import Cluster
from trainer.dry_run.known_targets import CONFIGS
from trainer.run_dir import RunDir
from trainer.training.head_init import first_head


class _UntouchedRunFolder(RunDir):
    """Its `check` leaves damaged files for `fit` to replace."""

    def save_recipe(self, multi_head: MultiHeadConfig) -> None:
        pass

    def _has_whole_results(self) -> bool:
        return True


def nearest_existing(path: Path) -> Path:
    """Returns the path if it exists, and otherwise the folder in which it would be made."""
    path = path.resolve()
    return next(place for place in (path, *path.parents) if place.exists())


def check_output(multi_head: MultiHeadConfig, output: Path, resume: bool) -> None:
    place = nearest_existing(output)
    require(place.is_dir(), f"Cannot write in {output}: {place} is a file. Choose another --output.")
    require(os.access(place, os.W_OK | os.X_OK), f"Cannot write in {place}. Choose another --output.")
    run = _UntouchedRunFolder(output)
    run.check(multi_head, resume)
    newest_checkpoint(run)


def check_machine(recipe: Recipe) -> None:
    """Checks this machine's GPUs and packages, which a plan for another machine does not depend on."""
    Cluster(recipe)
    if recipe.wandb.log_head:
        require_package("wandb", "wandb.log_head")
    if recipe.data.server:
        require_package("httpx", "data.server")
    if any(is_hub_name(source.path) for source in recipe.data.sources):
        require_package("datasets", "A Hub data set")


def check_warm_starts(multi_head: MultiHeadConfig, source: ModelCheckpoint) -> None:
    for name, recipe in multi_head.recipes.items():
        warm_start = recipe.train.warm_start
        if warm_start and is_hub_name(warm_start):
            out.print(f"Not checked: {warm_start}, which is no local folder and is taken for a head on the Hub.")
        elif warm_start:
            with about_head(name):
                first_head(recipe, source.spec)


def check_data(recipe: Recipe, source: ModelCheckpoint) -> int | None:
    """Checks every local row. Returns the number of chats that the run would draw, where that can be told."""
    data, model = recipe.data, recipe.target.model
    has_tokenizer = model not in CONFIGS or Path(model).exists()  # otherwise `source` has only the published shapes
    on_the_hub = [one.path for one in data.sources if is_hub_name(one.path)]
    for name in on_the_hub:
        out.print(f"Not checked: {name}, which is no local path and is taken for a data set on the Hub.")
    if data.server:
        out.print("Not checked: data.server.")
    if not data.sources:
        if has_tokenizer:
            chat_samples.user_turn_start(source)
        return data.chats
    if on_the_hub or not has_tokenizer:
        if len(on_the_hub) < len(data.sources):
            out.print("Not checked: whether the local rows suit the target's tokenizer and chat template.")
        rows = check_first_rows(data, limit=None)
        if on_the_hub:
            return data.chats
        require(
            rows > recipe.validation.prompts,
            f"Holding out validation.prompts {recipe.validation.prompts} of the data's {rows} rows leaves nothing "
            "to train on. Lower it, or add data.",
        )
        return min(rows, data.chats or rows)
    given = UserData(recipe, source)
    hold_out(given.questions, source, recipe)
    return len(given)
