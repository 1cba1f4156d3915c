"""The Lightning module: heads that learn a frozen target's distribution, from one pass of it.

They share nothing else. Each is clipped, skipped and stepped by itself, and ends with the weights
that it would have in a run of its own.
"""

import math
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from decode.target import Target
from heads import Head
from heads.errors import require
from trainer.data.batches import TrainBatch
from trainer.features import FeatureSource
from trainer.objective import Objective, Teacher
from trainer.optimizer import Muon, parameter_groups
from trainer.recipe import Recipe, chart
from trainer.stopwatch import Stopwatch

WARMUP_SHARE, DECAY_SHARE = 0.03, 0.7
MAX_GRADIENT_NORM = 1.0
MAX_BAD_STREAK = 10


class HeadModule(L.LightningModule):
    def __init__(
        self, heads: Mapping[str, Head], recipes: Mapping[str, Recipe], target: Target, features: FeatureSource
    ) -> None:
        super().__init__()
        # Master weights are never in half precision, where a norm's small updates would round away.
        self.precise = torch.promote_types(target.dtype, torch.float32)
        self.heads = nn.ModuleList(heads.values()).to(self.precise)
        # A `Target` is no nn.Module, so it stays out of the parameters and the checkpoints.
        self.named, self.recipes, self.target, self.features = dict(heads), recipes, target, features
        self.objectives = {
            name: Objective(heads[name], target, recipe.loss, recipe.depth, recipe.train.anchor_stride)
            for name, recipe in recipes.items()
        }
        self.stopwatch = Stopwatch(target.device)
        self.skipped_steps: Counter[str] = Counter()
        self.bad_streaks: Counter[str] = Counter()

    def training_step(self, batch: TrainBatch, *_: Any) -> Tensor:
        losses = self.losses(batch)
        for name, loss in losses.items():
            self.log(chart(name, "train/loss"), loss.detach(), batch_size=1)
            self.log(chart(name, "train/skipped_steps"), float(self.skipped_steps[name]), batch_size=1)
        return torch.stack(list(losses.values())).sum()

    def losses(self, batch: TrainBatch) -> dict[str, Tensor]:
        teacher, losses = Teacher(self.target, batch, self.features(batch, self.precise)), {}
        for name, objective in self.objectives.items():
            self.stopwatch.switch(name)
            losses[name] = objective(teacher)
            # Autograd goes back through the heads one after the other, each from its loss.
            losses[name].register_hook(partial(lambda name, _: self.stopwatch.switch(name), name))
        self.stopwatch.switch(None)
        return losses

    def on_after_backward(self) -> None:
        self.stopwatch.switch(None)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for name, head in self.named.items():
            norm = torch.nn.utils.clip_grad_norm_(head.parameters(), MAX_GRADIENT_NORM).item()
            self.bad_streaks[name] = 0 if math.isfinite(norm) else self.bad_streaks[name] + 1
            if self.bad_streaks[name] or norm == 0:
                # Without gradients the optimizer touches nothing, whereas zeros would let momentum move the weights.
                head.zero_grad(set_to_none=True)
                self.skipped_steps[name] += 1
            require(
                self.bad_streaks[name] < MAX_BAD_STREAK,
                f"The gradient of {name or 'the head'} was not finite in {MAX_BAD_STREAK} steps in a row. Lower "
                "train.lr, and if the target runs in float16, set target.dtype to bfloat16 or float32.",
            )

    def configure_optimizers(self) -> Any:
        groups = [
            group | {"head": name}
            for name, head in self.named.items()
            for group in parameter_groups(head, self.recipes[name].train)
        ]
        optimizer, steps = Muon(groups, self.stopwatch.switch), self.trainer.max_steps

        def share_of_peak(step: int) -> float:
            return min((step + 1) / (WARMUP_SHARE * steps), 1, (steps - step) / (DECAY_SHARE * steps))

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(skipped_steps=dict(self.skipped_steps), seconds=dict(self.stopwatch.seconds))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.skipped_steps = Counter(checkpoint["skipped_steps"])
        self.stopwatch.seconds.update(checkpoint["seconds"])
