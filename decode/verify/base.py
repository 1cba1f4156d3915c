"""What the engine asks of an acceptance rule, and the default one."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.staging import Staged, Stager
from decode.core.tree import Tree
from decode.sampling.sampler import to_float32
from spec_kernels import longest_path


class Logprobs(NamedTuple):
    """Each [B, K + 1, 1 + top]: for the token after each node of a path, and then for the likeliest there."""

    token_ids: Tensor
    values: Tensor
    ranks: Tensor

    @classmethod
    def of(cls, logits: Tensor, verified: "VerifyOutput", top: int) -> "Logprobs":
        rows = torch.arange(len(logits), device=logits.device)[:, None]
        logprobs, tokens = to_float32(logits[rows, verified.paths]).log_softmax(dim=2), verified.tokens[:, :, None]
        emitted, likeliest = logprobs.gather(2, tokens), logprobs.topk(min(top, logits.shape[2]), dim=2)
        above = [(logprobs > emitted).sum(dim=2, keepdim=True), torch.ones_like(likeliest.indices).cumsum(dim=2) - 1]
        return cls(
            torch.cat([tokens, likeliest.indices], dim=2),
            torch.cat([emitted, likeliest.values], dim=2),
            torch.cat(above, dim=2) + 1,
        )


@dataclass
class VerifyOutput:
    paths: Tensor  # [B, K + 1]: nodes from the root, padded with 0
    lengths: Tensor  # [B]: how many of them are real
    tokens: Tensor  # [B, K + 1]: the token after each, which is emitted
    logprobs: Logprobs | None = None
    # [B, K + 1]: the target's highest logit at each node, which the runner fills in. Where it is not finite, the
    # logits held NaN or +inf or were all -inf, and the tokens from there on mean nothing.
    top_logits: Tensor | None = None


class Verifier:
    """This base class accepts a draft where it equals the target's own choice, so no draft changes the text."""

    lossy = False  # whether the text leaves the target's distribution
    depends_on_draft = False  # whether one seed gives other text with another draft
    needs_tokens = False  # whether `stage` reads the requests' tokens, so that a step must wait for the last one
    needs_draft_probs = False  # whether drafters that sample should fill `Tree.draft_probs`

    def prepare(self, vocab_size: int) -> None:
        """An engine is about to use it."""
        if self.lossy:
            logging.getLogger(__name__).warning(
                f"{type(self).__name__} accepts drafts that the target would not have written, so it changes the "
                "text. Use the default rule to keep the target's own."
            )

    def prepare_inputs(self, batch: Batch, stager: Stager) -> Staged:
        """Does the host's share before a step. `verify` finds the result in `batch.verifier_inputs`.

        Tensors go through `stager`, with `batch.num_pad_rows` extra rows, because a CUDA graph may replay `verify`.
        """
        return Staged()

    def verify(self, batch: Batch, tree: Tree, logits: Tensor) -> VerifyOutput:
        """From the target's logits [B, N, V], which it may overwrite.

        A node's logits may not be finite. The token after that node may then be any id in the vocabulary.
        """
        sampler, positions = batch.sampler, batch.context_lens[:, None] + tree.depths + 1
        own = logits if sampler.logprobs is None else logits.clone()
        verified = self.accept(batch, tree, sampler.penalize(own, tree, positions), positions)
        if sampler.logprobs is not None:
            verified.logprobs = Logprobs.of(logits, verified, sampler.logprobs)
        return verified

    def accept(self, batch: Batch, tree: Tree, logits: Tensor, positions: Tensor) -> VerifyOutput:
        """What sets a rule apart. The logits are penalized but not filtered, and choose for `positions` [B, N]."""
        return follow(batch, tree, batch.sampler.choose(logits, positions))


def follow(batch: Batch, tree: Tree, choices: Tensor) -> VerifyOutput:
    """The longest path on which each node is the choice [B, N] at its parent."""
    if tree.size == 1:  # the path is node 0, which is what the root names as its parent
        return VerifyOutput(tree.parents, choices.new_ones(len(choices)), choices)
    drafts = tree.tokens.masked_fill(~tree.valid, -1)
    paths, lengths = longest_path(
        drafts, tree.parents, tree.depths, choices, batch.stop_ids, batch.remaining_tokens, tree.max_depth
    )
    return VerifyOutput(paths, lengths, choices.gather(1, paths))
