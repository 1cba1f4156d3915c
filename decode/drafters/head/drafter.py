"""Drafts with a trained head. It grows a tree, of which a chain is the narrowest."""

import logging
from collections.abc import Mapping, Sequence
from copy import copy
from hashlib import sha256
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import nn

from decode.batch import Batch, DraftBatch
from decode.core.hardware import can_round_weights
from decode.core.tree import Tree, TreeShape
from decode.drafters.base import Committed, Drafter, DraftRequests
from decode.drafters.head.compile import compile_head, native_head
from decode.drafters.head.draft_steps import ParallelDraftSteps, SequentialDraftSteps
from decode.drafters.tree_builder import (
    DraftSteps,
    DynamicTreeBuilder,
    RankPath,
    StaticTreeBuilder,
    TreeBuilder,
    grow_tree,
    grow_tree_natively,
    plan_for,
)
from decode.kv_cache.cache import CachedAttention, KVStore
from decode.model.target import Target
from heads import Head, ParallelHead
from heads.embeddings import is_copy_of
from heads.formats.native import SavedHead
from spec_common.errors import require

Trees = TreeShape | Sequence[RankPath] | Mapping[int, TreeShape]  # A mapping is for batches up to each size.
BEST_CHILD_PROBABILITY = 0.6  # how likely a node's best child usually is, given the node

logger = logging.getLogger(__name__)


class HeadIdentity(NamedTuple):
    """Says which head is drafting."""

    path: str
    weights_hash: str

    @classmethod
    def of(cls, path: str, head: Head) -> "HeadIdentity":
        """Hashes the tensors as they were loaded, since the files may have been replaced by now."""
        digest = sha256()
        for _, tensor in sorted(head.state_dict().items()):
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        return cls(path, digest.hexdigest()[:12])


class HeadDrafter(Drafter):
    label = "head"
    capturable = True
    identity: HeadIdentity | None = None  # `LLM` sets it.

    def __init__(self, head: Head, trees: Trees, saved: SavedHead | None = None) -> None:
        """`saved` serves only to warn of a head that was trained for other weights."""
        self.trained_head = head
        self.head = head  # `prepare` replaces this with a compiled copy.
        self._is_compiled_ahead = False
        self.saved = saved
        self.taps = head.taps
        self.kv_shapes = [head.kv_shape]
        by_batch_size = trees if isinstance(trees, Mapping) else {1: trees}
        self.tree_builders = {size: _tree_builder(head, by_batch_size[size]) for size in sorted(by_batch_size)}
        self.size = 1 + max(builder.shape.tokens for builder in self.tree_builders.values())
        num_expanded = max(sum(builder.widths) for builder in self.tree_builders.values())
        self.num_lookahead_slots = max(self.size, head.slots if isinstance(head, ParallelHead) else num_expanded)

    @property
    def shape(self) -> TreeShape:
        """Returns the shape of the tree for a single request."""
        return self.tree_builder_for(1).shape

    def tree_key_for(self, batch_size: int) -> int:
        """Returns the key in `tree_builders` of the tree for this batch size."""
        return next((size for size in self.tree_builders if batch_size <= size), max(self.tree_builders))

    def tree_builder_for(self, batch_size: int) -> TreeBuilder:
        return self.tree_builders[self.tree_key_for(batch_size)]

    def size_for(self, batch_size: int) -> int:
        return self.tree_builder_for(batch_size).shape.tokens + 1

    def compile(self, target: Target) -> None:
        """Does the slow part of the next `prepare` ahead of it. Any thread may, while no engine has this drafter."""
        self.embed = self._embeddings(target)
        self._warn_of_other_weights(target)
        # A draft cannot change the text, so it takes the fastest weights.
        weight_dtype = torch.int8 if can_round_weights(target.device, target.dtype) else None
        self.head = compile_head(self.trained_head, target.device, target.dtype, weight_dtype)
        self.head.copy_embeddings(self.embed)
        # The head's own target may have padded the vocabulary further than this one.
        self.token_ids = self.head.token_ids.clamp(max=target.vocab_size - 1)
        self.vocab_size = target.vocab_size
        self.output = None if self.head.own_outputs() else target.output_for(self.token_ids, True, weight_dtype)
        self._is_compiled_ahead = True

    def prepare(self, target: Target, max_batch_size: int) -> None:
        if not self._is_compiled_ahead:
            self.compile(target)
        self._is_compiled_ahead = False  # A later engine may have another target.
        for builder in self.tree_builders.values():
            builder.to(target.device)
        # For each request, this holds the state from which its next draft begins.
        self.states = torch.zeros(max_batch_size, self.head.state_width, dtype=target.dtype, device=target.device)

    def attach(self, stores: Sequence[KVStore], target_store: KVStore) -> None:
        (self.store,) = stores
        self.native = native_head(self.head, self.store, self.embed, self.output, self.token_ids, self.states)

    def replacement(self, saved: SavedHead) -> Self:
        """Returns a copy with another head, for `take_over`. That head must fit the KV cache and the trees."""
        head = saved.head
        present = _layout(self.trained_head)
        for part, value in _layout(head).items():
            require(
                value == present[part],
                f"The new head has the {part} {value}, and the running one has {present[part]}. "
                "Train it with the same recipe, or start again with the new head.",
            )
        for builder in self.tree_builders.values():
            _check_shape(head, builder.shape)
        staged = copy(self)
        staged.trained_head = head
        staged.saved = saved
        return staged

    def take_over(self, staged: Self, target: Target, target_store: KVStore) -> None:
        """Drafts with the head of a `replacement` from now on. A failure changes nothing."""
        staged.prepare(target, len(self.states))
        staged.attach([self.store], target_store)
        vars(self).update(vars(staged))

    def prepare_inputs(self, step: DraftRequests) -> int:
        return self.tree_key_for(step.batch_size)

    def propose(self, batch: DraftBatch) -> Tree:
        builder = self.tree_builders[batch.draft_inputs]
        shape = builder.shape
        # Samples that are then pruned by their own logprobs no longer follow the distribution that they came from.
        is_never_pruned = builder.keeps_order and (shape.top_k == 1 or batch.draft_size > shape.tokens)
        if batch.needs_draft_probs and is_never_pruned and not batch.sampler.greedy:
            plan = plan_for(builder, batch)
            tree = grow_tree(self.draft_steps(batch), builder, plan, batch, self.token_ids, self.vocab_size)
            return tree.best(shape.tokens + 1)

        plan = plan_for(builder, batch, min_best_probability=batch.min_node_probability / BEST_CHILD_PROBABILITY)
        if self.native and isinstance(builder, DynamicTreeBuilder):
            tree = grow_tree_natively(self.native, plan, batch)
        else:
            tree = grow_tree(self.draft_steps(batch), builder, plan, batch, self.token_ids)
        return tree.best(shape.tokens + 1)

    def draft_steps(self, batch: Batch) -> DraftSteps:
        kind: Any = ParallelDraftSteps if isinstance(self.head, ParallelHead) else SequentialDraftSteps
        return kind(self.head, self.states[batch.rows, None], batch, self.store, self.embed, self.output)

    def extend(self, batch: Batch, committed: Committed) -> None:
        """Overwrites the cache entries that drafting made from predicted hidden states with the true ones."""
        packing = committed.packing
        if self.native:
            hidden_states = [committed.hidden_states[tap] for tap in self.taps]
            requests = batch.page_table, batch.context_lens, batch.rows
            self.native.extend(*requests, hidden_states, committed.next_tokens, packing.starts)
            return
        metadata = batch.packed_metadata(packing)
        attend = CachedAttention(self.store, metadata)
        one_run = {tap: states[None] for tap, states in committed.hidden_states.items()}
        states = self.head.read(one_run, self.embed(committed.next_tokens[None]), metadata.positions[None], attend)
        self.states[batch.rows] = states[0, packing.last_rows]

    def _embeddings(self, target: Target) -> nn.Module:
        """Returns the embeddings that the head was trained with: its own if it has any, or else the target's."""
        head = self.trained_head
        if head.own_embeddings is not None and is_copy_of(head.own_embeddings, target.embed):
            head.own_embeddings = None  # A second copy would only take memory.
        table = head.own_embeddings if head.embed_tokens is None else head.embed_tokens
        if table is None:
            return target.embed
        table = table.to(target.device, target.dtype)
        if len(table) < target.vocab_size:  # This target pads its vocabulary further.
            table = F.pad(table, (0, 0, 0, target.vocab_size - len(table)))
        return nn.Embedding.from_pretrained(table)

    def _warn_of_other_weights(self, target: Target) -> None:
        if self.saved is None:
            return
        trained_on = self.saved.target_weights_hash
        if trained_on and trained_on != target.weights_hash:
            logger.warning(
                f"This head was trained on {self.head.target.name}, with other weights than these "
                "(another revision, fine-tune, adapter or quantisation). "
                "The text will be right, but fewer drafts may be accepted; `fit` a head for this model."
            )
        elif self.trained_head.own_embeddings is not None:
            logger.warning(
                "This head came with embeddings that are not this model's, and drafts with its own. Unless they were "
                "trained with it, it was made for other weights than these, and fewer drafts may be accepted."
            )


def _tree_builder(head: Head, tree: TreeShape | Sequence[RankPath]) -> TreeBuilder:
    builder: TreeBuilder
    if isinstance(tree, TreeShape):
        # Where a node's children do not depend on its path, expanding it costs nothing.
        expands_for_free = isinstance(head, ParallelHead) and head.markov is None
        builder = DynamicTreeBuilder(tree, tree.tokens if expands_for_free else tree.top_k)
    else:
        builder = StaticTreeBuilder(tree)
    _check_shape(head, builder.shape)
    return builder


def _check_shape(head: Head, shape: TreeShape) -> None:
    require(
        shape.top_k <= len(head.d2t),
        f"The tree's top_k is {shape.top_k}, and the head knows {len(head.d2t)} tokens. Lower it.",
    )
    require(
        shape.depth <= (head.config.max_depth or shape.depth),
        f"A draft of depth {shape.depth} is longer than the {head.config.max_depth} that this "
        f"{head.config.kind} head was built for. Lower max_draft_len (--draft-depth).",
    )


def _layout(head: Head) -> dict[str, object]:
    """Returns, by name, all about a head that the engine is built around."""
    num_slots = head.slots if isinstance(head, ParallelHead) else None
    return {"kind": head.config.kind, "taps": list(head.taps), "KV cache": head.kv_shape, "block length": num_slots}
