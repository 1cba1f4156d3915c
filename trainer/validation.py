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
        acceptance, speed = self.decode(serving_copy(module.head))
        by_depth = acceptance.by_depth(self.recipe.tree.depth)
        metrics = {"val/acceptance_length": acceptance.length, "val/tokens_per_second": speed}
        metrics |= {f"val/acceptance_at_depth_{depth}": share for depth, share in enumerate(by_depth, start=1)}
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step)
        log.print(f"Step {step}: acceptance length {acceptance.length:.3f}")
        if acceptance.length > self.best:
            self.best = acceptance.length
            saved = SavedHead(serving_copy(module.head), self.target.weights_hash, asdict(self.recipe.tree))
            saved.save(self.folder)
            write_text(self.folder / "README.md", model_card(self.recipe, acceptance, step))

    def decode(self, head: Head) -> tuple[Acceptance, float]:
        """Acceptance, and the tokens a second of the whole batch."""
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
        tokens = sum(len(request.reply) for request in requests)
        return Acceptance.of(requests), tokens / (time.perf_counter() - start)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "last_step": self.last_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.last_step = state_dict["best"], state_dict["last_step"]
