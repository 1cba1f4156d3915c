"""Defines the interface of a verifier, and the default verifier, which accepts exact matches."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decode.batch import VerifyBatch
from decode.core.packing import Packing
from decode.core.request import Request
from decode.core.tree import Tree
from decode.sampling.logits_processors import ScoredNodes
from decode.sampling.sampler import to_float32
from spec_kernels import longest_path


class Logprobs(NamedTuple):
    """Holds tensors [..., 1 + top]: for each node of a path, the emitted token and then the most likely ones."""

    token_ids: Tensor
    values: Tensor
    token_ranks: Tensor

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor, top: int) -> "Logprobs":
        """Computes the logprobs of `tokens` [T], from the target's unprocessed logits [T, V]."""
        logprobs = to_float32(logits).log_softmax(dim=1)
        tokens = tokens[:, None]
        emitted = logprobs.gather(1, tokens)
        emitted_ranks = (logprobs > emitted).sum(dim=1, keepdim=True) + 1
        likeliest = logprobs.topk(min(top, logits.shape[1]), dim=1)
        likeliest_ranks = torch.ones_like(likeliest.indices).cumsum(dim=1)
        return cls(
            torch.cat([tokens, likeliest.indices], dim=1),
            torch.cat([emitted, likeliest.values], dim=1),
            torch.cat([emitted_ranks, likeliest_ranks], dim=1),
        )


@dataclass
class VerifyOutput:
    """Holds each request's accepted path, and the tokens that it emits."""

    paths: Tensor  # [B, K + 1]: nodes from the root, padded with 0
    lengths: Tensor  # [B]: how many of them are real
    tokens: Tensor  # [B, K + 1]: the token after each, which is emitted
    logprobs: Logprobs | None = None  # each [B, K + 1, 1 + top]
    # [B, K + 1]: the target's highest logit at each node, which the runner fills in. Where it is not finite, the
    # logits held NaN or +inf or were all -inf, and the tokens from there on mean nothing.
    top_logits: Tensor | None = None

    def packed(self, nodes: Packing) -> tuple[Packing, Tensor, Tensor]:
        """Returns a packing of the accepted nodes, their rows [T] among `nodes`, and the tokens [T] after them."""
        if nodes.width == 1:
            return nodes, nodes.real_rows, self.tokens[:, 0]
        accepted = Packing.of(self.lengths, self.paths.shape[1], min(self.paths.numel(), nodes.num_rows))
        return accepted, accepted.pack(nodes.rows.gather(1, self.paths)), accepted.pack(self.tokens)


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

    def prepare_inputs(self, requests: Sequence[Request]) -> Any:
        """Does the host's share before a step. It returns plain data, which becomes `batch.verifier_inputs`."""
        return None

    def accept(self, batch: VerifyBatch, nodes: ScoredNodes, logits: Tensor) -> VerifyOutput:
        """Chooses the accepted paths from the target's logits [R, V], which it may overwrite. Subclasses override this.

        The logits are penalised but not filtered. A node's may not be finite, and the token after that node may then
        be any id in the vocabulary.
        """
        packing = nodes.packing
        positions = packing.pack(nodes.positions)
        choices = batch.sampler.for_rows(packing).choose(logits[:, None], positions[:, None])
        return follow(batch, nodes.tree, packing.unpack(choices[:, 0]))


def follow(batch: VerifyBatch, tree: Tree, choices: Tensor) -> VerifyOutput:
    """Accepts the longest path on which each node's token equals `choices` [B, N] at its parent."""
    if tree.size == 1:  # The path is only node 0, and `parents` already holds that.
        return VerifyOutput(tree.parents, choices.new_ones(len(choices)), choices)
    drafts = tree.tokens.masked_fill(~tree.valid, -1)
    paths, lengths = longest_path(
        drafts, tree.parents, tree.depths, choices, batch.stop_ids, batch.remaining_tokens, tree.max_depth
    )
    return VerifyOutput(paths, lengths, choices.gather(1, paths))
