"""One run, from a recipe to a saved head."""

import hashlib
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import lightning as L
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment

from decode.console import log, out
from decode.questions import write_questions
from decode.selfcheck import load_target
from decode.source import ModelSource
from heads.errors import require
from trainer.card import generate_command
from trainer.checkpoints import Checkpoints, read_checkpoint
from trainer.data import turns
from trainer.data.batches import TrainBatch, collate, plan_batches
from trainer.data.chats import ChatFile
from trainer.data.prepare import Preparation
from trainer.data.shards import Sample
from trainer.features import FeatureSource
from trainer.meter import Meter
from trainer.module import HeadModule
from trainer.recipe import Recipe
from trainer.run_folder import RunFolder
from trainer.start import count_labels, first_head
from trainer.tracking import wandb_run
from trainer.validation import Validation


def fit(recipe: Recipe, output: Path, resume: bool = False) -> None:
    require(os.environ.get("WORLD_SIZE", "1") == "1", "fit trains on one device. Start it without a launcher.")
    run = RunFolder(output)
    run.check(recipe, resume)
    checkpoint = read_checkpoint(run.checkpoint)
    if checkpoint and checkpoint["finished"]:
        require(run.head.exists(), f"The run has finished, and {run.head} is gone. Delete {run.checkpoint} to retrain.")
        best = checkpoint["callbacks"][Validation.__name__]["best"]
    else:
        best = _run(recipe, run)
    out.print(f"Acceptance length {best:.3f} on {recipe.validation.prompts} held-out prompts. Use the head with:")
    out.print(f"  {generate_command(recipe, run.head)}")


def _run(recipe: Recipe, run: RunFolder) -> float:
    # Whatever can be refused is refused here, before the weights load.
    source = ModelSource(recipe.target.model, recipe.target.dtype)
    head = first_head(recipe, source.spec)
    if recipe.data.path is None:
        turns.user_turn_start(source)
    given = None if recipe.data.path is None else ChatFile(recipe.data, source, recipe.seed)

    with wandb_run(recipe, run.path) as logger:
        target = load_target(source)
        run.save_recipe(recipe)
        features = FeatureSource(target, head.taps, recipe.train.feature_cache_gib)
        preparation = Preparation(recipe, target, run.data)
        chats = preparation.invent_chats() if given is None else given
        held_out = preparation.hold_out(chats)
        write_questions(run.questions, held_out)
        samples = preparation.samples(chats, held_out, features)

        counts = count_labels(samples, source.spec.vocab_size)
        log.print(f"Training on {counts.sum():,} reply tokens in {len(samples):,} samples")
        if not recipe.train.warm_start:
            head.start_from(counts, target.lm_head.weight)
        validation = Validation(recipe, target, held_out, run.head)
        _train(HeadModule(head, target, features, recipe.train), samples, recipe, run, logger, validation)
        logger.experiment.summary["best_acceptance_length"] = validation.best
    return validation.best


def _train(
    module: HeadModule,
    samples: Sequence[Sample],
    recipe: Recipe,
    run: RunFolder,
    logger: Logger,
    validation: Validation,
) -> None:
    config, target = recipe.train, module.target
    plan = plan_batches(samples, config, recipe.seed)
    steps = -(-len(plan) // config.accumulate)
    data_hash = hashlib.sha256(b"".join(sample.key for sample in samples)).hexdigest()
    # Lightning's banners, and its use of a class that torch has deprecated, are nothing that a user can act on.
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*LeafSpec")
    trainer = L.Trainer(
        accelerator=target.device.type,
        devices=1,
        plugins=[LightningEnvironment()],  # or Lightning takes a SLURM or MPI job for a request to distribute
        precision="bf16-mixed" if target.dtype.itemsize == 2 else "32-true",
        max_steps=steps,
        accumulate_grad_batches=config.accumulate,
        logger=logger,
        log_every_n_steps=max(1, min(10, steps // 20)),
        callbacks=[Meter(), validation, Checkpoints(run.checkpoint, config.checkpoint_steps, data_hash)],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )

    def batches() -> Iterator[TrainBatch]:
        """All epochs are one to Lightning, so a resumed run finds its place from the step alone."""
        for number in range(trainer.global_step * config.accumulate, steps * config.accumulate):
            yield collate(plan[number % len(plan)], samples)

    trainer.fit(module, batches(), ckpt_path=run.checkpoint if run.checkpoint.exists() else None)
