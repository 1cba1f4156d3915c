"""Replays held-out replies through the runtime, and keeps the weights with which each head does best."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import lightning as L
import torch

from decode.console import log
from decode.drafters.head import HeadDrafter
from decode.questions import Question
from decode.replay import Replay
from decode.request import Acceptance
from heads import Head
from heads.files import write_text
from heads.saved import SavedHead
from trainer.card import model_card
from trainer.recipe import Lineup, chart
from trainer.run_folder import RunFolder

SHORTEST_CONTEXT = 128


def serving_copy(head: Head) -> Head:
    """Weights in bf16, which a CPU reads twice as fast. Validation and the saved head both use this copy."""
    served = copy.deepcopy(head).requires_grad_(False)
    for weight in served.parameters():
        weight.data, weight.grad = weight.data.to(torch.bfloat16), None
    return served


class Validation(L.Callback):
    def __init__(self, lineup: Lineup, replay: Replay, questions: Sequence[Question], run: RunFolder) -> None:
        self.lineup, self.replay, self.questions, self.run = lineup, replay, questions, run
        self.reply_tokens = torch.tensor([token for request in replay.recorded for token in request.reply])
        self.last_step = 0
        # For each head and validation: the minutes that it had trained, and its acceptance length.
        self.curves: dict[str, list[tuple[float, float]]] = {name: [] for name in lineup.recipes}

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, *_: Any) -> None:
        # Evenly spaced, with the last at the last step. A step that accumulates ends several batches.
        times, step, last = self.lineup.shared.validation.times, trainer.global_step, self.last_step
        if step * times // trainer.max_steps == last * times // trainer.max_steps:
            return
        self.last_step = step
        for name, head in module.named.items():
            metrics = self.validate(name, head, step, module.stopwatch.seconds[name] / 60)
            for logger in trainer.loggers:
                logger.log_metrics({chart(name, f"val/{key}"): value for key, value in metrics.items()}, step)
            log.print(
                f"Step {step}{name and f', {name}'}: acceptance length {metrics['acceptance_length']:.3f}, "
                f"vocabulary coverage {metrics['vocabulary_coverage']:.1%}"
            )

    def validate(self, name: str, head: Head, step: int, minutes: float) -> dict[str, float]:
        recipe = self.lineup.recipes[name]
        shape = recipe.tree.shape
        paths = self.replay.static_tree(serving_copy(head), shape) if recipe.tree.static else None
        steps = self.replay.steps(HeadDrafter(serving_copy(head), paths or shape))
        acceptance = Acceptance.of(taken.emitted for taken in steps)

        if all(acceptance.length > earlier for _, earlier in self.curves[name]):
            folder = self.run.head(name)
            SavedHead(serving_copy(head), self.replay.target.weights_hash, asdict(shape), paths).save(folder)
            write_text(folder / "README.md", model_card(recipe, acceptance, step))
        self.curves[name].append((minutes, acceptance.length))

        groups = defaultdict(list)
        for taken in steps:
            bound = max(SHORTEST_CONTEXT, 1 << (taken.context - 1).bit_length())
            groups[f"acceptance_to_context_{bound}"].append(taken.emitted)
            groups[f"acceptance_in_{self.questions[taken.prompt].category}"].append(taken.emitted)
        return {
            "acceptance_length": acceptance.length,
            **{f"acceptance_at_depth_{n}": share for n, share in enumerate(acceptance.by_depth(shape.depth), start=1)},
            **{key: Acceptance.of(emitted).length for key, emitted in groups.items()},
            "vocabulary_coverage": torch.isin(self.reply_tokens, head.token_ids.cpu()).float().mean().item(),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"curves": self.curves, "last_step": self.last_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.curves, self.last_step = state_dict["curves"], state_dict["last_step"]
