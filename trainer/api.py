"""Trains from Python: `fit` does the whole run, and `prepare` returns a module for the user's own Lightning Trainer."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning as L

from spec_common.errors import require
from trainer import host_memory
from trainer.callbacks.checkpoint import TrainingState
from trainer.callbacks.validation import Validation
from trainer.config.recipe_layers import default_output
from trainer.data.collate import TrainBatch
from trainer.distributed.collectives import Ranks
from trainer.distributed.launch import Cluster
from trainer.reporting.logger import MetricsLogger
from trainer.run import Fit, Prepared, run_to_the_end
from trainer.run_dir import RunDir
from trainer.training.module import HeadModule
from trainer.training.rounds import Round

Overrides = Mapping[str, Any]  # recipe keys, nested or with dots, as in {"train.lr": 1e-3}


def fit(
    recipe: str | Path, output: str | Path | None = None, overrides: Overrides | None = None, resume: bool = False
) -> Path:
    """Does what `headstart fit` does. Returns the folder of the head, or of the fastest of several."""
    run = RunDir(Path(output or default_output(recipe)))
    return run_to_the_end(run.load_recipe(str(recipe), overrides or {}, resume), run.path, resume)


def prepare(
    recipe: str | Path, output: str | Path | None = None, overrides: Overrides | None = None, resume: bool = False
) -> L.LightningModule:
    """Loads the target and prepares the data. Returns a module that supplies its own batches.

    The module saves its best head in `output`.
    """
    host_memory.limit_kernel_caches()
    run = RunDir(Path(output or default_output(recipe)))
    multi_head = run.load_recipe(str(recipe), {**(overrides or {}), "parallel.ranks": 1}, resume)
    require(
        multi_head.shared.target.tensor_parallel == 1,
        "target.tensor_parallel does not work with your own Trainer. Set target.gpus instead, or call `fit`.",
    )
    cluster = Cluster(multi_head.shared)
    require(
        cluster.zero is None, "The keys under parallel do not work with your own Trainer. Remove them, or call `fit`."
    )
    require(
        not any(config.exports or config.wandb.log_head for config in multi_head.recipes.values()),
        "export and wandb.log_head work only with `fit`. Remove them, and run `headstart export` later.",
    )
    require(not multi_head.shared.minutes, "minutes works only with `fit`. Set it to null, and set data.chats.")
    with run.claimed():
        run.check_and_repair(multi_head, resume)
        job = Fit(multi_head, run, cluster, resume, None, Round(size={}))
        return SelfContainedModule(job, job.prepare(Ranks(device=cluster.devices[0])))


class SelfContainedModule(HeadModule):
    """Adds the batches, the validation and the resume state that `fit` would otherwise supply."""

    def __init__(self, job: Fit, prepared: Prepared) -> None:
        super().__init__(job.heads, job.recipes, prepared.hidden_states, prepared.ranks, len(prepared.steps))
        self.prepared = prepared
        self.accumulate = job.recipe.train.accumulate
        self.validation = Validation(
            self, prepared.held_out, prepared.template_kwargs, job.run, _TrainerLoggers(self), prepared.starts
        )

    def setup(self, stage: str) -> None:
        """Refuses a Trainer whose settings contradict the recipe."""
        trainer = self.trainer
        require(trainer.world_size == 1, "This module trains on one device. Set devices=1, or call `trainer.fit`.")
        require(
            trainer.strategy.root_device.type == self.target.device.type,
            f"The target is on {self.target.device}. Give the Trainer that accelerator.",
        )
        require(
            trainer.accumulate_grad_batches == self.accumulate,
            f"The recipe's train.accumulate is {self.accumulate}. Set accumulate_grad_batches to that too.",
        )
        require(
            trainer.precision == "32-true" and not trainer.gradient_clip_val,
            "The recipe decides precision and clipping. Leave the Trainer's precision and gradient_clip_val unset.",
        )

    def configure_callbacks(self) -> Sequence[L.Callback]:
        return [self.validation]

    def train_dataloader(self) -> Iterator[TrainBatch]:
        """Returns the batches of all the recipe's epochs, as a single Lightning epoch."""
        return self.prepared.batches(self, self.accumulate)

    def training_step(self, batch: TrainBatch, index: int) -> dict[str, Any]:
        outputs = super().training_step(batch, index)
        self.log("train/loss", outputs["loss"].detach(), prog_bar=True, batch_size=1)
        return outputs

    def on_train_epoch_end(self) -> None:
        self.trainer.should_stop = True

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["headstart"] = list(TrainingState.capture(self, self.validation))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        TrainingState(*checkpoint["headstart"]).restore(self, self.validation)


class _TrainerLoggers(MetricsLogger):
    """Sends validation metrics to the loggers of the user's Trainer."""

    def __init__(self, module: L.LightningModule) -> None:
        self.module = module

    def log(self, values: Mapping[str, float], step: int) -> None:
        self.module.log_dict(dict(values), logger=False, batch_size=1)  # for callbacks that monitor one
        for logger in self.module.loggers:  # at once, and not only in the steps at which the Trainer logs
            logger.log_metrics(dict(values), step)
