"""One head's loss on a batch, made a chunk of rows at a time.

Whole logits for 8,192 tokens, 32,000 draft tokens and 7 depths take 7 GB in fp32, and autograd
would keep them. Here a chunk's gradient is taken as soon as its logits exist, and they are dropped.
"""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.target import Target
from heads import Head
from heads.base import Features
from trainer.data.batches import Chains, TrainBatch
from trainer.loss import Lesson, LossConfig, logit_loss
from trainer.unroll import unroll

CHUNK_ELEMENTS = 2**21


def chunk_rows(width: int, device: torch.device) -> int:
    """A GPU needs tall chunks to stay busy; a CPU wants them to stay in its cache."""
    return max(1, CHUNK_ELEMENTS * (1 if device.type == "cpu" else 16) // width)


def _no_autocast(beside: Tensor) -> torch.autocast:
    """The target's logits keep its own precision: bfloat16 would move their odds by several percent."""
    return torch.autocast("cuda" if beside.is_cuda else "cpu", enabled=False)


class Teacher:
    """The target's pass over a batch. All heads share it."""

    def __init__(self, target: Target, batch: TrainBatch, features: Features) -> None:
        self.target, self.batch, self.features = target, batch, features
        final_states, (owners, positions) = features[target.num_layers], batch.labels.T
        self.embeddings = target.embed(batch.tokens).to(final_states.dtype)
        # By label: the token, and the state from which the target chose it.
        self.labels, self.states = batch.tokens[owners, positions], final_states[owners, positions - 1]

    @cached_property
    def log_totals(self) -> Tensor:
        """[R]: the softmax's denominator over the whole vocabulary. It costs the target's whole output layer."""
        size = chunk_rows(len(self.target.lm_head.weight), self.states.device)
        with _no_autocast(self.states):
            logits = (self.target.logits(states.to(self.target.dtype)) for states in self.states.split(size))
            return torch.cat([chunk.to(self.states.dtype).logsumexp(dim=1) for chunk in logits])


class Objective:
    def __init__(self, head: Head, target: Target, config: LossConfig, depth: int, stride: int = 1) -> None:
        self.head, self.config, self.depth, self.stride = head, config, depth, stride
        self.token_ids = ids = head.token_ids.to(target.device)
        # By dtype, because autocast would convert a frozen matrix again for every chunk.
        self.output_in = cache(partial(target.output_for, ids, False))
        self.whole_vocabulary = len(ids) == len(target.lm_head.weight)

    def __call__(self, teacher: Teacher) -> Tensor:
        head, batch, chains = self.head, teacher.batch, teacher.batch.chains[self.stride]
        unrolled = unroll(head, teacher.features, batch.tokens, teacher.embeddings, chains.anchors, self.depth)
        readouts = [readout.flatten(0, 1)[chains.rows] for readout in unrolled]

        # [K, N]: the label that each chain scores at each depth, which it reaches if labels run on unbroken.
        steps = torch.arange(self.depth, device=chains.rows.device)[:, None]
        wanted = chains.first + chains.stride * torch.arange(len(chains.rows), device=steps.device) + steps
        labels = wanted.clamp(max=len(teacher.labels) - 1)
        reached = (wanted == labels) & (batch.streaks[labels] > steps)
        draft_ids = torch.searchsorted(self.token_ids, teacher.labels).clamp(max=len(self.token_ids) - 1)
        # Where the head cannot say the label, the teacher's odds among the tokens left are noise.
        draftable = (self.token_ids[draft_ids] == teacher.labels)[labels]
        decay = self.config.depth_decay ** steps.to(teacher.states.dtype)
        weights = _shares((reached & draftable) * decay)

        loss, overlaps, grads = self._chunks(readouts, weights, teacher, chains, draft_ids)
        loss = _WithGradients.apply(loss, grads, *readouts, *head.logit_parameters())
        for readout, rows, weight, overlap in zip(readouts, labels, _shares(reached * decay), overlaps, strict=True):
            if self.config.features:
                guess = readout[:, : teacher.states.shape[1]].to(weight.dtype)
                distances = F.smooth_l1_loss(guess, teacher.states[rows], reduction="none").mean(dim=1)
                loss = loss + self.config.features * (distances * weight).sum()
            if head.confidence is not None:
                odds = head.confidence(readout)[:, 0].to(weight.dtype)
                loss = loss + F.binary_cross_entropy_with_logits(odds, overlap, weight, reduction="sum")
        return loss

    @torch.no_grad()
    def _chunks(
        self, readouts: Sequence[Tensor], weights: Tensor, teacher: Teacher, chains: Chains, draft_ids: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The loss, the chances of acceptance [K, N], and the gradients of the readouts and the logit parameters."""
        parameters = self.head.logit_parameters()
        readout_grads = [torch.empty_like(readout) for readout in readouts]
        parameter_grads = [torch.zeros_like(parameter) for parameter in parameters]
        loss, overlaps = weights.new_zeros(()), torch.zeros_like(weights)
        mixed = torch.is_autocast_enabled("cuda" if weights.is_cuda else "cpu")
        output = self.output_in(torch.bfloat16 if mixed else teacher.target.dtype)
        stride, count = chains.stride, weights.shape[1]
        size = max(1, (chunk_rows(len(self.token_ids), weights.device) - self.depth) // stride + 1)
        for start in range(0, count, size):
            rows = slice(start, min(start + size, count))
            # The chains of a chunk score a run of labels between them, so the teacher runs once for all depths.
            span = stride * (rows.stop - start - 1) + 1
            labels = chains.first + stride * start + torch.arange(span + self.depth - 1, device=weights.device)
            lesson = self._lesson(teacher, draft_ids, labels.clamp(max=len(draft_ids) - 1))
            for step, readout in enumerate(readouts):
                with torch.enable_grad():
                    inputs = readout[rows].detach().requires_grad_()
                    logits = self.head.logits(inputs, step + 1, output)
                value, logit_grads, overlaps[step, rows] = logit_loss(
                    self.config, logits.detach(), lesson[step : step + span : stride], weights[step, rows]
                )
                loss += value
                readout_grads[step][rows], *grads = torch.autograd.grad(
                    logits, [inputs, *parameters], logit_grads.to(logits.dtype), allow_unused=True
                )
                for total, grad in zip(parameter_grads, grads, strict=True):
                    if grad is not None:
                        total += grad
        return loss, overlaps, [*readout_grads, *parameter_grads]

    def _lesson(self, teacher: Teacher, draft_ids: Tensor, labels: Tensor) -> Lesson:
        with _no_autocast(labels):
            logits = self.output_in(teacher.target.dtype)(teacher.states[labels]).to(teacher.states.dtype)
        log_probs = logits.log_softmax(dim=1)
        probs, true_probs = log_probs.exp(), None
        if self.config.needs_overlap or self.head.confidence is not None:
            true_probs = probs if self.whole_vocabulary else (logits - teacher.log_totals[labels, None]).exp_()
        return Lesson(draft_ids[labels], probs, -(probs * log_probs).sum(dim=1), true_probs)


def _shares(weights: Tensor) -> Tensor:
    return weights / weights.sum().clamp(min=1)


class _WithGradients(torch.autograd.Function):
    """Ties a value to the inputs whose gradients are already known."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, grads: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple:
        return None, None, *(grad * scale for grad in ctx.saved_tensors)
