"""What the engine asks of an acceptance rule, and the default one."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from decode.batch import Batch
from decode.tree import Tree
from spec_kernels import longest_path


class Logprobs(NamedTuple):
    """Each [B, K + 1, 1 + top]: for the token after each node of a path, and then for the likeliest there."""

    token_ids: Tensor
    values: Tensor
    ranks: Tensor


@dataclass
class Verdict:
    paths: Tensor  # [B, K + 1]: nodes from the root, padded with 0
    lengths: Tensor  # [B]: how many of them are real
    tokens: Tensor  # [B, K + 1]: the token after each, which is emitted
    logprobs: Logprobs | None = None


class Rule:
    """As it stands, a draft is accepted where it equals the target's own choice, so no draft changes the text."""

    depends_on_draft = False  # whether one seed gives other text with another draft
    needs_tokens = False  # whether `stage` reads the requests' tokens, so that a step must wait for the last one
    needs_proposals = False  # whether drafters that sample should fill `Tree.proposals`

    def stage(self, batch: Batch) -> None:
        """Does the host's share before the step, inside which nothing may wait for the host."""

    def judge(self, batch: Batch, tree: Tree, logits: Tensor) -> Verdict:
        """From the target's logits [B, N, V], which it may overwrite."""
        return follow(batch, tree, batch.sampler.choose(logits, batch.context[:, None] + tree.depths + 1))


def follow(batch: Batch, tree: Tree, choices: Tensor) -> Verdict:
    """The longest path on which each node is the choice [B, N] at its parent."""
    drafts = tree.tokens.masked_fill(~tree.valid, -1)
    paths, lengths = longest_path(
        drafts, tree.parents, tree.depths, choices, batch.stop_ids, batch.budgets, tree.max_depth
    )
    return Verdict(paths, lengths, choices.gather(1, paths))
