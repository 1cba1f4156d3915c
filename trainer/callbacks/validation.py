"""Replays held-out replies through the runtime, and keeps the weights with which each head does best."""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from decode.core.stats import SpecDecodeStats, acceptance_by_context
from decode.core.tree import MAX_DEPTH, TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.eval.prompts import Question
from decode.eval.replay import Replay
from heads import Head
from heads.formats.engines import chain_length
from heads.formats.native import CARD, SavedHead
from spec_common.atomic_io import write_text
from spec_common.console import log
from trainer.callbacks.static_tree import accepted_paths, static_tree
from trainer.config.multi_head import chart
from trainer.reporting.logger import MetricsLogger
from trainer.reporting.model_card import Chain, model_card, record
from trainer.run_dir import RunDir
from trainer.training.module import EveryStep, HeadModule


def serving_copy(head: Head) -> Head:
    """Weights in bf16, which a CPU reads twice as fast. Validation and the saved head both use this copy."""
    served = copy.deepcopy(head).requires_grad_(False)
    for weight in served.parameters():
        weight.data, weight.grad = weight.data.to(torch.bfloat16), None
    return served


class Validation(EveryStep):
    """Each rank replays its share of the prompts with a plain copy of the head, which needs no collective."""

    def __init__(self, module: HeadModule, questions: Sequence[Question], run: RunDir, charts: MetricsLogger) -> None:
        """Make it before the heads are sharded."""
        self.recipes, self.target, self.ranks = module.recipes, module.target, module.ranks
        self.config, self.run, self.charts = next(iter(self.recipes.values())).validation, run, charts
        self.plain = {name: serving_copy(head) for name, head in module.heads.items()}
        self.questions = self.ranks.share(questions)
        prompts = [question.prompt(self.target.source) for question in self.questions]
        taps = [tap for head in self.plain.values() for tap in head.taps]
        self.replay = Replay(self.target, prompts, self.config.params, taps) if prompts else None
        replies = [request.reply for request in self.replay.recorded] if self.replay else []
        self.reply_tokens = torch.tensor(self._from_all([token for reply in replies for token in reply]))
        # For each head and validation: the minutes that it had trained, and its acceptance length.
        self.curves: dict[str, list[tuple[float, float]]] = {name: [] for name in self.plain}

    def after_step(self, module: HeadModule) -> None:
        # Evenly spaced, with the last at the last step.
        times, step = self.config.times, module.step
        if step * times // module.steps == (step - 1) * times // module.steps:
            return
        for name, head in self.plain.items():
            head.load_state_dict(module.whole_weights(name))
            metrics = self.validate(name, head, step, module.stopwatch.seconds[name] / 60)
            self.charts.log({chart(name, f"val/{key}"): value for key, value in metrics.items()}, step)
            log.print(
                f"Step {step}{name and f', {name}'}: acceptance length {metrics['acceptance_length']:.3f}, "
                f"vocabulary coverage {metrics['vocabulary_coverage']:.1%}"
            )

    def validate(self, name: str, head: Head, step: int, minutes: float) -> dict[str, float]:
        recipe = self.recipes[name]
        shape = recipe.tree.shape
        paths = self._static_tree(head, shape) if recipe.tree.static else None
        own = self.replay.steps(HeadDrafter(copy.deepcopy(head), paths or shape)) if self.replay else []
        steps = self._from_all([(self.questions[taken.prompt].category, taken.context, taken.emitted) for taken in own])
        acceptance = SpecDecodeStats.of(emitted for *_, emitted in steps)

        if all(acceptance.length > earlier for _, earlier in self.curves[name]):  # the same on every rank
            chain = self._chain(head, None if paths else shape, acceptance)
            if self.ranks.leads:
                folder, training = self.run.head(name), record(recipe, acceptance, step, chain)
                saved = SavedHead(head, self.target.weights_hash, asdict(shape), paths, training)
                saved.save(folder)
                write_text(folder / CARD, model_card(saved))
        self.curves[name].append((minutes, acceptance.length))

        groups = defaultdict(list)
        by_context = acceptance_by_context((context, emitted) for _, context, emitted in steps)
        for category, _, emitted in steps:
            groups[f"acceptance_in_{category}"].append(emitted)
        return {
            "acceptance_length": acceptance.length,
            **{f"acceptance_at_depth_{n}": share for n, share in enumerate(acceptance.by_depth(shape.depth), start=1)},
            **{key: SpecDecodeStats.of(emitted).length for key, emitted in groups.items()},
            **{f"acceptance_to_context_{bound}": counts.length for bound, counts in by_context.items()},
            "vocabulary_coverage": torch.isin(self.reply_tokens, head.token_ids).float().mean().item(),
        }

    def _chain(self, head: Head, validated: TreeShape | None, acceptance: SpecDecodeStats) -> Chain | None:
        """Measures the chain that an export's command serves, unless that is the tree that was just validated."""
        tokens = chain_length(head.config)
        if tokens > MAX_DEPTH:
            return None
        shape = TreeShape(tokens, 1, tokens)
        if shape != validated:
            own = self.replay.steps(HeadDrafter(copy.deepcopy(head), shape)) if self.replay else []
            acceptance = SpecDecodeStats.of(self._from_all([step.emitted for step in own]))
        return Chain(tokens, acceptance.length)

    def _static_tree(self, head: Head, shape: TreeShape) -> list[list[int]]:
        own = accepted_paths(self.replay, copy.deepcopy(head), shape) if self.replay else Counter()
        return static_tree(Counter(map(tuple, self._from_all(list(own.elements())))), shape.tokens)

    def _from_all(self, items: list[Any]) -> list[Any]:
        return [item for share in self.ranks.gather(items) for item in share]
