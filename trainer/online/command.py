"""Checks the settings of `learn`, loads the target, and finds the head that learning starts from."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch

from decode.core.hardware import first_gpus
from decode.drafters.head.drafter import HeadIdentity
from decode.model.checkpoint import ModelCheckpoint
from decode.model.description import check_takes_heads
from decode.model.loading.loader import load_target
from heads import Head, TargetSpec
from heads.formats.load import load_head
from spec_common.errors import require
from spec_common.recording import Recording
from trainer import host_memory
from trainer.config.learn_loader import LearnLayers
from trainer.config.multi_head import SINGLE_HEAD, MultiHeadConfig
from trainer.config.schema import Recipe, TargetConfig
from trainer.online.folder import LearnerFolder
from trainer.online.follower import Follower
from trainer.online.learner import Learner
from trainer.reporting.logger import open_logger
from trainer.training.head_init import continued_head, first_head


def learn(recording: Recording, output: Path, recipe_name: str | None, overrides: Sequence[str]) -> None:
    """Runs the `learn` command, until a signal ends it."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # SIGTERM is how a learner normally ends, so W&B's run must end as finished, and not as failed.
    with open_learner(recording, output, recipe_name, overrides) as learner, suppress(SystemExit):
        learner.run()


@contextmanager
def open_learner(
    recording: Recording, output: Path, recipe_name: str | None, overrides: Sequence[str]
) -> Iterator[Learner]:
    """Yields a learner that goes on from whatever `output` holds."""
    host_memory.limit_kernel_caches()
    layers = LearnLayers(recording, recipe_name, overrides)
    source = _find_target(layers.recipe().target, recording)
    folder = LearnerFolder(output)
    with folder.claimed():
        recipe, head = _first_head(layers, source.spec, folder)
        multi_head = MultiHeadConfig({SINGLE_HEAD: recipe})
        with open_logger(multi_head, folder.path, folder.metrics, resume=True) as logger:
            if logger.run:
                logger.run.config.update({"learn": asdict(layers.learn)}, allow_val_change=True)
            follower = Follower(recording, recipe.data.max_length)
            yield Learner(load_target(source), head, recipe, layers.learn, follower, folder, logger)


def _find_target(config: TargetConfig, recording: Recording) -> ModelCheckpoint:
    """Returns the recipe's target, which must be the model that wrote the recorded replies."""
    devices = first_gpus(config.gpus, "target.gpus")
    rounds_weights = devices[0].type == "cpu" and config.dtype in ("auto", "float32")
    weights = recording.target.weights if rounds_weights else None
    source = ModelCheckpoint(config.model, config.dtype, config.adapter, devices, None, weights, config.revision)
    check_takes_heads(source.spec)
    recording.check_tokenizer(source.name, source.spec.tokenizer_hash)
    require(
        recording.target.weights_hash in (None, source.weights_hash),
        f"{recording.folder} was written by other weights than those of {source.name}. "
        f"Set target.model to {recording.target.model}, as it was served.",
    )
    return source


def _first_head(layers: LearnLayers, spec: TargetSpec, folder: LearnerFolder) -> tuple[Recipe, Head]:
    """Returns the recipe and the head that learning begins from, or began from if it is resumed."""
    recipe = layers.recipe()
    warm_start = recipe.train.warm_start
    began_from = str(folder.start) if folder.start.exists() else warm_start
    if began_from:
        torch.manual_seed(recipe.seed)  # as `first_head` does, since the recipe may add weights to the head
        start = load_head(began_from, spec)
        recipe = layers.recipe(start)
        head = continued_head(start.head, began_from, recipe, spec)
    else:
        head = first_head(recipe, spec)
    if warm_start and warm_start != began_from and not folder.has_published(warm_start):
        require(
            _weights_hash(first_head(recipe, spec)) == _weights_hash(head),
            f"Learning in {folder.path} began from another head than {warm_start}. Choose another folder for that one.",
        )
    require(
        recipe.head.draft_vocab_size in (type(recipe.head).draft_vocab_size, head.config.draft_vocab_size),
        "learn extends the draft vocabulary of a head by itself, as the traffic needs. Remove head.draft_vocab_size.",
    )
    return replace(recipe, head=head.config), head


def _weights_hash(head: Head) -> str:
    return HeadIdentity.of("", head).weights_hash
