"""The Lightning module: heads that learn a frozen target's distribution, from one pass of it.

They share nothing else. Each is clipped, skipped and stepped by itself, and ends with the weights
that it would have in a run of its own, on any number of ranks.
"""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from decode.model.target import Target
from heads import Head
from spec_common.errors import require
from trainer.config.schema import Recipe
from trainer.data.collate import TrainBatch
from trainer.data.hidden_states import HiddenStateSource
from trainer.distributed.collectives import Ranks
from trainer.distributed.zero_strategy import Zero
from trainer.training.loss import Objective, Teacher
from trainer.training.optimizer import Muon, parameter_groups
from trainer.training.precision import has_fast_bf16
from trainer.training.timers import CACHE, TARGET, Stopwatch

WARMUP_SHARE, DECAY_SHARE = 0.03, 0.7
MAX_BAD_STREAK = 10


class HeadModule(L.LightningModule):
    def __init__(
        self,
        heads: Mapping[str, Head],
        recipes: Mapping[str, Recipe],
        hidden_states: HiddenStateSource,
        ranks: Ranks,
        steps: int,
    ) -> None:
        super().__init__()
        # A `Target` is no nn.Module, so it stays out of the parameters, and ZeRO never sees it.
        self.target: Target = hidden_states.target
        self.heads, self.recipes, self.hidden_states, self.ranks = dict(heads), recipes, hidden_states, ranks
        self.objectives = nn.ModuleList(Objective(heads[name], self.target, recipes[name]) for name in heads)
        # Master weights are never in half precision, where a norm's small updates would round away.
        self.precise = torch.promote_types(self.target.dtype, torch.float32)
        if any(weight.dtype != self.precise for weight in self.parameters()):  # fake weights cannot be converted
            self.objectives.to(self.precise)
        fast = self.objectives[0].mixed and has_fast_bf16(self.target.device)
        self.fast_dtype = torch.bfloat16 if fast else self.precise
        self.stopwatch = Stopwatch(self.target.device)
        groups = [group for name in heads for group in parameter_groups(name, heads[name], recipes[name].train)]
        self.optimizer = Muon(groups, ranks, self.fast_dtype, self.stopwatch.switch)
        self.step, self.steps = 0, steps  # done, and in all
        self.ends_step = False  # whether the batch in hand does
        self.skipped_steps: Counter[str] = Counter()
        self.bad_streaks: Counter[str] = Counter()

    def configure_optimizers(self) -> Muon:
        return self.optimizer

    def training_step(self, batch: TrainBatch, index: int) -> dict[str, Tensor]:
        batches = self.trainer.accumulate_grad_batches
        self.ends_step = (index + 1) % batches == 0
        losses = self.losses(batch)
        # These are parts of a mean already, so undo Lightning's mean over batches and DeepSpeed's over ranks.
        return {"loss": losses.sum() * (batches * self.ranks.count), "by_head": losses.detach()}

    def losses(self, batch: TrainBatch) -> Tensor:
        self.stopwatch.switch(CACHE)
        cached = self.hidden_states.cached(batch)
        self.stopwatch.switch(TARGET)
        teacher, losses = Teacher(self.target, batch, self.hidden_states.complete(batch, cached, self.precise)), []
        del cached
        for name, objective in zip(self.heads, self.objectives, strict=True):
            self.stopwatch.switch(name)
            losses.append(objective(teacher, teacher.embeddings.new_zeros((), requires_grad=True)))
            # Autograd goes back through the heads one after the other, each from its loss.
            losses[-1].register_hook(partial(lambda name, _: self.stopwatch.switch(name), name))
        self.stopwatch.switch(None)
        return torch.stack(losses)

    def on_after_backward(self) -> None:
        self.stopwatch.switch(None)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.ends_step:  # under DeepSpeed it is called for every batch
            return
        step, steps, norms = self.step, self.steps, self._gradient_norms()
        for name, norm in norms.items():
            self.bad_streaks[name] = 0 if math.isfinite(norm) else self.bad_streaks[name] + 1
            require(
                self.bad_streaks[name] < MAX_BAD_STREAK,
                f"The gradient of {name or 'the head'} was not finite in {MAX_BAD_STREAK} steps in a row. Lower "
                "train.lr, and if the target runs in float16, set target.dtype to bfloat16 or float32.",
            )
        # A gradient of 0 is skipped too, or momentum would move the weights.
        usable = {name: norm for name, norm in norms.items() if 0 < norm < math.inf}
        if self.zero and any(self.bad_streaks.values()):  # DeepSpeed skips all heads or none
            usable = {}
        self.skipped_steps.update(name for name in norms if name not in usable)
        self.optimizer.gradient_scales = {
            name: min(1.0, self.recipes[name].train.max_gradient_norm / norm) for name, norm in usable.items()
        }
        self.optimizer.share_of_peak = min((step + 1) / WARMUP_SHARE, steps, (steps - step) / DECAY_SHARE) / steps
        self.step += 1

    def _gradient_norms(self) -> dict[str, float]:
        """The same on every rank, so that all skip together."""
        if self.zero:
            self.zero.wait_for_gradients()
        norms = []
        for head in self.heads.values():
            pieces = (self.zero.gradient_piece(weight) if self.zero else weight.grad for weight in head.parameters())
            parts = [torch.linalg.vector_norm(piece).to(self.device) for piece in pieces if piece is not None]
            norms.append(torch.stack(parts).norm())
        return dict(zip(self.heads, self.ranks.stack(torch.stack(norms)).norm(dim=0).tolist(), strict=True))

    @property
    def zero(self) -> Zero | None:
        return strategy if isinstance(strategy := self.trainer.strategy, Zero) else None

    def whole_weights(self, name: str) -> dict[str, Tensor]:
        """A copy of a head's state on the host. All ranks call it."""
        with self.zero.whole_weights(self.heads[name]) if self.zero else nullcontext():
            return {key: value.to("cpu", copy=True) for key, value in self.heads[name].state_dict().items()}


class EveryStep(L.Callback):
    """Lightning's hooks follow batches, of which a step may have several."""

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, *_: Any) -> None:
        if module.ends_step:
            self.after_step(module)

    def after_step(self, module: HeadModule) -> None:
        raise NotImplementedError
