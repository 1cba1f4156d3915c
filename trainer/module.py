"""The Lightning module: a head that learns a frozen target's distribution."""

import math
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor

from decode.target import Target
from heads import Head
from heads.errors import require
from trainer.data.batches import TrainBatch
from trainer.features import FeatureSource
from trainer.loss import soft_cross_entropy
from trainer.optimizer import Muon
from trainer.recipe import TrainConfig
from trainer.unroll import unroll

DEPTH_DECAY = 0.8  # a deeper draft counts only when all before it were right
WARMUP_SHARE, DECAY_SHARE = 0.03, 0.7
MAX_GRADIENT_NORM = 1.0
MAX_BAD_STREAK = 10


class HeadModule(L.LightningModule):
    def __init__(self, head: Head, target: Target, features: FeatureSource, config: TrainConfig) -> None:
        super().__init__()
        # Master weights are never in half precision, where a norm's small updates would round away.
        self.head = head.double() if target.dtype == torch.float64 else head
        # A `Target` is no nn.Module, so it stays out of the parameters and the checkpoints.
        self.target, self.features, self.config = target, features, config
        self.skipped_steps = self.bad_streak = 0

        ids, output = head.token_ids.to(target.device), target.lm_head
        self.teacher_weight, self.teacher_bias = (output.weight[ids], None if output.bias is None else output.bias[ids])
        self.draftable = ids.new_zeros(len(output.weight), dtype=torch.bool).index_fill_(0, ids, True)

    def training_step(self, batch: TrainBatch, *_: Any) -> Tensor:
        loss = self.loss(batch)
        self.log_dict({"train/loss": loss.detach(), "train/skipped_steps": float(self.skipped_steps)}, batch_size=1)
        return loss

    def loss(self, batch: TrainBatch) -> Tensor:
        head, dtype = self.head, self.head.lm_head.weight.dtype
        features = self.features(batch, dtype)
        states = unroll(head, features, self.target.embed(batch.tokens).to(dtype), batch.anchors, self.config.depth)

        # Arranged by label, so that the teacher runs once for all depths: the chain that reaches a label
        # after j more steps began j anchors earlier.
        readouts = torch.stack(
            [head.readout(state.flatten(0, 1)[(batch.rows - j).clamp(min=0)]) for j, state in enumerate(states)]
        )
        labels = batch.tokens.gather(1, batch.anchors + 2).flatten()[batch.rows]
        final_states = features[self.target.num_layers].take_along_dim(batch.anchors[:, :, None] + 1, dim=1)
        final_states = final_states.flatten(0, 1)[batch.rows].to(self.target.dtype)

        steps = torch.arange(len(states), device=labels.device)[:, None]
        # Where the head cannot say the label, the teacher's odds among the tokens left are noise.
        weights = ((batch.streaks > steps) & self.draftable[labels]) * DEPTH_DECAY ** steps.to(dtype)

        def teacher(rows: slice) -> Tensor:
            return self.target.rescale(F.linear(final_states[rows], self.teacher_weight, self.teacher_bias))

        return soft_cross_entropy(readouts, head.lm_head.weight, weights / weights.sum().clamp(min=1), teacher)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        norm = torch.nn.utils.clip_grad_norm_(self.head.parameters(), MAX_GRADIENT_NORM).item()
        self.bad_streak = 0 if math.isfinite(norm) else self.bad_streak + 1
        if self.bad_streak or norm == 0:
            # Without gradients the optimizer touches nothing, whereas zeros would let momentum move the weights.
            optimizer.zero_grad(set_to_none=True)
            self.skipped_steps += 1
        require(
            self.bad_streak < MAX_BAD_STREAK,
            f"The gradient was not finite in {MAX_BAD_STREAK} steps in a row. Lower train.lr, and if the target "
            "runs in float16, set target.dtype to bfloat16 or float32.",
        )

    def configure_optimizers(self) -> Any:
        output = self.head.lm_head.weight
        others = [weight for weight in self.head.parameters() if weight is not output]
        groups: list[dict[str, Any]] = [
            {"params": [w for w in others if w.ndim == 2], "orthogonal": self.config.optimizer == "muon"},
            # Norms have weights near 1, tens of times those of a matrix, and further to go.
            {"params": [w for w in others if w.ndim != 2], "lr": self.config.lr * 4},
            # It starts from the target's rows, which a full-sized step on a rare token would spoil.
            {"params": [output], "lr": self.config.lr / 4},
        ]
        optimizer, steps = Muon(groups, self.config.lr, self.config.momentum), self.trainer.max_steps

        def share_of_peak(step: int) -> float:
            return min((step + 1) / (WARMUP_SHARE * steps), 1, (steps - step) / (DECAY_SHARE * steps))

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["skipped_steps"] = self.skipped_steps

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.skipped_steps = checkpoint["skipped_steps"]
