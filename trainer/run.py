"""Carries out one run, from a recipe to saved heads. Every rank executes all of this module."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from pathlib import Path

import lightning as L
from torch.distributed.device_mesh import DeviceMesh

from decode.core.host_memory import release_freed_memory
from decode.eval.prompts import Question, read_questions, write_questions
from decode.model.checkpoint import ModelCheckpoint
from decode.model.description import check_takes_heads
from decode.model.loading.loader import load_target
from decode.model.target import Target
from heads import Head
from spec_common.console import log, run_clock
from spec_common.data.template_kwargs import TemplateKwargs
from spec_common.errors import require
from trainer import export, host_memory
from trainer.callbacks.checkpoint import Checkpoints
from trainer.callbacks.progress import ProgressCallback
from trainer.callbacks.validation import Validation
from trainer.checkpoint_file import newest_checkpoint, read_checkpoint
from trainer.config.first_rows import recorded_rows
from trainer.config.multi_head import MultiHeadConfig
from trainer.data import chat_samples
from trainer.data.collate import TrainBatch
from trainer.data.generation.remote import RemoteReplyGenerator
from trainer.data.generation.shared_target import on_first_rank
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.prepare import Preparation
from trainer.data.sampler import Step, plan_steps, rank_batches
from trainer.data.shards import Samples
from trainer.data.sources import UserData
from trainer.data.split import Prompts, hold_out
from trainer.distributed.collectives import Ranks
from trainer.distributed.launch import Cluster
from trainer.reporting import results
from trainer.reporting.advice import warn_of_low_coverage
from trainer.reporting.html_report import write_report
from trainer.reporting.logger import MetricsLogger, open_logger
from trainer.reporting.summary import summarise
from trainer.run_dir import RunDir
from trainer.time_budget import Pilot, TimeBudget
from trainer.training.flops import Flops
from trainer.training.forecast import Forecast, Rates, Workload
from trainer.training.head_init import StartingHead, best_heads, first_heads, starting_heads, with_wanted_vocabulary
from trainer.training.loss import HeadLoss, taps_needed
from trainer.training.module import HeadModule
from trainer.training.rounds import Round, can_extend, choose_round
from trainer.training.timers import BATCHES

CACHE_MARGIN = 0.8  # Later chats may be longer than a pilot's, so they are sized for this share of the cache's room.


def run_to_the_end(
    multi_head: MultiHeadConfig, output: Path, resume: bool = False, started: float | None = None
) -> Path:
    """Trains, resumes or extends a run, and returns the folder of the fastest head.

    Only rank 0 knows which that is. The recipe's `minutes` count from `started`, by `time.monotonic`, or else from now.
    """
    started = started or time.monotonic()
    host_memory.limit_kernel_caches()
    run = RunDir(output)
    cluster = Cluster(multi_head.shared)
    is_rank_zero = cluster.rank == 0
    log.quiet = not is_rank_zero
    with ExitStack() as rank_zero_stack:
        rank_zero_stack.callback(run_clock.reset)
        if is_rank_zero:
            rank_zero_stack.enter_context(run.claimed())
        checkpoint = newest_checkpoint(run) if resume else None
        run.check_and_repair(multi_head, resume, can_extend(multi_head.shared, checkpoint))
        this_round = choose_round(multi_head.shared, run, checkpoint)
        finished = checkpoint is not None and read_checkpoint(checkpoint)["finished"]
        if finished:
            _check_heads_exist(multi_head, run)
        if this_round.is_new or not (finished and run.results.exists()):
            Fit(multi_head, run, cluster, resume, checkpoint, this_round).train_and_report(rank_zero_stack, started)
        if is_rank_zero:
            fastest = summarise(multi_head, run)
            export.export_asked(multi_head, run)
            return fastest
    return run.head(next(iter(multi_head.recipes)))


def _check_heads_exist(multi_head: MultiHeadConfig, run: RunDir) -> None:
    for name in multi_head.recipes:
        folder = run.head(name)
        require(folder.exists(), f"The run has finished, but {folder} is missing. Delete its checkpoints to retrain.")


@dataclass
class Prepared:
    """Holds everything that training needs, apart from the heads."""

    ranks: Ranks
    hidden_states: HiddenStateSource
    samples: Samples
    held_out: list[Question]
    steps: list[Step]
    template_kwargs: list[TemplateKwargs]  # the sets of variables that the chats were rendered with
    starts: dict[str, StartingHead]  # of the heads that are trained already; validation takes them out

    def batches(self, module: HeadModule, batches_per_step: int) -> Iterator[TrainBatch]:
        """Returns this rank's batches for the steps that are still to be taken."""
        strides = {recipe.train.anchor_stride for recipe in module.recipes.values()}
        return rank_batches(self.steps, module.step, self.samples, strides, self.ranks, batches_per_step)


class Fit:
    """Builds the heads, prepares the data, trains and reports.

    Bad input is refused in the constructor or early in `prepare`, before the target's weights load.
    """

    def __init__(
        self,
        multi_head: MultiHeadConfig,
        run: RunDir,
        cluster: Cluster,
        resume: bool,
        checkpoint: Path | None,
        this_round: Round,
    ) -> None:
        self.multi_head = multi_head
        self.recipe = multi_head.shared
        self.run = run
        self.cluster = cluster
        self.resume = resume
        self.checkpoint = checkpoint
        self.round = this_round
        self.metrics_logger = MetricsLogger()
        self.budget: TimeBudget | None = None
        target = self.recipe.target
        data = self.recipe.data
        self.source = self._open_target()
        check_takes_heads(self.source.spec)
        if target.tensor_parallel > 1:
            self.source.plan_shards(target.tensor_parallel)
        self.extends = this_round.earlier is not None  # whether the run has finished before
        if self.extends:
            this_round.check_can_train(run, self.source.weights_hash)
        spec = self.source.spec
        self.heads: dict[str, Head] = (
            best_heads(multi_head, run, spec) if self.extends else first_heads(multi_head, spec)
        )
        # `multi_head` is kept as it was asked for, so that the same command resumes it.
        self.recipes = {name: replace(multi_head.recipes[name], head=head.config) for name, head in self.heads.items()}
        export.check_asked(multi_head, self.heads)
        if not data.sources:
            chat_samples.user_turn_start(self.source)

    def _open_target(self, mesh: DeviceMesh | None = None) -> ModelCheckpoint:
        target = self.recipe.target
        source = ModelCheckpoint(
            target.model,
            target.dtype,
            target.adapter,
            self.cluster.devices,
            revision=target.revision,
            tensor_parallel=mesh,
        )
        source.chat = source.chat.with_template_kwargs(self.recipe.data.chat_template_kwargs)
        return source

    def train_and_report(self, rank_zero_stack: ExitStack, started: float) -> None:
        with self.cluster.running(zero_leaf_class=HeadLoss) as (trainer, ranks):
            if self.recipe.minutes:
                self.budget = TimeBudget(self.multi_head, self.run, ranks, started)
                run_clock.deadline = None if self.budget.is_resumed else self.budget.deadline
            prepared = self.prepare(ranks, lambda: self._open_logger(rank_zero_stack))
            module, checkpoints = self._train(trainer, prepared)
            report = partial(self._report, prepared, checkpoints.validation)
            if ranks.mesh and ranks.group == 0 and module.step == module.steps:  # Decoding takes the whole group.
                on_first_rank(module.target, report)

        # The other ranks exit with status 0 even after a signal. Otherwise the launcher would kill rank 0 too early.
        if not ranks.leads:
            return
        if module.step < module.steps:
            log.print(f"Saved after step {module.step} of {module.steps}. Add --resume to continue.")
            sys.exit(128 + checkpoints.stop.signal)
        if not ranks.mesh:
            report()

    def _report(self, prepared: Prepared, validation: Validation) -> None:
        """Benchmarks the saved heads, and writes the results and the report."""
        target = prepared.hidden_states.target
        held_out = prepared.held_out
        whole_replay = partial(validation.whole_replay, held_out)
        rows, mtp_rows = results.measure(self.multi_head, target, held_out, self.run, validation.curves, whole_replay)
        for row in rows:
            if row["name"] in validation.baselines:
                row |= validation.baselines[row["name"]].results()
        plot = self.run.plot if len(rows) > 1 else None
        if plot:
            results.plot(rows, plot)
        self.metrics_logger.log_results(rows, plot, mtp_rows)
        if self.recipe.wandb.log_head:
            self.metrics_logger.log_heads({name: self.run.head(name) for name in self.heads})
        write_report(self.multi_head, target, held_out, self.run, rows, mtp_rows)
        self.run.save_results(rows, mtp_rows)

    def prepare(self, ranks: Ranks, before_loading: Callable[[], None] = lambda: None) -> Prepared:
        """Loads the target, prepares the samples and plans the steps. Rank 0 calls `before_loading` first."""
        self.run.check_shared(ranks)
        if ranks.mesh:
            self.source = self._open_target(ranks.mesh)
        chat_samples.pin_clock(self.source, self.run.start_time(ranks, self.resume))
        data = self.recipe.data
        server = (
            RemoteReplyGenerator(data.server, data.server_model, self.source, data.batch_size) if data.server else None
        )
        user_data = UserData(self.recipe, self.source) if data.sources else None
        held_out = self._hold_out(user_data)
        if ranks.leads:
            if any(map(recorded_rows, data.sources)):
                self.run.make_private()
            before_loading()
        taps = [tap for name, head in self.heads.items() for tap in taps_needed(head, self.recipes[name])]
        hidden_states = HiddenStateSource(load_target(self.source), taps, ranks)
        release_freed_memory()

        if ranks.leads and not self.round.is_new:  # A new round leaves a finished run as it is, until it trains.
            self._mark_unfinished()
        preparation = Preparation(self.recipe, hidden_states, self.run, ranks, server, may_change=self.round.is_new)
        make_samples = partial(self._make_samples, preparation, user_data, held_out)
        chats = self._choose_chats(preparation, user_data, make_samples) if self.budget else data.chats
        samples, held_out = make_samples(chats)
        run_clock.later_seconds = None
        if preparation.resumes_earlier_release and self.run.questions.exists():
            held_out = read_questions(self.run.questions)
        self.round = self.round.given(samples, self.recipe)
        steps = self.round.plan(samples, self.recipe)
        log.print(f"Training on {sum(samples.labels):,} reply tokens in {len(samples):,} samples")
        step_samples = sum(len(batch) for batch in steps[self.round.first_step])
        if ranks.count > step_samples:
            log.print(
                f"A step has only about {step_samples} samples for {ranks.count} ranks. "
                "Raise train.accumulate to keep every rank busy."
            )
        starts = self._initialise_heads(samples, hidden_states.target)
        template_kwargs = [self.source.chat.template_kwargs]
        if user_data is not None and not preparation.resumes_earlier_release:
            template_kwargs = user_data.template_kwargs.most_common()
        return Prepared(ranks, hidden_states, samples, held_out, steps, template_kwargs, starts)

    def _hold_out(self, user_data: UserData | None) -> list[Question]:
        """Returns the held-out prompts, or none if the target has yet to invent the chats that they come from."""
        if self.extends:  # Choosing again might hold out rows that the head has learnt.
            return read_questions(self.run.questions)
        return [] if user_data is None else hold_out(user_data.questions, self.source, self.recipe)

    def _mark_unfinished(self) -> None:
        self.run.results.unlink(missing_ok=True)
        self.run.save_recipe(self.multi_head)

    def _make_samples(
        self, preparation: Preparation, user_data: UserData | None, held_out: list[Question], num_chats: int | None
    ) -> tuple[Samples, list[Question]]:
        """Returns the samples of that many chats, or of all the user's, and the held-out prompts."""
        if user_data is not None and num_chats:
            user_data.limit_to(num_chats)
        forecast = self._forecast(preparation.hidden_states, (num_chats or 0) if user_data is None else len(user_data))
        if user_data is not None:
            run_clock.later_seconds = forecast.training
            return preparation.samples(user_data, held_out), held_out
        run_clock.later_seconds = forecast.replies + forecast.training
        invented = preparation.generate_chats(num_chats or 0)
        if not self.extends:
            held_out = hold_out(starmap(Prompts(self.source).opening, invented), self.source, self.recipe)
        run_clock.later_seconds = forecast.training
        return preparation.samples([chat for chat, _ in invented], held_out), held_out

    def _forecast(self, hidden_states: HiddenStateSource, chats: int) -> Forecast:
        target = hidden_states.target
        flops = Flops(target, hidden_states.taps, self.heads, self.recipes)
        rates = Rates.measure(self.recipe, target.device, self.cluster.count)
        return Forecast.of(self.recipe, Workload.assumed(self.recipe, chats), flops, rates)

    def _choose_chats(
        self, preparation: Preparation, user_data: UserData | None, make_samples: Callable[[int], object]
    ) -> int | None:
        """Returns how many chats the time allows. If nothing is generated, the data is taken whole."""
        assert self.budget
        data = self.recipe.data
        if data.replies == "data" or (user_data is not None and not user_data.has_chats):
            return data.chats
        if not (data.server or self.budget.is_resumed):
            preparation.local_generator.load()  # Its time must not count as that of generating.

        def run_pilot(chats: int) -> Pilot:
            generator = preparation.generator
            generator.num_needed = generator.num_generated = 0
            make_samples(chats)
            needed, generated = preparation.count_texts()
            room = CACHE_MARGIN * chats / preparation.cache_share if preparation.cache_share else math.inf
            return Pilot(new_chats=chats * generated / max(needed, 1), max_chats=room)

        return self.budget.choose_chats(run_pilot, (data.chats or math.inf) if user_data is None else len(user_data))

    def _initialise_heads(self, samples: Samples, target: Target) -> dict[str, StartingHead]:
        """Chooses each head's draft vocabulary, and a new head's weights. Returns the heads that were trained."""
        counts = samples.label_counts
        for name, head in self.heads.items():
            if not (self.extends or self.recipes[name].train.warm_start):
                head.start_from(counts, target.embed, target.output_matrix, target.hidden_states_of_one)
        starts = starting_heads(self.heads, self.recipes, self.run if self.extends else None)
        for name, recipe in self.multi_head.recipes.items():
            before = self.heads[name]
            head = self.heads[name] = with_wanted_vocabulary(before, recipe.head, counts, target)
            self.recipes[name] = replace(recipe, head=head.config)
            for each in (before, head):  # The held-out loss of a starting head needs them too.
                each.token_counts = counts[each.token_ids.clamp(max=target.vocab_size - 1)]
            if self.extends or recipe.train.warm_start:
                warn_of_low_coverage(name, head, counts, self.run.head(name) if self.extends else None)
        return starts

    def _open_logger(self, rank_zero_stack: ExitStack) -> None:
        if self.checkpoint is None:
            self.run.metrics.unlink(missing_ok=True)
        self.metrics_logger = rank_zero_stack.enter_context(
            open_logger(self.multi_head, self.run.path, self.run.metrics, self.resume)
        )

    def _train(self, trainer: L.Trainer, prepared: Prepared) -> tuple[HeadModule, Checkpoints]:
        module = HeadModule(self.heads, self.recipes, prepared.hidden_states, prepared.ranks, len(prepared.steps))
        module.first_step = self.round.first_step
        validation = Validation(
            module, prepared.held_out, prepared.template_kwargs, self.run, self.metrics_logger, prepared.starts
        )
        if self.budget:
            samples = prepared.samples
            plan = partial(plan_steps, samples.lengths, samples.labels, seed=self.recipe.seed)
            epoch = plan(replace(self.recipe.train, epochs=1))
            module.steps = self.budget.choose_steps(module, samples, epoch, validation.seconds_needed)
            prepared.steps = plan(self.recipe.train, num_steps=module.steps)
        data_hash = f"{module.target.weights_hash} {prepared.samples.hash}"
        checkpoints = Checkpoints(self.run, self.recipe.train.checkpoint_steps, data_hash, validation)
        checkpoints.round = self.round.stored(prepared.samples)
        if self.checkpoint and self.round.is_new:
            checkpoints.begin_round(module, self.checkpoint, then=self._mark_unfinished)
        elif self.checkpoint:
            checkpoints.restore(module, self.checkpoint)
        if prepared.ranks.leads and not self.extends:
            write_questions(self.run.questions, prepared.held_out)
        release_freed_memory()
        if module.step < module.steps:
            callbacks = [ProgressCallback(module, self.metrics_logger), validation, checkpoints]
            trainer.callbacks += callbacks  # type: ignore[attr-defined]
            batches = prepared.batches(module, trainer.accumulate_grad_batches)
            trainer.fit(module, module.stopwatch.timed(BATCHES, batches))
        return module, checkpoints
