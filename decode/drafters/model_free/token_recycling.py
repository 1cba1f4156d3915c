"""Drafts by token recycling: after a token, it drafts what the target ranked highest when it last scored that token.

A table holds the NUM_SUCCESSORS best successors of each token. Their logits came from another context, so they are
flattened and discounted:

    log P(successor is accepted | its parent was) = log_softmax(LOGIT_SCALE * the top logits) + LOG_DISCOUNT
"""

import torch
from torch import Tensor

from decode.batch import Batch, DraftBatch
from decode.core.tree import Tree, TreeShape
from decode.drafters.base import Drafter
from decode.drafters.model_free.tree_size import SizedTreeConfig
from decode.model.target import Target
from decode.sampling.logits_processors import ScoredNodes
from heads import TargetSpec
from spec_common.typed_config import config
from spec_kernels.inference.tree.tree_ops import PADDING

NUM_SUCCESSORS = 8
LOGIT_SCALE = 0.6
LOG_DISCOUNT = -0.8


class TokenRecyclingDrafter(Drafter):
    """Keeps one table on the device for all requests, and does no work on the host."""

    label = "recycle"
    can_replay = False
    capturable = True

    def __init__(self, depth: int, tokens: int) -> None:
        self.shape = TreeShape(depth, min(NUM_SUCCESSORS, tokens), tokens)
        self.size = self.num_lookahead_slots = tokens + 1

    def prepare(self, target: Target, max_batch_size: int) -> None:
        num_rows = target.vocab_size + 1  # Padding nodes write to the last row.
        self.successors = torch.zeros((num_rows, NUM_SUCCESSORS), dtype=torch.int64, device=target.device)
        self.logprobs = torch.full((num_rows, NUM_SUCCESSORS), PADDING, dtype=torch.float32, device=target.device)

    def propose(self, batch: DraftBatch) -> Tree:
        """Grows the tree by beam search through the table, and keeps the likeliest nodes of all levels."""
        max_nodes = min(self.size, batch.draft_size)
        max_depth = self.shape.depth_for(max_nodes)
        levels = [Tree.root(batch.last_token_ids).nodes]
        level_start = 0  # the index of the first node of the latest level
        for depth in range(1, max_depth + 1):
            tokens, _, _, cum_logprobs = levels[-1]
            candidates = (cum_logprobs[:, :, None] + self.logprobs[tokens]).flatten(1)
            # A node at this depth has `depth` ancestors, which leaves room for `max_nodes - depth` such nodes.
            cum_logprobs, kept = candidates.topk(min(max_nodes - depth, candidates.shape[1]), dim=1)
            children = self.successors[tokens].flatten(1).gather(1, kept)
            parents = level_start + kept // NUM_SUCCESSORS
            levels.append((children, parents, torch.full_like(kept, depth), cum_logprobs))
            level_start += tokens.shape[1]
        tokens, parents, depths, cum_logprobs = (torch.cat(field, dim=1) for field in zip(*levels, strict=True))
        return Tree(tokens, parents, depths, cum_logprobs, max_depth).best(max_nodes)

    def on_target_logits(self, batch: Batch, nodes: ScoredNodes, logits: Tensor) -> None:
        """Updates the table from every node, rejected ones included."""
        top_logits, successors = logits.topk(NUM_SUCCESSORS, dim=1)
        logprobs = (top_logits.float() * LOGIT_SCALE).log_softmax(dim=1) + LOG_DISCOUNT
        logprobs = logprobs.nan_to_num(nan=PADDING, neginf=PADDING)
        num_rows = len(self.logprobs)
        tree = nodes.tree
        is_real = tree.valid & batch.is_real_row[:, None]
        rows = nodes.packing.pack(tree.tokens.masked_fill(~is_real, num_rows - 1))
        # A GPU does not order writes to the same row. So all nodes with one token write the values of the likeliest
        # of them, whose context is the most likely to be real. A tie goes to the earlier node.
        order = nodes.packing.pack(tree.cum_logprobs).argsort(descending=True, stable=True)
        best_ranks = rows.new_empty(num_rows).scatter_reduce_(0, rows, order.argsort(), "amin", include_self=False)
        best_nodes = order[best_ranks[rows]]
        self.successors[rows] = successors[best_nodes]
        self.logprobs[rows] = logprobs[best_nodes]


@config(kw_only=True)
class TokenRecyclingDecodingConfig(SizedTreeConfig):
    """Configures token recycling."""

    def build(self, target: TargetSpec) -> Drafter:
        return TokenRecyclingDrafter(*self.depth_and_tokens())
