"""One run, from a recipe to saved heads."""

import hashlib
import json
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
from decode.replay import Replay
from decode.selfcheck import load_target
from decode.source import ModelSource
from heads.errors import require
from heads.files import write_json
from trainer import results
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
from trainer.precision import mixes_precision
from trainer.recipe import Lineup, Recipe, about_head
from trainer.run_folder import RunFolder
from trainer.start import count_labels, first_head
from trainer.tracking import log_results, wandb_run
from trainer.validation import Validation


def fit(lineup: Lineup, output: Path, resume: bool = False) -> None:
    require(os.environ.get("WORLD_SIZE", "1") == "1", "fit trains on one device. Start it without a launcher.")
    run = RunFolder(output)
    run.check(lineup, resume)
    checkpoint = read_checkpoint(run.checkpoint)
    finished = checkpoint is not None and checkpoint["finished"]
    for folder in map(run.head, lineup.recipes if finished else ()):
        require(folder.exists(), f"The run has finished, and {folder} is gone. Delete {run.checkpoint} to retrain.")
    if not (finished and run.results.exists()):
        run.results.unlink(missing_ok=True)
        _run(lineup, run)

    rows = json.loads(run.results.read_bytes())["heads"]
    fastest, validation = rows[0], lineup.shared.validation
    if len(rows) > 1:
        out.print(results.table(rows))
        out.print(f"The plot is in {run.plot}. The fastest here is {fastest['name']}.")
    out.print(
        f"Acceptance length {fastest['acceptance_length']:.3f} on {validation.prompts} held-out prompts, and "
        f"{fastest['speedup']:.2f} times plain decoding's speed. Use the head with:"
    )
    out.print(f"  {generate_command(lineup.shared, run.head(fastest['name']))}")


def _run(lineup: Lineup, run: RunFolder) -> None:
    # Whatever can be refused is refused here, before the weights load.
    recipe = lineup.shared
    source = ModelSource(recipe.target.model, recipe.target.dtype)
    heads = {}
    for name, own in lineup.recipes.items():
        with about_head(name):
            heads[name] = first_head(own, source.spec)
    if recipe.data.path is None:
        turns.user_turn_start(source)
    given = None if recipe.data.path is None else ChatFile(recipe.data, source, recipe.seed)

    with wandb_run(lineup, run.path) as logger:
        target = load_target(source)
        run.save_recipe(lineup)
        taps = [tap for head in heads.values() for tap in head.taps]
        features = FeatureSource(target, taps, recipe.train.feature_cache_gib)
        preparation = Preparation(recipe, target, run.data)
        chats = preparation.invent_chats() if given is None else given
        held_out = preparation.hold_out(chats, None if given is None else given.category)
        write_questions(run.questions, held_out)
        samples = preparation.samples(chats, held_out, features)

        counts = count_labels(samples, source.spec.vocab_size)
        log.print(f"Training on {counts.sum():,} reply tokens in {len(samples):,} samples")
        for name, head in heads.items():
            if not lineup.recipes[name].train.warm_start:
                head.start_from(counts, target.embed, target.output_matrix)
        prompts = [source.chat_ids(question.messages()) for question in held_out]
        validation = Validation(lineup, Replay(target, prompts, recipe.validation.params, taps), held_out, run)
        _train(HeadModule(heads, lineup.recipes, target, features), samples, recipe, run, logger, validation)

        rows = results.measure(lineup, target, held_out, run, validation.curves)
        if len(rows) > 1:
            results.plot(rows, run.plot)
        log_results(logger, rows, run.plot if len(rows) > 1 else None)
        write_json(run.results, {"heads": rows})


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
    strides = {objective.stride for objective in module.objectives.values()}
    steps = -(-len(plan) // config.accumulate)
    data_hash = hashlib.sha256(b"".join(sample.key for sample in samples)).hexdigest()
    # Lightning's banners, and its use of a class that torch has deprecated, are nothing that a user can act on.
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*LeafSpec")
    trainer = L.Trainer(
        accelerator=target.device.type,
        devices=1,
        plugins=[LightningEnvironment()],  # or Lightning takes a SLURM or MPI job for a request to distribute
        precision="bf16-mixed" if mixes_precision(recipe.target.dtype, target.device) else "32-true",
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
            yield collate(plan[number % len(plan)], samples, strides, number)

    trainer.fit(module, batches(), ckpt_path=run.checkpoint if run.checkpoint.exists() else None)
