"""One head's loss on a batch."""

from functools import cache, cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from decode.model.target import Target
from heads import Head
from heads.spec import HiddenStates
from spec_kernels import dispatch
from spec_kernels.training.distill_loss import TeacherTargets
from spec_kernels.training.fused_linear_distill import linear_distillation
from trainer.config.schema import Recipe
from trainer.data.collate import Labels, TrainBatch
from trainer.training.precision import autocast, mixes_precision
from trainer.training.unroll import unroll

# Of one depth's logits: a GPU needs tall chunks to stay busy, and a CPU wants them to stay in its cache. With
# fewer rows than the least, adding up the output matrix's gradient would take longer than computing it.
CHUNK_ELEMENTS, MIN_ROWS = {"cpu": 2**21, "gpu": 2**25}, {"cpu": 256, "gpu": 1024}


def chunk_rows(width: int, device: torch.device) -> int:
    kind = "gpu" if device.type in dispatch.TRITON_DEVICES else "cpu"
    return max(MIN_ROWS[kind], CHUNK_ELEMENTS[kind] // width)


def taps_needed(head: Head, recipe: Recipe) -> set[int]:
    """Cross-entropy alone needs no final state, so the target can stop at the head's deepest tap."""
    taught = recipe.loss.needs_final_state or head.confidence is not None
    return {*head.taps, head.target.num_layers} if taught else set(head.taps)


class Teacher:
    """The target's pass over a batch. All heads share it."""

    def __init__(self, target: Target, batch: TrainBatch, hidden_states: HiddenStates) -> None:
        self.target, self.batch, self.hidden_states = target, batch, hidden_states
        self.precise = next(iter(hidden_states.values())).dtype
        self.embeddings = target.embed(batch.next_tokens).to(self.precise)

    @cached_property
    def states(self) -> Tensor:
        """[M, D]: those from which the target chose the labels. No other position ever gets logits."""
        return self.hidden_states[self.target.num_layers][self.batch.label_rows]

    @cached_property
    def log_totals(self) -> Tensor:
        """[M]: the softmax's denominator over the whole vocabulary. It costs the target's whole output layer."""
        chunks = self.states.to(self.target.dtype).split(chunk_rows(self.target.vocab_size, self.states.device))
        return torch.cat([self.target.logits(chunk).to(self.precise).logsumexp(dim=1) for chunk in chunks])


class Objective(nn.Module):
    def __init__(self, head: Head, target: Target, recipe: Recipe) -> None:
        super().__init__()
        self.head, self.recipe, self.config = head, recipe, recipe.loss
        head.borrow(target.embed)
        self.depth, self.stride = recipe.depth, recipe.train.anchor_stride
        self.mixed = mixes_precision(recipe.target.dtype, target.device)
        self.token_ids = ids = head.token_ids.to(target.device)
        # By dtype, because autocast would convert a frozen matrix again for every chunk.
        self.output_in = cache(partial(target.output_for, ids, False))
        self.whole_vocabulary = len(ids) == target.vocab_size

    def forward(self, teacher: Teacher, stand_in: Tensor) -> Tensor:
        """The batch's part of its step's mean loss.

        ZeRO-3 takes a module's backward pass to be over when its inputs have their gradients. The teacher needs
        none, so `stand_in`, a 0, is added. It is older than all that is computed here, so autograd comes to it last.
        """
        with autocast(stand_in.device, self.mixed):
            return stand_in + self._loss(teacher)

    def _loss(self, teacher: Teacher) -> Tensor:
        head, batch, train = self.head, teacher.batch, self.recipe.train
        inputs = (teacher.hidden_states, batch.next_tokens, teacher.embeddings, batch.texts, batch.chains[self.stride])
        readouts = unroll(head, *inputs, self.depth, train.checkpoint_activations, train.compile)

        scored, *own = self._weights(batch.labels, teacher.precise)
        _, *of_step = self._weights(batch.step_labels, teacher.precise)
        on_logits, on_readouts = (part / whole.sum().clamp(min=1) for part, whole in zip(own, of_step, strict=True))

        dtype = torch.bfloat16 if self.mixed else teacher.precise
        loss, overlaps = linear_distillation(
            torch.stack([readout.to(dtype) for readout in readouts]),
            partial(self._logits, dtype=dtype),
            head.logit_parameters(),
            on_logits,
            partial(self._lesson, teacher),
            self.stride,
            self.config.terms,
            max(1, chunk_rows(len(self.token_ids), on_logits.device) // self.stride),
        )
        for readout, labels, weight, overlap in zip(readouts, scored, on_readouts, overlaps, strict=True):
            if self.config.features:
                guess = readout[:, : teacher.states.shape[1]].to(weight.dtype)
                distances = F.smooth_l1_loss(guess, teacher.states[labels], reduction="none").mean(dim=1)
                loss = loss + self.config.features * (distances * weight).sum()
            if head.confidence is not None:
                odds = head.confidence(readout)[:, 0].to(weight.dtype)
                loss = loss + F.binary_cross_entropy_with_logits(odds, overlap, weight, reduction="sum")
        return loss

    def _weights(self, labels: Labels, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Each [K, N]: the label that a chain scores at a depth, and its weight on the logits and on the readout."""
        steps = torch.arange(self.depth, device=labels.tokens.device)[:, None]
        wanted = labels.beginnings(self.stride) + steps
        scored = wanted.clamp(max=len(labels.tokens) - 1)
        reached = (wanted == scored) & (labels.streaks[scored] > steps)  # if labels run on unbroken
        weights = reached * self.config.depth_decay ** steps.to(dtype)
        # Where the head cannot say the label, the teacher's odds among the tokens left are noise.
        draftable = self.token_ids[self._draft_ids(labels.tokens)] == labels.tokens
        return scored, weights * draftable[scored], weights

    def _draft_ids(self, tokens: Tensor) -> Tensor:
        return torch.searchsorted(self.token_ids, tokens).clamp(max=len(self.token_ids) - 1)

    def _logits(self, readouts: Tensor, dtype: torch.dtype) -> Tensor:
        def frozen(states: Tensor) -> Tensor:
            return self.output_in(dtype)(states)

        if len(self.head.own_outputs()) > 1:
            return torch.stack([self.head.logits(x, depth, frozen) for depth, x in enumerate(readouts, start=1)])
        return self.head.logits(readouts, 1, frozen)  # depths that share a matrix share one product

    def _lesson(self, teacher: Teacher, start: int, stop: int) -> TeacherTargets:
        labels, device = teacher.batch.labels, teacher.embeddings.device
        rows = (labels.turn % self.stride + torch.arange(start, stop, device=device)).clamp(max=len(labels.tokens) - 1)
        wants_overlap = self.config.needs_overlap or self.head.confidence is not None
        logits = log_totals = None
        with autocast(device, False):
            if self.config.kl or wants_overlap:
                logits = self.output_in(teacher.target.dtype)(teacher.states[rows])
            if wants_overlap and logits is not None:
                whole = self.whole_vocabulary
                log_totals = logits.to(teacher.precise).logsumexp(dim=1) if whole else teacher.log_totals[rows]
        return TeacherTargets(self._draft_ids(labels.tokens[rows]), logits, log_totals)
