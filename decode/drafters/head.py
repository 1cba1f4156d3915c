"""Drives a head in decoding: grows EAGLE-2's dynamic tree, of which a chain is the narrowest."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from decode.batch import Batch
from decode.cache import CachedAttention, KVStore
from decode.drafters.base import Committed, Drafter
from decode.swaps import speed_up
from decode.target import Target
from decode.tree import Tree, TreeShape
from heads import Head
from heads.errors import require


class HeadDrafter(Drafter):
    def __init__(self, head: Head, shape: TreeShape, trained_on: str | None = None) -> None:
        """Takes `head` over, and changes its modules. `trained_on` is the hash of its target's weights."""
        require(
            shape.top_k <= len(head.d2t),
            f"The tree's top_k is {shape.top_k}, and the head knows {len(head.d2t)} tokens. Lower it.",
        )
        self.head, self.shape, self.trained_on = head, shape, trained_on
        self.taps, self.kv_shapes = head.taps, [head.kv_shape]
        self.size = shape.tokens + 1
        self.scratch = max(self.size, shape.top_k * (shape.depth - 1))

    def prepare(self, target: Target, max_batch_size: int) -> None:
        if self.trained_on not in (None, target.weights_hash):
            logging.getLogger(__name__).warning(
                f"This head was trained on {self.head.target.name}, with other weights than these. "
                "The text will be right, but fewer drafts may be accepted; `fit` a head for this model."
            )
        self.head.to(target.device).eval().requires_grad_(False)
        # Not `head.to(dtype)`, which would round the rope frequencies too.
        for weight in self.head.parameters():
            weight.data = weight.data.to(target.dtype)
        speed_up(self.head)
        self.embed, self.token_ids = target.embed, self.head.token_ids
        # For each request, the state that scores the root's children.
        self.states = target.lm_head.weight.new_zeros(max_batch_size, self.head.target.hidden_size)

    def attach(self, stores: Sequence[KVStore]) -> None:
        (self.store,) = stores

    def observe(self, batch: Batch, committed: Committed) -> None:
        # This overwrites the entries that drafting made from guessed features.
        layout = batch.causal_layout(committed.next_tokens.shape[1])
        embeddings, attend = self.embed(committed.next_tokens), CachedAttention(self.store, layout)
        states = self.head.read(committed.features, embeddings, layout.positions, attend)
        self.states[batch.rows] = states.take_along_dim(committed.lengths[:, None, None] - 1, dim=1)[:, 0]

    def propose(self, batch: Batch) -> Tree:
        root, k = Tree.root(batch.roots), self.shape.top_k
        levels = [(root.tokens, root.parents, root.depths, root.scores)]
        # The frontier: its nodes' indices among all made so far, and what each sees of the earlier frontiers.
        nodes, scores, states = root.parents, root.scores, self.states[batch.rows, None]
        ancestors = nodes.new_zeros((len(nodes), 1, 0), dtype=torch.bool)
        itself = torch.eye(k, dtype=torch.bool, device=nodes.device).expand(len(nodes), -1, -1)
        made = 1
        for depth in range(1, self.shape.depth + 1):
            chances = batch.sampler.chances(self.head.logits(states), batch.context + depth, self.token_ids)
            # A broken head must only be slow, and NaN would outrank every parent.
            chances, drafts = chances.nan_to_num(nan=-1e9).topk(k, dim=2)
            tokens, child_scores = (self.token_ids[drafts.flatten(1)], (scores[:, :, None] + chances).flatten(1))
            levels.append((tokens, nodes.repeat_interleave(k, dim=1), torch.full_like(tokens, depth), child_scores))
            if depth < self.shape.depth:
                scores, best = child_scores.topk(k, dim=1)
                nodes, made, parents = made + best, made + tokens.shape[1], (best // k)[:, :, None]
                ancestors = torch.cat([ancestors.take_along_dim(parents, dim=1), itself], dim=2)
                states = states.take_along_dim(parents, dim=1)
                states = self._advance(batch, states, tokens.gather(1, best), depth, ancestors)
        tokens, parents, depths, scores = (torch.cat(field, dim=1) for field in zip(*levels, strict=True))
        return Tree(tokens, parents, depths, scores, self.shape.depth).best(self.size)

    def _advance(self, batch: Batch, states: Tensor, tokens: Tensor, depth: int, ancestors: Tensor) -> Tensor:
        # A head's row lies one position before the token that it reads.
        layout = batch.layout(torch.full_like(tokens, depth - 1), ancestors)
        return self.head.step(states, self.embed(tokens), layout.positions, CachedAttention(self.store, layout))
