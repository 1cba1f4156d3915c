"""Trains a head at a constant learning rate, and keeps a moving average of its weights."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from heads import Head, build_head
from heads.vocabulary import extend_vocabulary
from trainer.config.schema import Recipe
from trainer.data.collate import collate
from trainer.distributed.collectives import Ranks
from trainer.online.hidden_state_memory import HiddenStateMemory
from trainer.online.pool import ServedRequest
from trainer.training.loss import HeadLoss, Teacher
from trainer.training.optimizer import Muon, clipping_scales, parameter_groups
from trainer.training.precision import fast_dtype, full_dtype

NAME = "head"  # The optimizer can train several heads, which it tells apart by name.
WARMUP_STEPS = 10


class Student:
    """Holds the head that is being trained. `average` is the one that is judged and published."""

    def __init__(self, head: Head, recipe: Recipe, memory: HiddenStateMemory, average_steps: int) -> None:
        self.recipe = recipe
        self.memory = memory
        self.target = memory.target
        self.average_steps = average_steps
        self.dtype = full_dtype(self.target.dtype)
        self.start_from(head)

    def start_from(self, head: Head) -> None:
        """Forgets all training, and goes on from a copy of this head."""
        self.steps = 0
        self._adopt(deepcopy(head), deepcopy(head))

    def extend_vocabulary(self, token_ids: Tensor) -> None:
        """Adds tokens to the draft vocabulary. Only the weights that gain rows lose their optimizer state."""
        earlier = self.optimizer
        output_matrix = self.target.output_matrix
        self._adopt(*(extend_vocabulary(head, token_ids, output_matrix) for head in (self.head, self.average)))
        same_shape = [key for key, shape in self.optimizer.shapes.items() if shape == earlier.shapes[key]]
        self.optimizer.restored = {key: value for key, value in earlier.full_moments().items() if key in same_shape}

    def _adopt(self, head: Head, average: Head) -> None:
        device = self.target.device
        self.head = head.to(device, self.dtype).requires_grad_()
        self.average = average.to(device, self.dtype).requires_grad_(False)
        self.loss = HeadLoss(self.head, self.target, self.recipe)
        groups = parameter_groups(NAME, self.head, self.recipe.train)
        optimizer_dtype = fast_dtype(self.recipe.target.dtype, device, self.dtype)
        self.optimizer = Muon(groups, Ranks(), optimizer_dtype, on_head=lambda name: None)

    def train_on(self, requests: Sequence[ServedRequest], token_counts: Tensor) -> float:
        """Takes one step, and returns the loss. `token_counts` [V] tells which tokens are frequent in replies."""
        token_ids = self.head.token_ids.clamp(max=len(token_counts) - 1)
        self.head.token_counts = token_counts.to(self.target.device)[token_ids]
        batch = collate([request.sample for request in requests], [self.recipe.train.anchor_stride], self.steps)
        hidden_states = [self.memory.of(request) for request in requests]
        loss = self.loss(Teacher.from_host(self.target, batch, hidden_states, self.memory.taps))
        loss.backward()
        self._update()
        return loss.item()

    def _update(self) -> None:
        gradients = [weight.grad for weight in self.head.parameters() if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).item()
        self.steps += 1
        self.optimizer.gradient_scales = clipping_scales({NAME: norm}, self.recipe.train.max_gradient_norm)
        self.optimizer.share_of_peak = min(1.0, self.steps / WARMUP_STEPS)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for mean, weight in zip(self.average.parameters(), self.head.parameters(), strict=True):
            if weight.requires_grad:
                mean.lerp_(weight.detach(), 1 / min(self.steps, self.average_steps))

    def state(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "weights": self.head.state_dict(),
            "average": self.average.state_dict(),
            "moments": self.optimizer.full_moments(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Goes on from what `state` returned. The draft vocabulary may have had another size then."""
        config = replace(self.head.config, draft_vocab_size=len(state["weights"]["d2t"]))
        heads = [build_head(config, self.head.target).to(self.dtype) for _ in range(2)]
        for head, weights in zip(heads, (state["weights"], state["average"]), strict=True):
            head.load_state_dict(weights)
        self._adopt(*heads)
        self.optimizer.restored = state["moments"]
        self.steps = state["steps"]
