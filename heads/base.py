"""What a head is told about its target, and what it offers the two drivers.

Features are named by their index in transformers' `hidden_states`: i < L is the input of layer i,
and L is the last layer's output after the final norm.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from heads.spec import Attend, HiddenStates, KVShape, Projection, TargetSpec
from spec_common.errors import require_positive

Reader = Callable[[Tensor, int], Tensor]  # the target's features [T, D] of one text [T], at one tap
MAX_PADDING = 512  # rows by which two models with one tokenizer differ
TYPICAL_TOKENS = 4096  # enough of the most frequent to tell what embeddings look like
# An untrained head that is as sure as its target spends its first steps on learning to doubt.
FIRST_SHARPNESS = 0.5


@dataclass
class HeadConfig:
    """What every head has.

    Args:
        kind: The type of head.
        draft_vocab_size: How many of the most frequent reply tokens the head can draft. null is all.
    """

    kind: str
    draft_vocab_size: int | None = None

    def __post_init__(self) -> None:
        require_positive(self, "draft_vocab_size", prefix="head.")

    @property
    def max_depth(self) -> int | None:
        """How many tokens the head drafts, if it has weights or slots for each."""
        return None


class Head(nn.Module, ABC):
    """Row t pairs the target's features at t with token t + 1. From there, depth j scores token t + 1 + j.

    A head extends `SequentialHead` or `ParallelHead`. Training unrolls their methods along the true tokens,
    and decoding grows a tree with them. Both end in a *readout*, the vector from which logits are made,
    so that the loss can make those a chunk at a time.
    """

    d2t: Tensor  # [Vd]: draft token i is the target's token i + d2t[i]

    def __init__(self, config: HeadConfig, target: TargetSpec) -> None:
        """`config` is saved as it is given, so fill in the defaults that depend on the target."""
        super().__init__()
        self.config, self.target = config, target
        self.taps: Sequence[int] = (target.num_layers,)  # the features that `read` needs
        self.kv_shape = KVShape(0, 0, 0, 0)  # what `attend` will be given
        self.state_width = target.hidden_size  # W, of the states that `read` gives
        # From a readout, the log odds that its first guess is accepted. Without it, the logits say that.
        self.confidence: nn.Linear | None = None
        # A published head may come with an embedding table [V, D]. It drafts with that, unless it is the target's.
        self.own_embeddings: Tensor | None = None
        size = min(config.draft_vocab_size or target.vocab_size, target.vocab_size)
        self.register_buffer("d2t", torch.zeros(size, dtype=torch.int64))

    @abstractmethod
    def read(self, hidden_states: HiddenStates, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """States [B, T, W] from the features at `positions` [B, T] and the tokens after them."""

    def own_outputs(self) -> Sequence[Any]:
        """Its output layers: one, or one for each depth, or none if it scores with the target's."""
        return ()

    def logits(self, readouts: Tensor, depth: int, target_output: Projection) -> Tensor:  # [..., Vd]
        """`target_output` is the target's frozen output layer, cut to the draft vocabulary."""
        outputs = self.own_outputs() or [target_output]
        return outputs[min(depth, len(outputs)) - 1](readouts)

    def logit_parameters(self) -> list[nn.Parameter]:
        """The weights that `logits` uses."""
        return [weight for output in self.own_outputs() for weight in output.parameters()]

    @property
    def token_ids(self) -> Tensor:
        """[Vd]: the target's id of each draft token, ascending."""
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def borrow(self, embed: Any) -> None:
        """Copies what it needs of the target's embeddings. That is not saved, so call it before each use."""

    def load_released(self) -> None:
        """Takes the weights, if any, that were released with the target."""

    @torch.no_grad()
    def start_from(self, token_counts: Tensor, embed: Any, output_matrix: Tensor, read: Reader) -> None:
        """Keeps the most frequent tokens of `token_counts` [V], with the target's rows [V, D] for them."""
        by_count = token_counts.argsort(descending=True, stable=True)
        ids = by_count[: len(self.d2t)].sort().values
        self.d2t.copy_(ids - torch.arange(len(ids), device=ids.device))
        for output in self.own_outputs():
            output.weight.copy_(FIRST_SHARPNESS * output_matrix[ids.to(output_matrix.device)])
            if output.bias is not None:
                output.bias.zero_()
        device, typical_ids = output_matrix.device, by_count[:TYPICAL_TOKENS]
        embeddings = embed(typical_ids.to(device)).float().cpu()
        self.adapt_to(typical_ids, embeddings, lambda text, tap: read(text.to(device), tap).cpu())

    def adapt_to(self, typical_ids: Tensor, embeddings: Tensor, read: Reader) -> None:
        """Sets the first weights that depend on the target, from its most frequent tokens and their embeddings."""


class SequentialHead(Head):
    """Drafts a depth at a time, and sees the tokens that it has drafted."""

    @abstractmethod
    def step(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Advances each state by the token that was drafted from it."""

    def readout(self, states: Tensor, depth: int) -> Tensor:
        return states


class Markov(nn.Module):
    """A low-rank table of logits by the token before, which ties together drafts that were made at once."""

    def __init__(self, vocab_size: int, rank: int, draft_vocab_size: int) -> None:
        super().__init__()
        self.table = nn.Embedding(vocab_size, rank)
        self.output = nn.Linear(rank, draft_vocab_size, bias=False)
        nn.init.zeros_(self.output.weight)


class ParallelHead(Head):
    """Drafts every depth in one pass."""

    def __init__(self, config: HeadConfig, target: TargetSpec) -> None:
        super().__init__(config, target)
        self.slots = 0  # how many tokens `block` attends with for each state; they all see each other
        self.markov: Markov | None = None

    @abstractmethod
    def block(self, states: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """A vector for each depth, [B, A, K, D], from the states of the rows at `positions` [B, A]."""

    def readout(self, vectors: Tensor, previous: Tensor) -> Tensor:
        """From one depth's vectors [..., D], and the ids of the tokens before those that they score."""
        return vectors if self.markov is None else torch.cat([vectors, self.markov.table(previous)], dim=-1)

    def logits(self, readouts: Tensor, depth: int, target_output: Projection) -> Tensor:
        width = self.target.hidden_size
        logits = super().logits(readouts[..., :width], depth, target_output)
        return logits if self.markov is None else logits + self.markov.output(readouts[..., width:])

    def block_logits(self, block: Tensor, target_output: Projection) -> Sequence[Tensor]:
        """Each depth's logits before the Markov term. A matrix that the depths share is read once."""
        outputs = self.own_outputs() or [target_output]
        if len(outputs) == 1:
            return outputs[0](block).unbind(2)
        return [output(vectors) for output, vectors in zip(outputs, block.unbind(2), strict=False)]

    def logit_parameters(self) -> list[nn.Parameter]:
        return super().logit_parameters() + ([] if self.markov is None else list(self.markov.output.parameters()))
