"""Drives a head in decoding: grows a tree, of which a chain is the narrowest."""

import logging
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from decode.batch import Batch
from decode.core.hardware import can_round_weights
from decode.core.request import Request
from decode.core.staging import Staged, Stager
from decode.core.tree import Tree, TreeShape, at_nodes
from decode.drafters.base import Committed, Drafter
from decode.drafters.head.compile import compile_head
from decode.drafters.head.draft_steps import DraftSteps, ParallelDraftSteps, SequentialDraftSteps
from decode.drafters.head.tree_builder import DynamicTreeBuilder, RankPath, StaticTreeBuilder, TreeBuilder
from decode.kv_cache.cache import CachedAttention, KVStore
from decode.model.target import Target
from heads import Head, ParallelHead
from heads.embeddings import is_copy_of
from heads.formats.native import SavedHead
from spec_common.errors import require
from spec_kernels import top_drafts

Trees = TreeShape | Sequence[RankPath] | Mapping[int, TreeShape]  # the last for batches up to each size
BEST_CHILD = 0.6  # the usual chance of a node's best child, given the node


class HeadDrafter(Drafter):
    def __init__(self, head: Head, trees: Trees, saved: SavedHead | None = None) -> None:
        """`saved` serves only to warn of another target."""
        self.trained_head = head  # `prepare` replaces `self.head` with a compiled copy of this.
        self.head, self.saved, self.taps, self.kv_shapes = head, saved, head.taps, [head.kv_shape]
        by_batch = trees if isinstance(trees, Mapping) else {1: trees}
        self.tree_builders = {batch_size: _tree_builder(head, by_batch[batch_size]) for batch_size in sorted(by_batch)}
        self.size = 1 + max(builder.shape.tokens for builder in self.tree_builders.values())
        expanded = max(sum(builder.widths) for builder in self.tree_builders.values())
        self.num_lookahead_slots = max(self.size, head.slots if isinstance(head, ParallelHead) else expanded)

    @property
    def shape(self) -> TreeShape:
        """Returns the shape of the tree for a single request."""
        return self.tree_builder_for(1).shape

    def size_for(self, batch_size: int) -> int:
        return self.tree_builder_for(batch_size).shape.tokens + 1

    def prepare_inputs(self, batch: Batch, stager: Stager) -> Staged:
        builder = self.tree_builder_for(len(batch.requests))
        return Staged(builder, graph_key=builder.shape)

    def tree_builder_for(self, batch_size: int) -> TreeBuilder:
        return self.tree_builders[
            next((size for size in self.tree_builders if batch_size <= size), max(self.tree_builders))
        ]

    def prepare(self, target: Target, max_batch_size: int) -> None:
        trained_on = self.saved and self.saved.target_weights_hash  # the target's hash takes time, so only if needed
        self.embed = self._embeddings(target)
        if trained_on and trained_on != target.weights_hash:
            logging.getLogger(__name__).warning(
                f"This head was trained on {self.head.target.name}, with other weights than these "
                "(another fine-tune, adapter or quantisation). "
                "The text will be right, but fewer drafts may be accepted; `fit` a head for this model."
            )
        elif self.saved and self.embed is not target.embed:
            logging.getLogger(__name__).warning(
                "This head came with embeddings that are not this model's, and drafts with its own. Unless they were "
                "trained with it, it was made for other weights than these, and fewer drafts may be accepted."
            )
        # A draft cannot change the text, so it takes the cheapest weights.
        weight_dtype = torch.int8 if can_round_weights(target.device, target.dtype) else None
        self.head = compile_head(self.trained_head, target.device, target.dtype, weight_dtype)
        self.head.copy_embeddings(self.embed)
        for builder in self.tree_builders.values():
            builder.to(target.device)
        # The head's own target may have padded the vocabulary further than this one.
        self.token_ids = self.head.token_ids.clamp(max=target.vocab_size - 1)
        self.vocab_size = target.vocab_size
        self.output = None if self.head.own_outputs() else target.output_for(self.token_ids, True, weight_dtype)
        # For each request, the state from which its next draft begins.
        self.states = torch.zeros(max_batch_size, self.head.state_width, dtype=target.dtype, device=target.device)

    def _embeddings(self, target: Target) -> nn.Module:
        """Gives the embeddings that the head was trained with: its own if it has any, or else the target's."""
        table = self.trained_head.own_embeddings
        if table is None or is_copy_of(table, target.embed):
            self.trained_head.own_embeddings = None  # A second copy would only take memory.
            return target.embed
        table = table.to(target.device, target.dtype)
        if len(table) < target.vocab_size:  # this target pads its vocabulary further
            table = F.pad(table, (0, 0, 0, target.vocab_size - len(table)))
        return nn.Embedding.from_pretrained(table)

    def attach(self, stores: Sequence[KVStore], target_store: KVStore) -> None:
        (self.store,) = stores

    def extend(self, batch: Batch, committed: Committed) -> None:
        # This overwrites the entries that drafting made from guessed features.
        metadata = batch.causal_metadata(committed.next_tokens.shape[1])
        embeddings, attend = self.embed(committed.next_tokens), CachedAttention(self.store, metadata)
        states = self.head.read(committed.hidden_states, embeddings, metadata.positions, attend)
        self.states[batch.rows] = at_nodes(states, committed.lengths[:, None] - 1)[:, 0]

    def draft_steps(self, batch: Batch) -> DraftSteps:
        family: Any = ParallelDraftSteps if isinstance(self.head, ParallelHead) else SequentialDraftSteps
        return family(self.head, self.states[batch.rows, None], batch, self.store, self.embed, self.output)

    def capturable(self, requests: Sequence[Request]) -> bool:
        return True

    def propose(self, batch: Batch) -> Tree:
        builder: TreeBuilder = batch.draft_inputs.value
        root, k, draft_steps = Tree.root(batch.last_token_ids), builder.shape.top_k, self.draft_steps(batch)
        levels = [root.nodes]
        first, scores = 0, root.cum_logprobs  # the frontier's nodes lie together, from `first` on
        widths = builder.widths[: builder.shape.depth_for(batch.draft_size) - 1]
        # Samples that are then pruned by their own scores no longer follow the distribution that they came from.
        whole = builder.keeps_order and (k == 1 or batch.draft_size > builder.shape.tokens)
        sampled, draft_probs = batch.needs_draft_probs and whole and not batch.sampler.greedy, []
        for depth, width in enumerate([*widths, 0], start=1):
            readouts, logits = draft_steps.score(depth)
            if sampled:
                draft_probs.append((first, batch.sampler.probs(logits.float()).expand(*scores.shape, -1)))
            # A rule that wants proposals does not share the noise, so without them the likeliest tokens do best.
            chances, drafts = self._guesses(
                readouts, logits, batch, depth, noisy=sampled or not batch.needs_draft_probs
            )
            scores = scores[:, :, None] + chances
            kept = builder.keep(scores.flatten(1), depth)
            tokens = self.token_ids[drafts.expand_as(scores).flatten(1).gather(1, kept)]
            parents, scores = kept // k, scores.flatten(1).gather(1, kept)
            made = sum(level[0].shape[1] for level in levels)
            levels.append((tokens, first + parents, torch.full_like(tokens, depth), scores))
            if not width or (
                batch.min_node_probability and not sampled and _next_chance(scores) < batch.min_node_probability
            ):
                break
            draft_steps.advance(parents[:, :width], tokens[:, :width], depth)
            first, scores = made, scores[:, :width]
        tokens, parents, depths, scores = (torch.cat(field, dim=1) for field in zip(*levels, strict=True))
        spread = self._spread(draft_probs, tokens.shape[1]) if sampled else None
        return Tree(tokens, parents, depths, scores, len(levels) - 1, spread).best(builder.shape.tokens + 1)

    def _spread(self, levels: list[tuple[int, Tensor]], size: int) -> Tensor:
        """[B, N, V], from each depth's first node and the probabilities [B, F, Vd] at its frontier."""
        draft_probs = levels[0][1].new_zeros(len(levels[0][1]), size, self.vocab_size)
        for first, probs in levels:
            draft_probs[:, first : first + probs.shape[1]].scatter_add_(2, self.token_ids.expand_as(probs), probs)
        return draft_probs

    def _guesses(
        self, readouts: Tensor, logits: Tensor, batch: Batch, depth: int, noisy: bool
    ) -> tuple[Tensor, Tensor]:
        """The log chances and draft ids [B, F, top_k] of the best children."""
        noise = batch.sampler.noise(batch.context_lens + depth, self.token_ids) if noisy else None
        chances, drafts = top_drafts(logits, batch.draft_inputs.value.shape.top_k, noise)
        if self.head.confidence is not None:
            # A broken head must only be slow, and NaN would outrank every parent.
            first = F.logsigmoid(self.head.confidence(readouts).float()).nan_to_num(nan=-1e9)
            chances = chances - chances[:, :, :1] + first
        return chances, drafts


def _next_chance(scores: Tensor) -> float:
    """What the best node of the next depth may be expected to have, from the scores [B, N] of this one."""
    return BEST_CHILD * fmean(math.exp(max(row)) for row in scores.tolist())


def _tree_builder(head: Head, tree: TreeShape | Sequence[RankPath]) -> TreeBuilder:
    if isinstance(tree, TreeShape):
        # Where guesses do not depend on the path, expanding a node costs nothing.
        free = isinstance(head, ParallelHead) and head.markov is None
        builder: TreeBuilder = DynamicTreeBuilder(tree, tree.tokens if free else tree.top_k)
    else:
        builder = StaticTreeBuilder(tree)
    shape = builder.shape
    require(
        shape.top_k <= len(head.d2t),
        f"The tree's top_k is {shape.top_k}, and the head knows {len(head.d2t)} tokens. Lower it.",
    )
    require(
        shape.depth <= (head.config.max_depth or shape.depth),
        f"A draft of depth {shape.depth} is longer than the {head.config.max_depth} that this "
        f"{head.config.kind} head was built for. Lower max_draft_len (--draft-depth).",
    )
    return builder
