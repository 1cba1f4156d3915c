"""Token recycling: after each token, drafts what the target ranked highest the last time that it read that token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.request import Request
from decode.core.tree import Tree, TreeShape
from decode.drafters.base import Drafter
from decode.drafters.model_free.tree_size import SizedTreeConfig
from decode.model.target import Target
from heads import TargetSpec
from spec_kernels.inference.tree.tree_ops import PADDING

SUCCESSORS = 8
# The target's probabilities were those of another context. They are flattened, and hold only in part.
SHARPNESS, LOG_TRUST = 0.6, -0.8


class TokenRecyclingDrafter(Drafter):
    """One table on the device serves all requests, and the host has no part in it."""

    def __init__(self, depth: int, tokens: int) -> None:
        self.shape = TreeShape(depth, min(SUCCESSORS, tokens), tokens)
        self.size = self.num_lookahead_slots = tokens + 1

    def prepare(self, target: Target, max_batch_size: int) -> None:
        rows = target.vocab_size + 1  # the last takes the writes of padding
        self.successors = torch.zeros((rows, SUCCESSORS), dtype=torch.int64, device=target.device)
        self.chances = torch.full((rows, SUCCESSORS), PADDING, dtype=torch.float32, device=target.device)

    def capturable(self, requests: Sequence[Request]) -> bool:
        return True

    def propose(self, batch: Batch) -> Tree:
        root, most = Tree.root(batch.last_token_ids), min(self.size, batch.draft_size)
        levels = [root.nodes]
        first, max_depth = 0, self.shape.depth_for(most)  # `first` is where the last level begins
        for depth in range(1, max_depth + 1):
            tokens, _, _, scores = levels[-1]
            scores = (scores[:, :, None] + self.chances[tokens]).flatten(1)
            scores, kept = scores.topk(min(most - depth, scores.shape[1]), dim=1)
            children = self.successors[tokens].flatten(1).gather(1, kept)
            levels.append((children, first + kept // SUCCESSORS, torch.full_like(kept, depth), scores))
            first += tokens.shape[1]
        tokens, parents, depths, scores = (torch.cat(field, dim=1) for field in zip(*levels, strict=True))
        return Tree(tokens, parents, depths, scores, max_depth).best(most)

    def on_target_logits(self, batch: Batch, tree: Tree, logits: Tensor) -> None:
        """Learns from every node, the rejected ones too."""
        top, successors = logits.flatten(0, 1).topk(SUCCESSORS, dim=1)
        chances = ((top.float() * SHARPNESS).log_softmax(dim=1) + LOG_TRUST).nan_to_num(nan=PADDING, neginf=PADDING)
        rows = tree.tokens.masked_fill(~tree.valid, len(self.chances) - 1).flatten()
        # A GPU orders writes to one row as it likes. So all nodes of a token write what the likeliest of them
        # saw, whose context is the truest; ties go to the earlier.
        order = tree.cum_logprobs.flatten().argsort(descending=True, stable=True)
        ranks = rows.new_empty(len(self.chances)).scatter_reduce_(0, rows, order.argsort(), "amin", include_self=False)
        winners = order[ranks[rows]]
        self.successors[rows], self.chances[rows] = successors[winners], chances[winners]


@dataclass(kw_only=True)
class TokenRecyclingDecodingConfig(SizedTreeConfig):
    def build(self, target: TargetSpec) -> Drafter:
        return TokenRecyclingDrafter(*self.depth_and_tokens())
