"""Decodes held-out prompts with the runtime, and keeps the head that does best."""

import copy
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lightning as L
import torch

from decode.cache import KvCacheConfig
from decode.console import log
from decode.drafters.head import HeadDrafter
from decode.engine import Engine
from decode.questions import Question
from decode.request import Acceptance, SamplingParams
from decode.target import Target
from heads import Head
from heads.files import write_text
from heads.saved import SavedHead
from trainer.card import model_card
from trainer.recipe import Recipe


def serving_copy(head: Head) -> Head:
    """Weights in bf16, which a CPU reads twice as fast. Validation and the saved head both use this copy."""
    served = copy.deepcopy(head).requires_grad_(False)
    for weight in served.parameters():
        weight.data, weight.grad = weight.data.to(torch.bfloat16), None
    return served


class Validation(L.Callback):
    def __init__(self, recipe: Recipe, target: Target, questions: Sequence[Question], folder: Path) -> None:
        self.recipe, self.target, self.folder = recipe, target, folder
        self.prompts = [target.source.chat_ids(question.messages()) for question in questions]
        self.best, self.last_step = 0.0, 0

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, *_: Any) -> None:
        # Evenly spaced, with the last at the last step. A step that accumulates ends several batches.
        times, step, last = self.recipe.validation.times, trainer.global_step, self.last_step
        if step * times // trainer.max_steps == last * times // trainer.max_steps:
            return
        self.last_step = step
        acceptance, metrics = self.decode(serving_copy(module.head))
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step)
        coverage = metrics["val/vocabulary_coverage"]
        log.print(f"Step {step}: acceptance length {acceptance.length:.3f}, vocabulary coverage {coverage:.1%}")
        if acceptance.length > self.best:
            self.best = acceptance.length
            saved = SavedHead(serving_copy(module.head), self.target.weights_hash, asdict(self.recipe.tree))
            saved.save(self.folder)
            write_text(self.folder / "README.md", model_card(self.recipe, acceptance, step))

    def decode(self, head: Head) -> tuple[Acceptance, dict[str, float]]:
        config = self.recipe.validation
        engine = Engine(
            self.target,
            HeadDrafter(head, self.recipe.tree),
            KvCacheConfig(free_gpu_memory_fraction=0.5),
            max_batch_size=min(len(self.prompts), 16),
            max_seq_len=max(map(len, self.prompts)) + config.max_tokens,
        )
        params, start = SamplingParams(config.max_tokens, config.temperature, seed=0), time.perf_counter()
        requests = list(engine.complete(engine.request(prompt, params) for prompt in self.prompts))
        seconds, acceptance = time.perf_counter() - start, Acceptance.of(requests)
        tokens = torch.tensor([token for request in requests for token in request.reply])
        by_depth = acceptance.by_depth(self.recipe.tree.depth)
        return acceptance, {
            "val/acceptance_length": acceptance.length,
            **{f"val/acceptance_at_depth_{depth}": share for depth, share in enumerate(by_depth, start=1)},
            "val/vocabulary_coverage": torch.isin(tokens, head.token_ids.cpu()).float().mean().item(),
            "val/tokens_per_second": len(tokens) / seconds,  # of the whole batch
        }

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "last_step": self.last_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.last_step = state_dict["best"], state_dict["last_step"]
