"""One run, from a recipe to a saved head."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment

from decode.console import log, out
from decode.questions import write_questions
from decode.selfcheck import load_target
from decode.source import ModelSource
from heads import build_head
from heads.errors import require
from trainer.card import generate_command
from trainer.checkpoints import Checkpoints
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
from trainer.tracking import wandb_run
from trainer.validation import Validation


def fit(recipe: Recipe, output: Path, resume: bool = False) -> None:
    # Whatever can be refused is refused here, before the weights load.
    require(os.environ.get("WORLD_SIZE", "1") == "1", "fit trains on one device. Start it without a launcher.")
    run = RunFolder(output)
    run.check(recipe, resume)
    source = ModelSource(recipe.target.model, recipe.target.dtype)
    torch.manual_seed(recipe.seed)
    head = build_head(recipe.head, source.spec)
    if recipe.data.path is None:
        turns.user_turn_start(source)
    given = None if recipe.data.path is None else ChatFile(recipe.data, recipe.seed)

    with wandb_run(recipe, output) as logger:
        target = load_target(source)
        run.save_recipe(recipe)
        features = FeatureSource(target, head.taps, recipe.train.feature_cache_gib)
        preparation = Preparation(recipe, target, run.data)
        chats = preparation.invent_chats() if given is None else given
        held_out = preparation.hold_out(chats)
        write_questions(run.questions, held_out)
        samples = preparation.samples(chats, held_out, features)

        counts = count_labels(samples, source.spec.vocab_size)
        head.start_from(counts, target.lm_head.weight)
        coverage = counts[head.token_ids].sum() / counts.sum()
        log.print(f"{len(samples):,} samples, {counts.sum():,} reply tokens, {coverage:.1%} in the draft vocabulary")

        validation = Validation(recipe, target, held_out, run.head)
        _train(HeadModule(head, target, features, recipe.train), samples, recipe, run, logger, validation)
        logger.experiment.summary["best_acceptance_length"] = validation.best

    out.print(f"Acceptance length {validation.best:.3f} on {len(held_out)} held-out prompts. Use the head with:")
    out.print(f"  {generate_command(recipe, run.head)}")


def count_labels(samples: Sequence[Sample], vocab_size: int) -> torch.Tensor:
    counts = torch.zeros(vocab_size, dtype=torch.int64)
    for sample in samples:
        labels = sample.tokens[sample.supervised].long()
        counts.index_add_(0, labels, torch.ones_like(labels))
    return counts


def _train(
    module: HeadModule,
    samples: Sequence[Sample],
    recipe: Recipe,
    run: RunFolder,
    logger: Logger,
    validation: Validation,
) -> None:
    config, target = recipe.train, module.target
    plan = plan_batches([len(sample.tokens) for sample in samples], config.batch_tokens, config.epochs, recipe.seed)
    steps = -(-len(plan) // config.accumulate)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    trainer = L.Trainer(
        accelerator=target.device.type,
        devices=1,
        plugins=[LightningEnvironment()],  # or Lightning takes a SLURM or MPI job for a request to distribute
        precision="bf16-mixed" if target.dtype.itemsize == 2 else "32-true",
        max_steps=steps,
        accumulate_grad_batches=config.accumulate,
        logger=logger,
        log_every_n_steps=max(1, min(10, steps // 20)),
        callbacks=[Meter(), validation, Checkpoints(run.checkpoint, config.checkpoint_steps)],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )

    def batches() -> Iterator[TrainBatch]:
        """All epochs are one to Lightning, so a resumed run finds its place from the step alone."""
        for number in range(trainer.global_step * config.accumulate, steps * config.accumulate):
            yield collate(plan[number % len(plan)], samples)

    trainer.fit(module, batches(), ckpt_path=run.checkpoint if run.checkpoint.exists() else None)
