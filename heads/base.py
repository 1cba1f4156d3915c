"""Defines the interface through which training and decoding run a head.

A tap is an index into transformers' `hidden_states`: i < L is the input of layer i, and L is the last layer's output
after the final norm. In shapes, Vd is the size of the draft vocabulary and W is the width of a head's state.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heads.spec import Attend, HiddenStates, KVShape, Projection, TargetSpec
from spec_common.typed_config import Positive, config

HiddenStatesFn = Callable[[Tensor, int], Tensor]  # gives the target's hidden states [T, D] for tokens [T] and a tap
MAX_PADDING = 512  # Two models with one tokenizer may differ by this many padding rows in their embeddings.
NUM_TYPICAL_TOKENS = 4096  # This many of the most frequent tokens are enough for statistics of the embeddings.
# A new head's logits are scaled by this. If it were as confident as the target, its first steps would only undo that.
INITIAL_LOGIT_SCALE = 0.5


@config(prefix="head.")
class HeadConfig:
    """Holds the keys that every head has.

    Args:
        kind: The type of head.
        draft_vocab_size: How many of the most frequent reply tokens the head can draft. null is all.
    """

    kind: str
    draft_vocab_size: Positive[int] | None = None

    @property
    def max_depth(self) -> int | None:
        """Returns how many tokens the head drafts if it has weights or slots for each depth, and otherwise None."""
        return None

    @property
    def needs_unrolling(self) -> bool:
        """Tells whether deeper drafts need training of their own. A language model drafts every depth alike."""
        return True

    def added_to(self, earlier: "HeadConfig") -> dict[str, Any]:
        """Returns the keys for parts that a warm start lacks, and that change nothing until they are trained."""
        return {}


class Head(nn.Module, ABC):
    """Drafts tokens from the target's hidden states.

    Row t pairs the target's hidden states at position t with token t + 1. From there, depth j scores token t + 1 + j.

    A head extends `SequentialHead` or `ParallelHead`. Training unrolls their methods along the true tokens, and
    decoding builds a tree with them. Both end in a *readout*: the pre-logit hidden state. The logits are a separate
    step, so that the loss can compute them one chunk at a time.
    """

    d2t: Tensor  # [Vd]: draft token i is the target's token i + d2t[i]
    token_counts: Tensor  # [Vd]: how often each draft token is a label in the data that it is being trained on
    embed_tokens: Tensor | None  # [V, W]: a frozen table that is saved with the head, and replaces the target's

    def __init__(self, config: HeadConfig, target: TargetSpec) -> None:
        """Keeps `config` for saving, so a subclass first fills in the defaults that depend on the target."""
        super().__init__()
        self.config = config
        self.target = target
        self.taps: Sequence[int] = (target.num_layers,)  # the hidden states that `read` needs
        self.kv_shape = KVShape(0, 0, 0, 0)  # what `attend` will be given
        self.state_width = target.hidden_size  # W, of the states that `read` gives
        # This predicts from a readout the log odds that its top token is accepted. Without it, the logits are used.
        self.confidence: nn.Linear | None = None
        # A published head may come with an embedding table [V, D]. It drafts with that, unless it is the target's.
        self.own_embeddings: Tensor | None = None
        size = min(config.draft_vocab_size or target.vocab_size, target.vocab_size)
        self.register_buffer("d2t", torch.zeros(size, dtype=torch.int64))
        self.register_buffer("token_counts", torch.zeros_like(self.d2t), persistent=False)
        keeps_table = vars(config).get("keep_embeddings")
        table = torch.zeros(target.vocab_size, target.hidden_size) if keeps_table else None
        self.register_buffer("embed_tokens", table)

    @abstractmethod
    def read(self, hidden_states: HiddenStates, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Returns states [B, T, W] from the hidden states at `positions` [B, T] and the next tokens' embeddings."""

    def own_outputs(self) -> Sequence[Any]:
        """Returns the head's output layers: one, or one for each depth, or none if it uses the target's."""
        return ()

    def logits(self, readouts: Tensor, depth: int, target_output: Projection, rows: Tensor | None = None) -> Tensor:
        """Returns logits [..., Vd], or only those of the draft ids `rows`.

        `target_output` is the target's frozen output layer, cut to the same tokens.
        """
        outputs = self.own_outputs()
        if not outputs:
            return target_output(readouts)
        return _project(outputs[min(depth, len(outputs)) - 1], readouts, rows)

    def logit_parameters(self) -> list[nn.Parameter]:
        """Returns the weights that `logits` uses and that are trained."""
        return [weight for output in self.own_outputs() for weight in output.parameters() if weight.requires_grad]

    @property
    def token_ids(self) -> Tensor:
        """Returns the target's id of each draft token, [Vd], in ascending order."""
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def copy_embeddings(self, embed: Any) -> None:
        """Copies the target's embeddings that the head needs. They are not saved, so call this before each use."""

    @torch.no_grad()
    def start_from(self, token_counts: Tensor, embed: Any, output_matrix: Tensor, read: HiddenStatesFn) -> None:
        """Initialises a new head from its target.

        The draft vocabulary becomes the most frequent tokens of `token_counts` [V], and the head's own output layers
        start from their rows of the target's `output_matrix` [V, D].
        """
        by_count = self.choose_vocabulary(token_counts)
        for output in self.own_outputs():
            output.weight.copy_(self.initial_output_rows(self.token_ids, output_matrix))
            if output.bias is not None:
                output.bias.zero_()
        device = output_matrix.device
        typical_ids = by_count[:NUM_TYPICAL_TOKENS]
        embeddings = embed(typical_ids.to(device)).float().cpu()
        self.adapt_to(typical_ids, embeddings, lambda text, tap: read(text.to(device), tap).cpu())

    def initial_output_rows(self, token_ids: Tensor, output_matrix: Tensor) -> Tensor:
        """Returns the rows for these tokens that the head's own output layers start from."""
        # A warm start may have been trained with more padding rows than this target has.
        rows = token_ids.to(output_matrix.device).clamp(max=len(output_matrix) - 1)
        return INITIAL_LOGIT_SCALE * output_matrix[rows]

    def choose_vocabulary(self, token_counts: Tensor) -> Tensor:
        """Makes the most frequent tokens the draft vocabulary. Returns all the tokens, the most frequent first."""
        by_count = token_counts.argsort(descending=True, stable=True)
        ids = by_count[: len(self.d2t)].sort().values
        self.d2t.copy_(ids - torch.arange(len(ids), device=ids.device))
        return by_count

    def adapt_to(self, typical_ids: Tensor, embeddings: Tensor, read: HiddenStatesFn) -> None:
        """Initialises the weights that depend on the target, from its most frequent tokens and their embeddings."""


@dataclass(frozen=True, kw_only=True)
class StepParts:
    """Names the modules of a head whose step is `LlamaStyleLayer`s, so that a CPU can run its whole draft in C.

    `read` must be `step` on tap_join(joined_taps_norm(cat(tap_norms(hidden states)))). `step` must be the layers on
    join(cat(embedding_norm(embedding), state_norm(state))). Without `join`, a layer that has an embedding norm takes
    the state and the embedding, and any other takes the embedding alone.
    `readout` must be `final_norm`. None, or an `nn.Identity`, leaves a part out.
    """

    layers: Sequence[nn.Module]
    tap_norms: Sequence[nn.Module | None] = (None,)
    joined_taps_norm: nn.Module | None = None
    tap_join: nn.Module | None = None
    embedding_norm: nn.Module | None = None
    embedding_scale: float = 1.0  # It takes the place of `embedding_norm`.
    state_norm: nn.Module | None = None
    join: nn.Module | None = None
    final_norm: nn.Module | None = None
    feeds_back_normed: bool = False  # whether `final_norm` ends `step`, and is not part of `readout`


class SequentialHead(Head):
    """Drafts one depth at a time, conditioned on the tokens that it has drafted."""

    @abstractmethod
    def step(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Advances each state by the token that was drafted from it."""

    def readout(self, states: Tensor, depth: int) -> Tensor:
        """Returns the pre-logit hidden states for the tokens at `depth`, which counts from 1."""
        return states

    def step_parts(self) -> StepParts | None:
        """Describes the head to the C kernel. A head that returns None drafts through its own methods."""
        return None


class Markov(nn.Module):
    """Adds low-rank logits that depend on the previous token, which links tokens that were drafted in parallel.

    logits[b] += output[b] . table[previous]                        as in DSpark
    logits[b] += output[b] . (table[previous] * gate(vector))       with a gate, as in DFlash 2's selector
    """

    def __init__(self, vocab_size: int, rank: int, draft_vocab_size: int) -> None:
        super().__init__()
        self.table = nn.Embedding(vocab_size, rank)
        self.output = nn.Linear(rank, draft_vocab_size, bias=False)
        nn.init.zeros_(self.output.weight)
        self.gate: nn.Module | None = None
        self.shortlist: int | None = None  # Drafting chooses among this many tokens, the best without this term.

    def forward(self, vectors: Tensor, previous: Tensor) -> Tensor:
        codes = self.table(previous)
        return codes if self.gate is None else codes * self.gate(vectors)

    def shortlisted(self, logits: Tensor) -> Tensor:
        """Takes logits without this term, and makes those of the tokens that are not on the shortlist -inf."""
        if self.shortlist is None or self.shortlist >= logits.shape[-1]:
            return logits
        values, ids = logits.topk(self.shortlist)
        return torch.full_like(logits, -torch.inf).scatter(-1, ids, values)


class ParallelHead(Head):
    """Drafts every depth in one pass."""

    def __init__(self, config: HeadConfig, target: TargetSpec) -> None:
        super().__init__(config, target)
        self.slots = 0  # how many tokens `block` attends with for each state
        # In these layers a slot sees only the slots up to itself. In the others, they all see each other.
        self.causal_layers: Collection[int] = ()
        self.markov: Markov | None = None

    @abstractmethod
    def block(self, states: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Returns a vector for each depth, [B, A, K, D], from the states of the A anchor rows at `positions`."""

    def readout(self, vectors: Tensor, previous: Tensor) -> Tensor:
        """Returns readouts from one depth's vectors [..., D] and the ids of the tokens at the depth before."""
        return vectors if self.markov is None else torch.cat([vectors, self.markov(vectors, previous)], dim=-1)

    def logits(self, readouts: Tensor, depth: int, target_output: Projection, rows: Tensor | None = None) -> Tensor:
        width = self.target.hidden_size
        logits = super().logits(readouts[..., :width], depth, target_output, rows)
        return logits if self.markov is None else logits + _project(self.markov.output, readouts[..., width:], rows)

    def block_logits(self, block: Tensor, target_output: Projection) -> Sequence[Tensor]:
        """Returns each depth's logits without the Markov term. Depths that share a matrix share one matmul."""
        outputs = self.own_outputs() or [target_output]
        if len(outputs) == 1:
            return outputs[0](block).unbind(2)
        return [output(vectors) for output, vectors in zip(outputs, block.unbind(2), strict=False)]

    def logit_parameters(self) -> list[nn.Parameter]:
        parameters = super().logit_parameters()
        if self.markov is not None:
            parameters += self.markov.output.parameters()
        return parameters


def _project(linear: Any, x: Tensor, rows: Tensor | None) -> Tensor:
    """Applies a linear layer, or only some of its rows."""
    if rows is None:
        return linear(x)
    return F.linear(x, linear.weight[rows], None if linear.bias is None else linear.bias[rows])
