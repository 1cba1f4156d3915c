"""One run, from a recipe to saved heads. Every rank runs all of this."""

import json
import sys
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import lightning as L

from decode.console import log, out
from decode.questions import Question, write_questions
from decode.selfcheck import load_target
from decode.source import ModelSource, check_takes_heads
from heads import Head
from heads.errors import require
from heads.files import write_json
from trainer import export, host_memory, results
from trainer.card import generate_command
from trainer.checkpoints import Checkpoints, newest_checkpoint, read_checkpoint
from trainer.cluster import Cluster
from trainer.data import turns
from trainer.data.chats import ChatFile
from trainer.data.plan import plan_steps, rank_batches
from trainer.data.prepare import Preparation
from trainer.data.server import ReplyServer
from trainer.data.shards import Samples
from trainer.features import FeatureSource
from trainer.meter import Meter
from trainer.module import HeadModule
from trainer.objective import taps_needed
from trainer.ranks import Ranks
from trainer.recipe import Lineup
from trainer.run_folder import RunFolder
from trainer.start import first_heads
from trainer.stopwatch import BATCHES
from trainer.tracking import Charts, wandb_run
from trainer.validation import Validation


def fit(lineup: Lineup, output: Path, resume: bool = False) -> None:
    host_memory.limit_kernel_caches()
    run, cluster = RunFolder(output), Cluster(lineup.shared)
    leads = cluster.rank == 0
    log.quiet = not leads
    with ExitStack() as leader_only:
        if leads:
            leader_only.enter_context(run.claimed())
        run.check(lineup, resume)
        checkpoint = newest_checkpoint(run)
        finished = checkpoint is not None and read_checkpoint(checkpoint)["finished"]
        for folder in map(run.head, lineup.recipes if finished else ()):
            require(folder.exists(), f"The run has finished, and {folder} is gone. Delete its checkpoints to retrain.")
        if not (finished and run.results.exists()):
            Fit(lineup, run, cluster, resume, checkpoint).to_the_end(leader_only)
        if leads:
            _summarise(lineup, run)
            export.export_asked(lineup, run)


class Fit:
    def __init__(self, lineup: Lineup, run: RunFolder, cluster: Cluster, resume: bool, checkpoint: Path | None) -> None:
        """Whatever can be refused is refused here, or in `_inputs`, before the weights load."""
        self.lineup, self.recipe, self.run, self.cluster = lineup, lineup.shared, run, cluster
        self.resume, self.checkpoint, self.charts = resume, checkpoint, Charts()
        target, data = self.recipe.target, self.recipe.data
        self.source = ModelSource(target.model, target.dtype, target.adapter, cluster.devices)
        check_takes_heads(self.source.spec)
        self.heads: dict[str, Head] = first_heads(lineup, self.source.spec)
        # `lineup` is kept as it was asked for, so that the same command resumes it.
        self.recipes = {name: replace(lineup.recipes[name], head=head.config) for name, head in self.heads.items()}
        export.check_asked(lineup, self.heads)
        if data.path is None:
            turns.user_turn_start(self.source)

    def to_the_end(self, leader_only: ExitStack) -> None:
        with self.cluster.running() as (trainer, ranks):
            self.run.check_shared(ranks)
            turns.pin_clock(self.source, self.run.start_time(ranks, self.resume))
            given, server = self._inputs()
            if ranks.leads:
                self.charts = leader_only.enter_context(wandb_run(self.lineup, self.run.path, self.resume))
            taps = [tap for name, head in self.heads.items() for tap in taps_needed(head, self.recipes[name])]
            features = FeatureSource(load_target(self.source), taps)
            host_memory.release()
            samples, held_out = self._prepare(Preparation(self.recipe, features, self.run, ranks, server), given)
            module, checkpoints = self._train(trainer, ranks, features, samples, held_out)

        if not ranks.leads:  # with status 0 also when stopped, or the launcher would kill the leader mid-sentence
            return
        if module.step < module.steps:
            log.print(f"Saved after step {module.step} of {module.steps}. Add --resume to go on.")
            sys.exit(128 + checkpoints.stop.signal)
        rows = results.measure(self.lineup, features.target, held_out, self.run, checkpoints.validation.curves)
        if len(rows) > 1:
            results.plot(rows, self.run.plot)
        self.charts.log_results(rows, self.run.plot if len(rows) > 1 else None)
        if self.recipe.wandb.log_head:
            self.charts.log_heads({name: self.run.head(name) for name in self.heads})
        write_json(self.run.results, {"heads": rows})

    def _inputs(self) -> tuple[ChatFile | None, ReplyServer | None]:
        data = self.recipe.data
        server = ReplyServer(data.server, data.server_model, self.source, data.batch_size) if data.server else None
        return None if data.path is None else ChatFile(data, self.source, self.recipe.seed), server

    def _prepare(self, preparation: Preparation, given: ChatFile | None) -> tuple[Samples, list[Question]]:
        if preparation.ranks.leads:
            self.run.results.unlink(missing_ok=True)
            self.run.save_recipe(self.lineup)
        chats = preparation.invent_chats() if given is None else given
        held_out = preparation.hold_out(chats, None if given is None else given.category)
        return preparation.samples(chats, held_out), held_out

    def _train(
        self, trainer: L.Trainer, ranks: Ranks, features: FeatureSource, samples: Samples, held_out: list[Question]
    ) -> tuple[HeadModule, Checkpoints]:
        config, recipes, target = self.recipe.train, self.recipes, features.target
        steps = plan_steps(samples.lengths, samples.labels, config, self.recipe.seed)
        log.print(f"Training on {sum(samples.labels):,} reply tokens in {len(samples):,} samples")
        if ranks.count > (usual := sum(map(len, steps[0]))):
            log.print(f"A step has about {usual} samples for {ranks.count} ranks. Raise train.accumulate to use them.")
        for name, head in self.heads.items():
            if not recipes[name].train.warm_start:
                head.start_from(samples.label_counts, target.embed, target.output_matrix, target.read_one)

        module = HeadModule(self.heads, recipes, features, ranks, len(steps))
        validation = Validation(module, held_out, self.run, self.charts)
        checkpoints = Checkpoints(
            self.run, config.checkpoint_steps, f"{target.weights_hash} {samples.hash}", validation
        )
        if self.checkpoint:
            checkpoints.restore(module, self.checkpoint)
        if ranks.leads:
            write_questions(self.run.questions, held_out)
        host_memory.release()
        if module.step < module.steps:
            trainer.callbacks += [Meter(module, self.charts), validation, checkpoints]  # type: ignore[attr-defined]
            strides = {recipe.train.anchor_stride for recipe in recipes.values()}
            batches = rank_batches(steps, module.step, samples, strides, ranks, trainer.accumulate_grad_batches)
            trainer.fit(module, module.stopwatch.timed(BATCHES, batches))
        return module, checkpoints


def _summarise(lineup: Lineup, run: RunFolder) -> None:
    rows = json.loads(run.results.read_bytes())["heads"]
    fastest, validation = rows[0], lineup.shared.validation
    if len(rows) > 1:
        out.print(results.table(rows))
        out.print(f"The plot is in {run.plot}. The fastest here is {fastest['name']}.")
    out.print(
        f"Acceptance length {fastest['acceptance_length']:.3f} on {validation.prompts} held-out prompts, and "
        f"{fastest['speedup']:.2f} times plain decoding's speed. Use the head with:"
    )
    out.print(f"  {generate_command(asdict(lineup.shared.target), run.head(fastest['name']))}")
