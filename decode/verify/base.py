"""Defines the interface of a verifier, and the default verifier, which accepts exact matches."""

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
    """Holds tensors [B, K + 1, 1 + top]: for each node of a path, the emitted token and then the most likely ones."""

    token_ids: Tensor
    values: Tensor
    ranks: Tensor

    @classmethod
    def of(cls, logits: Tensor, verified: "VerifyOutput", top: int) -> "Logprobs":
        """Computes the logprobs along the accepted paths, from the target's unprocessed logits [B, N, V]."""
        rows = torch.arange(len(logits), device=logits.device)[:, None]
        logprobs = to_float32(logits[rows, verified.paths]).log_softmax(dim=2)
        tokens = verified.tokens[:, :, None]
        emitted = logprobs.gather(2, tokens)
        emitted_ranks = (logprobs > emitted).sum(dim=2, keepdim=True) + 1
        likeliest = logprobs.topk(min(top, logits.shape[2]), dim=2)
        likeliest_ranks = torch.ones_like(likeliest.indices).cumsum(dim=2)
        return cls(
            torch.cat([tokens, likeliest.indices], dim=2),
            torch.cat([emitted, likeliest.values], dim=2),
            torch.cat([emitted_ranks, likeliest_ranks], dim=2),
        )


@dataclass
class VerifyOutput:
    """Holds each request's accepted path, and the tokens that it emits."""

    paths: Tensor  # [B, K + 1]: nodes from the root, padded with 0
    lengths: Tensor  # [B]: how many of them are real
    tokens: Tensor  # [B, K + 1]: the token after each, which is emitted
    logprobs: Logprobs | None = None
    # [B, K + 1]: the target's highest logit at each node, which the runner fills in. Where it is not finite, the
    # logits held NaN or +inf or were all -inf, and the tokens from there on mean nothing.
    top_logits: Tensor | None = None


class Verifier:
    """Decides which draft tokens are accepted.

    This base class accepts a token where it equals the target's own choice, so no draft changes the text.
    """

    lossy = False  # whether the text leaves the target's distribution
    depends_on_draft = False  # whether one seed gives other text with another draft
    needs_tokens = False  # whether `prepare_inputs` reads the requests' tokens, so that steps cannot overlap
    needs_draft_probs = False  # whether drafters that sample should fill `Tree.draft_probs`

    def prepare(self, vocab_size: int) -> None:
        """Checks the verifier against the model, when an engine is built."""
        if self.lossy:
            logging.getLogger(__name__).warning(
                f"{type(self).__name__} accepts drafts that the target would not have generated, so it changes the "
                "text. Use the default verifier to keep the target's own."
            )

    def prepare_inputs(self, batch: Batch, stager: Stager) -> Staged:
        """Does the host's share before a step. `verify` finds the result in `batch.verifier_inputs`.

        Tensors go through `stager`, with `batch.num_pad_rows` extra rows, because a CUDA graph may replay `verify`.
        """
        return Staged()

    def verify(self, batch: Batch, tree: Tree, logits: Tensor) -> VerifyOutput:
        """Verifies the trees against the target's logits [B, N, V], which it may overwrite.

        A node's logits may not be finite. The token after that node may then be any id in the vocabulary.
        """
        sampler = batch.sampler
        positions = batch.context_lens[:, None] + tree.depths + 1
        # Logprobs are reported from the unprocessed logits, so those must be kept.
        writable = logits if sampler.logprobs is None else logits.clone()
        verified = self.accept(batch, tree, sampler.penalize(writable, tree, positions), positions)
        if sampler.logprobs is not None:
            verified.logprobs = Logprobs.of(logits, verified, sampler.logprobs)
        return verified

    def accept(self, batch: Batch, tree: Tree, logits: Tensor, positions: Tensor) -> VerifyOutput:
        """Chooses the accepted paths. A subclass overrides this.

        The logits are penalised but not filtered. They predict the tokens at `positions` [B, N].
        """
        return follow(batch, tree, batch.sampler.choose(logits, positions))


def follow(batch: Batch, tree: Tree, choices: Tensor) -> VerifyOutput:
    """Accepts the longest path on which each node's token equals `choices` [B, N] at its parent."""
    if tree.size == 1:  # The path is only node 0, and `parents` already holds that.
        return VerifyOutput(tree.parents, choices.new_ones(len(choices)), choices)
    drafts = tree.tokens.masked_fill(~tree.valid, -1)
    paths, lengths = longest_path(
        drafts, tree.parents, tree.depths, choices, batch.stop_ids, batch.remaining_tokens, tree.max_depth
    )
    return VerifyOutput(paths, lengths, choices.gather(1, paths))
