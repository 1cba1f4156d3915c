"""Replays held-out replies through the runtime, and saves each head at its best acceptance length."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

import lightning as L
import torch

from decode.core.stats import SpecDecodeStats, acceptance_by_context
from decode.core.tree import MAX_DEPTH, TreeShape
from decode.drafters.base import Drafter
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.registry import BUILT_IN
from decode.eval.prompts import Question
from decode.eval.replay import Replay, Step
from heads import Head
from heads.formats.engines import chain_length
from heads.formats.native import SavedHead
from spec_common.console import log
from spec_common.data.template_kwargs import RECORD_KEY, TemplateKwargs
from trainer.callbacks.baseline import Baseline
from trainer.callbacks.held_out_loss import held_out_loss
from trainer.callbacks.static_tree import accepted_paths, static_tree
from trainer.config.first_rows import recorded_rows
from trainer.config.multi_head import chart
from trainer.config.schema import Recipe
from trainer.data.generation.shared_target import on_first_rank
from trainer.reporting import native_mtp, results
from trainer.reporting.head_folder import save_with_card
from trainer.reporting.logger import MetricsLogger
from trainer.reporting.model_card import Chain, record
from trainer.run_dir import RunDir
from trainer.training.head_init import StartingHead
from trainer.training.module import EveryStep, HeadModule
from trainer.training.precision import serving_copy

Paths = list[list[int]] | None  # those of a static tree


class Validation(EveryStep):
    """Validates the heads. The first rank of each group replays its share of the prompts with an unsharded copy."""

    def __init__(
        self,
        module: HeadModule,
        questions: Sequence[Question],
        template_kwargs: list[TemplateKwargs],
        run: RunDir,
        metrics_logger: MetricsLogger,
        starts: dict[str, StartingHead],
    ) -> None:
        """Generates the held-out replies and copies the heads. Call it before ZeRO shards them.

        `starts` has the heads that are trained already. It is emptied, so that their memory is freed once they are
        measured and beaten.
        """
        self.recipes = module.recipes
        self.target = module.target
        self.ranks = module.ranks
        shared = next(iter(self.recipes.values()))
        self.config = shared.validation
        self.recordings = [source.path for source in shared.data.sources if recorded_rows(source)]
        spec = self.target.source.spec
        self.template_kwargs = template_kwargs
        self.run = run
        self.metrics_logger = metrics_logger
        self.serving_heads = {name: serving_copy(head) for name, head in module.heads.items()}
        self.starts = {name: start._replace(head=serving_copy(start.head)) for name, start in starts.items()}
        starts.clear()
        self.categories = [question.category for question in questions]
        self.numbers = self.ranks.group_share(range(len(questions)))  # of this rank's questions, among all
        self.questions = self.ranks.group_share(questions)
        prompts = [question.prompt(self.target.source) for question in self.questions]
        taps = [tap for head in self.serving_heads.values() for tap in head.taps]
        self.replay = on_first_rank(
            self.target, lambda: Replay.generate(self.target, prompts, self.config.params, taps) if prompts else None
        )
        replies = [request.reply for request in self.replay.recorded] if self.replay else []
        self.reply_tokens = torch.tensor(self._gather([token for reply in replies for token in reply]))
        self.ngram_length = SpecDecodeStats.of(self._gather(self._emitted(BUILT_IN["ngram"]().build(spec)))).length
        # Each validation adds a point to its head's curve: the minutes trained, and the acceptance length.
        self.curves: dict[str, list[tuple[float, float]]] = {name: [] for name in self.serving_heads}
        self.baselines: dict[str, Baseline] = {}

    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        """Measures the heads that are trained already. Each is then the best so far, which training has to beat."""
        if module.step > module.first_step or self.baselines:  # It is resuming.
            return
        for name, start in self.starts.items():
            _, steps = self._replay(name, start.head)
            metrics = self._metrics(name, start.head, steps)
            length = metrics["acceptance_length"]
            parent = start.parent and {"acceptance_length": length} | start.parent
            self.baselines[name] = Baseline.of(steps, metrics["vocabulary_coverage"], parent)
            self.curves[name].append((module.stopwatch.seconds[name] / 60, length))
            if not start.is_saved:  # The charts have a saved head already, at the step that it was saved in.
                self._chart(name, metrics, module.step)
            _print_metrics("Before training", name, metrics)

    def after_step(self, module: HeadModule) -> None:
        # Validations are evenly spaced, and the last one comes at the last step.
        times = self.config.times
        step = module.step - module.first_step
        steps = module.steps - module.first_step
        if step * times // steps == (step - 1) * times // steps:
            return
        for name, head in self.serving_heads.items():
            module.copy_weights(name, head)
            metrics = self.validate(name, head, module.step, module.stopwatch.seconds[name] / 60)
            self._chart(name, metrics, module.step)
            _print_metrics(f"Step {module.step}", name, metrics)

    def validate(self, name: str, head: Head, step: int, minutes: float) -> dict[str, float]:
        """Returns the head's metrics, and saves the head if its acceptance length is the best so far."""
        paths, steps = self._replay(name, head)
        length = SpecDecodeStats.of(each.emitted for each in steps).length
        curve = self.curves[name]  # the same on every rank
        baseline = self.baselines.get(name)
        start = self.starts.pop(name, None)
        if all(length > earlier for _, earlier in curve):
            self._save(name, head, paths, steps, step)
        elif baseline and baseline.gain is None and start and not start.is_saved:
            # The starting head is saved only now, so that a run that fails in its first step may change its recipe.
            self._save(name, start.head, *self._replay(name, start.head), step=0)
        curve.append((minutes, length))
        if baseline:
            baseline.compare(steps)
        return self._metrics(name, head, steps)

    def _replay(self, name: str, head: Head) -> tuple[Paths, list[Step]]:
        """Returns the head's static tree, if the recipe asks for one, and its steps on the prompts of all ranks."""
        tree = self.recipes[name].tree
        paths = self._static_tree(head, tree.shape) if tree.static else None
        local = self.replay.steps(HeadDrafter(head, paths or tree.shape)) if self.replay else []
        steps = self._gather([(self.numbers[each.prompt], each.context, each.emitted) for each in local])
        return paths, [Step(*fields) for fields in steps]

    def _metrics(self, name: str, head: Head, steps: Sequence[Step]) -> dict[str, float]:
        recipe = self.recipes[name]
        acceptance = SpecDecodeStats.of(each.emitted for each in steps)
        by_depth = enumerate(acceptance.by_depth(recipe.tree.depth), start=1)
        by_context = acceptance_by_context((each.context, each.emitted) for each in steps)
        by_category = defaultdict(list)
        for each in steps:
            by_category[self.categories[each.prompt]].append(each.emitted)
        return {
            "acceptance_length": acceptance.length,
            **{f"acceptance_at_depth_{depth}": share for depth, share in by_depth},
            **{f"acceptance_in_{key}": SpecDecodeStats.of(emitted).length for key, emitted in by_category.items()},
            **{f"acceptance_to_context_{bound}": counts.length for bound, counts in by_context.items()},
            "vocabulary_coverage": self._coverage(head),
            "ngram_acceptance_length": self.ngram_length,
            "loss": self._loss(head, recipe),
        }

    def _coverage(self, head: Head) -> float:
        return torch.isin(self.reply_tokens, head.token_ids).float().mean().item()

    def _chart(self, name: str, metrics: dict[str, float], step: int) -> None:
        self.metrics_logger.log({chart(name, f"val/{key}"): value for key, value in metrics.items()}, step)

    def whole_replay(self, questions: Sequence[Question]) -> Replay:
        """Returns a replay of all the held-out questions, of which a rank may have recorded only its share."""
        if self.replay and len(self.questions) == len(questions):
            return self.replay
        prompts = [question.prompt(self.target.source) for question in questions]
        return Replay.generate(self.target, prompts, self.config.params, taps=())

    def seconds_needed(self) -> float:
        """Estimates the time of all validations and of the final timing, by doing a little of each."""
        return on_first_rank(self.target, self._time_a_little) or 0.0

    def _time_a_little(self) -> float:
        if self.replay is None:
            return 0.0
        start = time.perf_counter()
        for name, head in self.serving_heads.items():
            recipe = self.recipes[name]
            self._emitted(HeadDrafter(head, recipe.tree.shape))
            held_out_loss(head, recipe, self.replay)
        validation_seconds = time.perf_counter() - start
        # An untrained head takes about twice the steps of a trained one, but a trained one is replayed as a chain too.
        single_replays = native_mtp.num_drafters(self.target.source.spec) + len(self.starts)
        replays = self.config.times + single_replays / len(self.recipes)
        return replays * validation_seconds + results.seconds_needed(self.config, self.replay, len(self.recipes))

    def _loss(self, head: Head, recipe: Recipe) -> float:
        """Returns the mean of the ranks' losses, weighted by their numbers of reply tokens."""
        own = []
        if self.replay:
            num_tokens = sum(len(request.reply) for request in self.replay.recorded)
            own.append((held_out_loss(head, recipe, self.replay), num_tokens))
        losses, weights = zip(*self._gather(own), strict=True)
        return fmean(losses, weights)

    def _emitted(self, drafter: Drafter) -> list[int]:
        """Returns the number of tokens that each step emits on this rank's prompts."""
        return [step.emitted for step in self.replay.steps(drafter)] if self.replay else []

    def _save(self, name: str, head: Head, paths: Paths, steps: Sequence[Step], step: int) -> None:
        """Saves the head and its model card. All ranks must call it, and rank 0 writes."""
        recipe = replace(self.recipes[name], head=head.config)  # A starting head may have a smaller vocabulary.
        acceptance = SpecDecodeStats.of(each.emitted for each in steps)
        shape = recipe.tree.shape
        chain = self._chain(head, None if paths else shape, acceptance)
        if not self.ranks.leads:
            return
        training = record(recipe, acceptance, step, chain) | {
            RECORD_KEY: self.template_kwargs,
            "recordings": self.recordings,
            "vocabulary_coverage": self._coverage(head),
            "parent": self.baselines[name].parent if name in self.baselines else None,
        }
        saved = SavedHead(head, self.target.weights_hash, asdict(shape), paths, training)
        save_with_card(saved, self.run.head(name))

    def _chain(self, head: Head, validated: TreeShape | None, acceptance: SpecDecodeStats) -> Chain | None:
        """Measures the chain that an export's command serves, unless that is the tree that was just validated."""
        tokens = chain_length(head.config)
        if tokens > MAX_DEPTH:
            return None
        shape = TreeShape(tokens, 1, tokens)
        if shape != validated:
            acceptance = SpecDecodeStats.of(self._gather(self._emitted(HeadDrafter(head, shape))))
        return Chain(tokens, acceptance.length)

    def _static_tree(self, head: Head, shape: TreeShape) -> list[list[int]]:
        local = accepted_paths(self.replay, head, shape) if self.replay else Counter()
        return static_tree(Counter(map(tuple, self._gather(list(local.elements())))), shape.tokens)

    def _gather(self, items: list[Any]) -> list[Any]:
        """Concatenates the items of all ranks."""
        return [item for share in self.ranks.gather(items) for item in share]


def _print_metrics(when: str, name: str, metrics: dict[str, float]) -> None:
    label = f"{when}, {name}" if name else when
    log.print(
        f"{label}: acceptance length {metrics['acceptance_length']:.3f}, "
        f"held-out loss {metrics['loss']:.3f}, vocabulary coverage {metrics['vocabulary_coverage']:.1%}"
    )
