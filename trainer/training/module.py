"""Defines the Lightning module, in which heads learn a frozen target's distribution from one shared forward pass.

They share nothing else. Each is clipped, skipped and stepped by itself, and ends with the weights
that it would have in a run of its own, on any number of ranks, up to rounding.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import attrgetter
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
from trainer.distributed.sharded_layers import ShardedWeight, shard_layers
from trainer.distributed.zero_config import LayerSharding, layer_sharding
from trainer.distributed.zero_strategy import ZeroStrategy
from trainer.training.loss import HeadLoss, Teacher
from trainer.training.optimizer import Muon, clipping_scales, parameter_groups
from trainer.training.precision import fast_dtype, full_dtype
from trainer.training.timers import CACHE, TARGET, Stopwatch

# The learning rate rises linearly over the first 3% of the steps, holds, and falls linearly over the last 70%.
WARMUP_SHARE = 0.03
DECAY_SHARE = 0.7
# A run ends after this many steps in a row in which a head's gradient is not finite.
MAX_BAD_STREAK = 10


class HeadModule(L.LightningModule):
    """Trains one or more heads, by name, on the hidden states of one target."""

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
        self.heads = dict(heads)
        self.recipes = recipes
        self.hidden_states = hidden_states
        self.ranks = ranks
        # This name is part of the keys in the checkpoints that a user's own Trainer writes.
        self.objectives = nn.ModuleList(HeadLoss(heads[name], self.target, recipes[name]) for name in heads)
        shared = next(iter(recipes.values()))  # All heads have the same precision and clipping.
        self.max_gradient_norm = shared.train.max_gradient_norm
        self.full_dtype = full_dtype(self.target.dtype)
        self.fast_dtype = fast_dtype(shared.target.dtype, self.target.device, self.full_dtype)
        if any(weight.dtype != self.full_dtype for weight in self.parameters()):  # fake weights cannot be converted
            self.objectives.to(self.full_dtype)
        self.stopwatch = Stopwatch(self.target.device)
        groups = [group for name in heads for group in parameter_groups(name, heads[name], recipes[name].train)]
        self.optimizer = Muon(groups, ranks, self.fast_dtype, self.stopwatch.switch)
        self.step = 0  # the number of steps taken
        self.steps = steps
        self.first_step = 0  # An extended run begins its schedule again after this many steps.
        self.ends_step = False  # whether the current batch is the last of its step
        self.skipped_steps: Counter[str] = Counter()
        self.bad_streaks: Counter[str] = Counter()
        # Under ZeRO-3, these are each head's large weights, which are then no longer among its parameters.
        self.sharded: dict[str, dict[str, ShardedWeight]] = {name: {} for name in heads}

    def setup(self, stage: str) -> None:
        sharding = layer_sharding(self.zero.config) if self.zero else None
        if sharding:
            self.shard_large_layers(self.ranks, sharding)

    def shard_large_layers(self, ranks: Ranks, sharding: LayerSharding) -> None:
        """Keeps only this rank's shard of the large layers. Call it while the heads are still on the host."""
        device = torch.device("cpu") if sharding.offloads else self.target.device
        for name, head in self.heads.items():
            # The number of chunks of logits differs between the ranks, so the output layers cannot take collectives.
            frozen = [weight for weight in head.parameters() if not weight.requires_grad]
            kept = [*head.logit_parameters(), *frozen]
            self.sharded[name] = shard_layers(head, ranks, device, sharding.min_elements, kept)
            self.optimizer.take_sharded({f"{name}/{key}": weight for key, weight in self.sharded[name].items()})

    def configure_optimizers(self) -> Muon:
        return self.optimizer

    def training_step(self, batch: TrainBatch, index: int) -> dict[str, Tensor]:
        batches = self.trainer.accumulate_grad_batches
        self.ends_step = (index + 1) % batches == 0
        losses = self.losses(batch)
        # These are parts of a mean already, so undo Lightning's mean over batches and DeepSpeed's over ranks.
        return {"loss": losses.sum() * (batches * self.ranks.count), "by_head": losses.detach()}

    def losses(self, batch: TrainBatch) -> Tensor:
        """Returns each head's part of the step's mean loss, for one batch."""
        self.stopwatch.switch(CACHE)
        cached = self.hidden_states.cached(batch)
        self.stopwatch.switch(TARGET)
        teacher = Teacher(self.target, batch, self.hidden_states.complete(batch, cached, self.full_dtype))
        del cached
        losses = []
        for name, head_loss in zip(self.heads, self.objectives, strict=True):
            self.stopwatch.switch(name)
            loss = head_loss(teacher, teacher.embeddings.new_zeros((), requires_grad=True))
            if loss.requires_grad:  # Autograd goes back through the heads one after the other, each from its loss.
                loss.register_hook(partial(self._time_backward, name))
            losses.append(loss)
        self.stopwatch.switch(None)
        return torch.stack(losses)

    def _time_backward(self, name: str, gradient: Tensor) -> None:
        self.stopwatch.switch(name)

    def on_after_backward(self) -> None:
        self.stopwatch.switch(None)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.ends_step:  # under DeepSpeed it is called for every batch
            return
        self._clip_or_skip(self._gradient_norms())
        if self.zero and self.ranks.count > 1:
            self.optimizer.deal_out(self.zero.gradient_shard)
        scheduled = self.steps - self.first_step
        warmup = (self.step - self.first_step + 1) / WARMUP_SHARE
        decay = (self.steps - self.step) / DECAY_SHARE
        self.optimizer.share_of_peak = min(warmup, scheduled, decay) / scheduled
        self.optimizer.step_sharded()
        self.step += 1

    def _clip_or_skip(self, norms: Mapping[str, float]) -> None:
        """Tells the optimizer how far to scale each head's gradient down, and which heads skip the step."""
        for name, norm in norms.items():
            self.bad_streaks[name] = 0 if math.isfinite(norm) else self.bad_streaks[name] + 1
            require(
                self.bad_streaks[name] < MAX_BAD_STREAK,
                f"The gradient of {name or 'the head'} was not finite in {MAX_BAD_STREAK} steps in a row. Lower "
                "train.lr, and if the target runs in float16, set target.dtype to bfloat16 or float32.",
            )
        skips_all = self.zero and any(self.bad_streaks.values())  # DeepSpeed skips all heads or none.
        scales = {} if skips_all else clipping_scales(norms, self.max_gradient_norm)
        self.skipped_steps.update(name for name in norms if name not in scales)
        self.optimizer.gradient_scales = scales

    def _gradient_norms(self) -> dict[str, float]:
        """Returns each head's gradient norm. It is the same on every rank, so all ranks skip a step together."""
        if self.zero:
            self.zero.wait_for_gradients()
        gradient_shard = self.zero.gradient_shard if self.zero else attrgetter("grad")
        norms = []
        for name in self.heads:
            shards = self.optimizer.gradient_shards(name, gradient_shard)
            parts = [torch.linalg.vector_norm(shard).to(self.device) for shard in shards]
            norms.append(torch.stack(parts).norm())
        total_norms = self.ranks.stack(torch.stack(norms)).norm(dim=0)
        return dict(zip(self.heads, total_norms.tolist(), strict=True))

    @property
    def zero(self) -> ZeroStrategy | None:
        strategy = self.trainer.strategy
        return strategy if isinstance(strategy, ZeroStrategy) else None

    def full_weights(self, name: str) -> dict[str, Tensor]:
        """Returns an unsharded copy of a head's state on rank 0's host, and nothing elsewhere. All ranks call it."""
        with self._gathered_state(name) as state:
            weights = {key: value.to("cpu", copy=True) for key, value in state.items() if self.ranks.leads}
        for key, weight in self.sharded[name].items():
            if self.ranks.leads:
                weights[key] = torch.empty(weight.shape, dtype=weight.shard.dtype)
            self.ranks.unshard_into(weights.get(key), weight.shard, weight.shape.numel())
        return weights

    def copy_weights(self, name: str, copy: Head) -> None:
        """Writes a head's state into an unsharded copy of it, in the copy's own dtypes. All ranks must call it."""
        copied = copy.state_dict()
        with self._gathered_state(name) as state:
            for key, value in state.items():
                copied[key].copy_(value)
        for key, weight in self.sharded[name].items():
            self.ranks.unshard_into(copied[key], weight.shard, weight.shape.numel())

    @contextmanager
    def _gathered_state(self, name: str) -> Iterator[dict[str, Tensor]]:
        """Yields a head's state, apart from its sharded layers."""
        with self.zero.gathered_weights(self.heads[name]) if self.zero else nullcontext():
            yield self.heads[name].state_dict()


class EveryStep(L.Callback):
    """Calls `after_step` once for each optimizer step. Lightning's hooks run for each of a step's batches."""

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, *_: Any) -> None:
        if module.ends_step:
            self.after_step(module)

    def after_step(self, module: HeadModule) -> None:
        raise NotImplementedError
