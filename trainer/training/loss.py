"""Computes one head's loss on a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
import torch.nn.functional as F
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

from decode.model.target import OutputLayer, Target
from heads import Head, ParallelHead
from heads.spec import HiddenStates
from spec_kernels import dispatch
from spec_kernels.training.distill_loss import TeacherTargets
from spec_kernels.training.fused_linear_distill import linear_distillation
from trainer.config.schema import Recipe
from trainer.data.collate import Labels, TrainBatch
from trainer.training.precision import autocast, full_dtype, mixes_precision
from trainer.training.unroll import unroll

# A chunk holds this many of one depth's logits. A GPU needs large chunks to stay busy, and a CPU needs them to fit its
# cache. With fewer than MIN_ROWS rows, accumulating the output matrix's gradient would take longer than computing it.
CHUNK_ELEMENTS = {"cpu": 2**21, "gpu": 2**25}
MIN_ROWS = {"cpu": 256, "gpu": 1024}


def chunk_rows(width: int, device: torch.device) -> int:
    """Returns how many rows of logits to compute at a time, for a vocabulary of `width` tokens."""
    kind = "gpu" if device.type in dispatch.TRITON_DEVICES else "cpu"
    return max(MIN_ROWS[kind], CHUNK_ELEMENTS[kind] // width)


def taps_needed(head: Head, recipe: Recipe) -> set[int]:
    """Returns the taps that training reads. With cross-entropy alone, the target can stop at the head's deepest tap."""
    needs_final_state = recipe.loss.needs_final_state or head.confidence is not None or not head.taps
    return {*head.taps, head.target.num_layers} if needs_final_state else set(head.taps)


class Teacher:
    """Holds the results of the target's forward pass over a batch, which all heads share."""

    def __init__(self, target: Target, batch: TrainBatch, hidden_states: HiddenStates) -> None:
        self.target = target
        self.batch = batch
        self.hidden_states = hidden_states
        self.full_dtype = next(iter(hidden_states.values())).dtype
        self.embeddings = target.embed(batch.next_tokens).to(self.full_dtype)

    @classmethod
    def from_host(cls, target: Target, batch: TrainBatch, by_sample: list[Tensor], taps: Sequence[int]) -> "Teacher":
        """Moves a batch to the target's device, with each of its samples' hidden states [T - 1, taps, D]."""
        stacked = torch.cat(by_sample).to(target.device).to(full_dtype(target.dtype))
        return cls(target, move_data_to_device(batch, target.device), dict(zip(taps, stacked.unbind(1), strict=True)))

    @cached_property
    def states(self) -> Tensor:
        """Returns the final hidden states [M, D] that predict the labels. No other position ever gets logits."""
        return self.hidden_states[self.target.num_layers][self.batch.label_rows]

    @cached_property
    def log_totals(self) -> Tensor:
        """Returns the logsumexp [M] of the logits over the full vocabulary, which runs the whole output layer."""
        chunks = self.states.to(self.target.dtype).split(chunk_rows(self.target.vocab_size, self.states.device))
        return torch.cat([self.target.logits(chunk).to(self.full_dtype).logsumexp(dim=1) for chunk in chunks])


@dataclass(frozen=True)
class Vocabulary:
    """Holds the tokens that a step's loss is computed on."""

    token_ids: Tensor  # ascending
    rows: Tensor | None  # their draft ids, or None for the whole draft vocabulary
    # This gives the target's output layer for them. It is cached by dtype, or autocast would convert it for each chunk.
    target_output: Callable[[torch.dtype], OutputLayer]

    @classmethod
    def of(cls, target: Target, token_ids: Tensor, rows: Tensor | None = None) -> "Vocabulary":
        return cls(token_ids, rows, cache(partial(target.output_for, token_ids, False)))

    def indices(self, tokens: Tensor) -> Tensor:
        """Returns each token's place among `token_ids`. A token that is not there gets a neighbour's."""
        return torch.searchsorted(self.token_ids, tokens).clamp(max=len(self.token_ids) - 1)

    def contains(self, tokens: Tensor) -> Tensor:
        return self.token_ids[self.indices(tokens)] == tokens


class HeadLoss(nn.Module):
    """Wraps a head, and computes its loss against the teacher."""

    def __init__(self, head: Head, target: Target, recipe: Recipe) -> None:
        super().__init__()
        self.head = head
        self.recipe = recipe
        self.config = recipe.loss
        head.copy_embeddings(target.embed)
        self.depth = recipe.depth
        self.stride = recipe.train.anchor_stride
        self.mixed = mixes_precision(recipe.target.dtype, target.device)
        self.draft_vocabulary = Vocabulary.of(target, head.token_ids.to(target.device))
        if recipe.train.freeze_output:
            for output in head.own_outputs():
                output.requires_grad_(False)

    def forward(self, teacher: Teacher, zero_input: Tensor | float = 0.0) -> Tensor:
        """Returns this batch's part of the step's mean loss.

        ZeRO-3 considers a module's backward pass finished when its inputs have their gradients. The teacher needs none,
        so `zero_input`, a scalar 0, is added. It was created before everything that is computed here, so autograd
        reaches it last.
        """
        with autocast(teacher.embeddings.device, self.mixed):
            return zero_input + self._loss(teacher)

    def _loss(self, teacher: Teacher) -> Tensor:
        head = self.head
        batch = teacher.batch
        train = self.recipe.train
        inputs = (teacher.hidden_states, batch.next_tokens, teacher.embeddings, batch.texts, batch.chains[self.stride])
        readouts = unroll(head, *inputs, self.depth, train.checkpoint_activations, train.compile)

        vocabulary = self._step_vocabulary(teacher)
        scored, logit_weights, readout_weights = self._weights(batch.labels, vocabulary, teacher.full_dtype)
        # The loss is a mean over the whole step, so the weights are normalised over all its batches on all ranks.
        _, step_logit_weights, step_readout_weights = self._weights(batch.step_labels, vocabulary, teacher.full_dtype)
        logit_weights = logit_weights / step_logit_weights.sum().clamp(min=1)
        readout_weights = readout_weights / step_readout_weights.sum().clamp(min=1)

        dtype = torch.bfloat16 if self.mixed else teacher.full_dtype
        stacked = torch.stack([readout.to(dtype) for readout in readouts])
        loss, overlaps = self._distil(stacked, logit_weights, teacher, vocabulary)
        if isinstance(head, ParallelHead) and head.markov is not None and head.markov.shortlist:
            # The logits without the selector choose its shortlist, so they are trained by themselves too.
            width = head.target.hidden_size
            without_selector = F.pad(stacked[..., :width], (0, stacked.shape[2] - width))
            loss = loss + self._distil(without_selector, logit_weights, teacher, vocabulary)[0]
        for readout, labels, weight, overlap in zip(readouts, scored, readout_weights, overlaps, strict=True):
            if self.config.features:
                predicted = readout[:, : teacher.states.shape[1]].to(weight.dtype)
                distances = F.smooth_l1_loss(predicted, teacher.states[labels], reduction="none").mean(dim=1)
                loss = loss + self.config.features * (distances * weight).sum()
            if head.confidence is not None:
                confidence_logits = head.confidence(readout)[:, 0].to(weight.dtype)
                loss = loss + F.binary_cross_entropy_with_logits(confidence_logits, overlap, weight, reduction="sum")
        return loss

    def _step_vocabulary(self, teacher: Teacher) -> Vocabulary:
        """Returns `loss.vocabulary` tokens: the step's labels on all ranks, and the most frequent others."""
        whole = self.draft_vocabulary
        size = self.config.vocabulary
        if size is None or size >= len(whole.token_ids):
            return whole
        labels = teacher.batch.step_labels.tokens
        counts = self.head.token_counts.to(labels.device)
        label_counts = torch.zeros_like(counts).index_add(0, whole.indices(labels), whole.contains(labels).long())
        priorities = counts + (label_counts > 0) * (counts.max() + 1)
        rows = priorities.argsort(descending=True, stable=True)[:size].sort().values
        return Vocabulary.of(teacher.target, whole.token_ids[rows], rows)

    def _distil(
        self, readouts: Tensor, weights: Tensor, teacher: Teacher, vocabulary: Vocabulary
    ) -> tuple[Tensor, Tensor]:
        """Returns the loss on the logits of the readouts [K, N, W], and each one's overlap with the teacher."""
        return linear_distillation(
            readouts,
            partial(self._logits, vocabulary),
            self.head.logit_parameters(),
            weights,
            partial(self._teacher_targets, teacher, vocabulary),
            self.stride,
            self.config.terms,
            max(1, chunk_rows(len(vocabulary.token_ids), weights.device) // self.stride),
        )

    def _weights(self, labels: Labels, vocabulary: Vocabulary, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the label index that each chain predicts at each depth, and the weights of its two kinds of loss.

        Each is [K, N]. The weight is depth_decay ** (depth - 1), first for the terms on logits, then for those on
        readouts.
        """
        steps = torch.arange(self.depth, device=labels.tokens.device)[:, None]
        wanted = labels.chain_starts(self.stride) + steps
        scored = wanted.clamp(max=len(labels.tokens) - 1)
        reached = (wanted == scored) & (labels.run_lengths[scored] > steps)  # a chain stops at a token that is no label
        weights = reached * self.config.depth_decay ** steps.to(dtype)
        # If the label is outside the draft vocabulary, the target's probabilities within that vocabulary are noise.
        return scored, weights * vocabulary.contains(labels.tokens)[scored], weights

    def _logits(self, vocabulary: Vocabulary, readouts: Tensor) -> Tensor:
        def frozen(states: Tensor) -> Tensor:
            return vocabulary.target_output(readouts.dtype)(states)

        logits = partial(self.head.logits, target_output=frozen, rows=vocabulary.rows)
        if len(self.head.own_outputs()) > 1:
            return torch.stack([logits(readout, depth) for depth, readout in enumerate(readouts, start=1)])
        return logits(readouts, 1)  # depths that share a matrix share one multiplication

    def _teacher_targets(self, teacher: Teacher, vocabulary: Vocabulary, start: int, stop: int) -> TeacherTargets:
        """Returns the target's labels and logits for one chunk of labels."""
        labels = teacher.batch.labels
        device = teacher.embeddings.device
        rows = (labels.chain_offset % self.stride + torch.arange(start, stop, device=device)).clamp(
            max=len(labels.tokens) - 1
        )
        wants_overlap = self.config.needs_overlap or self.head.confidence is not None
        logits = None
        log_totals = None
        with autocast(device, False):
            if self.config.kl or wants_overlap:
                logits = vocabulary.target_output(teacher.target.dtype)(teacher.states[rows])
            if wants_overlap and logits is not None:
                if len(vocabulary.token_ids) == teacher.target.vocab_size:
                    log_totals = logits.to(teacher.full_dtype).logsumexp(dim=1)
                else:
                    log_totals = teacher.log_totals[rows]
        return TeacherTargets(vocabulary.indices(labels.tokens[rows]), logits, log_totals)
