"""Runs the device's share of decoding. `ModelRunner.step` is the one decode step that every drafter goes through."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from decode.batch import Batch, padding_request, token_window
from decode.core.request import Request
from decode.core.staging import Stager
from decode.core.tree import Tree, at_nodes
from decode.drafters.base import Committed, Drafter
from decode.engine.config import EngineConfig
from decode.engine.draft_size.policy import DraftSizePolicy
from decode.engine.hidden_state_buffer import DrafterFeed, HiddenStateBuffer
from decode.kv_cache.cache import PagedCache, PlacedShape
from decode.model.target import Target
from decode.verify.base import VerifyOutput
from heads.spec import HiddenStates
from spec_kernels import AttentionMetadata, pack_paths
from spec_kernels.inference.tree.tree_ops import PADDING


class StageListener:
    """Hears when the runner enters each stage of a step. This base class does nothing; `bench` times the stages."""

    def enter(self, stage: str) -> None:
        """`stage` is propose, score, accept, commit or observe inside a step, and host between steps."""


class ModelRunner:
    """Owns the KV cache, and runs the target and the drafter over it."""

    def __init__(self, target: Target, drafter: Drafter, config: EngineConfig, policy: DraftSizePolicy) -> None:
        """Prepares the drafter, and allocates the KV cache in the memory that is left. `config` must be resolved."""
        assert config.verifier and config.max_seq_len
        self.target = target
        self.drafter = drafter
        self.verifier = config.verifier
        self.draft_size_policy = policy
        self.device = target.device
        self.stages = StageListener()
        self.padding_request = padding_request(row=config.max_batch_size)

        self.verifier.prepare(target.vocab_size)
        drafter.prepare(target, config.max_batch_size + 1)
        self.drafter_has_state = bool(drafter.taps or drafter.kv_shapes)
        self.drafter_feed = DrafterFeed(drafter)
        if config.may_pause_speculation and self.drafter_has_state:
            self.drafter_feed = HiddenStateBuffer(drafter, target)
        self.cache = self._allocate_cache(config, config.max_seq_len)
        self.store, feed_store, *drafter_stores = self.cache.stores
        self.drafter_feed.attach(self.cache, feed_store)
        drafter.attach(drafter_stores, self.store)

    def prepare_inputs(
        self, requests: Sequence[Request], draft_size: int, stager: Stager, ahead: int = 0, num_pad_rows: int = 0
    ) -> Batch:
        """Stages all that a decode step needs from the host. The contexts may still grow by `ahead` tokens."""
        new_tokens = self.drafter.num_lookahead_slots + ahead
        batch = Batch.of(requests, self.cache, new_tokens, stager, padding=[self.padding_request] * num_pad_rows)
        batch.draft_size = draft_size
        batch.needs_draft_probs = self.verifier.needs_draft_probs
        batch.verifier_inputs = self.verifier.prepare_inputs(batch, stager)
        if draft_size > 1:
            batch.min_node_probability = self.draft_size_policy.min_node_probability(len(requests))
            self.stages.enter("propose")
            batch.draft_inputs = self.drafter.prepare_inputs(batch, stager)
            self.stages.enter("host")
        return batch

    def capturable(self, requests: Sequence[Request], draft_size: int) -> bool:
        """Tells whether a CUDA graph may stand in for `step`."""
        runs_drafter = draft_size > 1 or (self.drafter_has_state and self.drafter_feed.keeps_up(draft_size))
        return not runs_drafter or self.drafter.capturable(requests)

    @torch.inference_mode()
    def step(self, batch: Batch) -> tuple[Tree, VerifyOutput]:
        """Runs one decode step. Plain decoding is the case in which each tree is only its root.

        No shape depends on a value and nothing is read back, except on a CPU, where the policy may prune the draft.
        """
        if batch.draft_size > 1:
            self.stages.enter("propose")
            tree = self._propose(batch)
        else:
            tree = Tree.root(batch.last_token_ids)

        self.stages.enter("score")
        metadata = batch.metadata(tree.depths, tree.ancestors) if tree.size > 1 else batch.causal_metadata(1)
        hidden_states = self._score(batch, tree.tokens, metadata)
        verified = self._verify(batch, tree, hidden_states[self.target.num_layers])

        self.stages.enter("commit")
        if tree.size > 1:  # A lone root is its own path, and is already in its place.
            if self.store.layers:
                self.store.move(batch.page_table, batch.context_lens, *pack_paths(verified.paths, verified.lengths))
            hidden_states = {tap: at_nodes(hidden_states[tap], verified.paths) for tap in self.drafter.taps}

        self.stages.enter("observe")
        self.drafter_feed.on_commit(batch, Committed(hidden_states, verified.tokens, verified.lengths))
        self.stages.enter("host")
        return tree, verified

    @torch.inference_mode()
    def prefill(self, requests: Sequence[Request], width: int) -> VerifyOutput:
        """Computes up to `width` more tokens of each context, and samples the token after the last of them."""
        stager = Stager(self.device)
        batch = Batch.of(requests, self.cache, width + 1, stager, is_prefill=True)
        starts = [request.num_computed_tokens for request in requests]
        ends = [request.context_length for request in requests]
        tokens, lengths = token_window(requests, starts, ends, width, self.device)
        hidden_states = self._score(batch, tokens[:, :-1].clamp(min=0), batch.causal_metadata(width))

        last = lengths[:, None] - 1
        last_token_ids = tokens.gather(1, last)[:, 0]
        at_end = replace(batch, context_lens=batch.context_lens + last[:, 0], last_token_ids=last_token_ids)
        at_end.verifier_inputs = self.verifier.prepare_inputs(at_end, stager)
        final_states = at_nodes(hidden_states[self.target.num_layers], last)
        verified = self._verify(at_end, Tree.root(last_token_ids), final_states)

        next_tokens = torch.where(tokens[:, 1:] < 0, verified.tokens, tokens[:, 1:])
        self.drafter_feed.on_commit(batch, Committed(hidden_states, next_tokens, lengths))
        self.stages.enter("host")
        return verified

    def _allocate_cache(self, config: EngineConfig, max_seq_len: int) -> PagedCache:
        other_shapes = [self.drafter_feed.kv_shape, *self.drafter.kv_shapes]
        shapes = [self._target_shape(), *((shape, [self.device] * shape.layers) for shape in other_shapes)]
        page_size = config.kv_cache.tokens_per_block
        pages_per_request = -(-(max_seq_len + self.drafter.num_lookahead_slots) // page_size)
        dtype = config.kv_cache.dtype_for(self.target.dtype, self.device)
        pages = config.kv_cache.pages(shapes, dtype, config.max_batch_size * (pages_per_request + 1))
        # A CPU's pages take memory only once they are written, so its prefix cache is limited to one full context.
        max_idle_pages = pages_per_request if self.device.type == "cpu" else None
        return PagedCache(shapes, pages, page_size, dtype, max_idle_pages)

    def _propose(self, batch: Batch) -> Tree:
        proposed = self.drafter.propose(batch).without_broken_scores()
        return self.draft_size_policy.prune(proposed.best(batch.draft_size))

    # Replay overrides the next three methods, to look up what the target would have computed.

    def _target_shape(self) -> PlacedShape:
        return self.target.kv_shape, self.target.kv_devices

    def _score(self, batch: Batch, tokens: Tensor, metadata: AttentionMetadata) -> HiddenStates:
        return self.target.score(batch, tokens, metadata, self.store, self.drafter.taps)

    def _verify(self, batch: Batch, tree: Tree, final_states: Tensor) -> VerifyOutput:
        logits = self.target.logits(final_states)
        if batch.draft_size > 1:
            self.stages.enter("observe")
            self.drafter.on_target_logits(batch, _without_padding_rows(batch, tree), logits)
        self.stages.enter("accept")
        top_logits = logits.amax(dim=2)  # The verifier may overwrite the logits.
        verified = self.verifier.verify(batch, tree, logits)
        verified.top_logits = top_logits.gather(1, verified.paths) if tree.size > 1 else top_logits
        return verified


def _without_padding_rows(batch: Batch, tree: Tree) -> Tree:
    """Marks the nodes in a graph's rows of padding as invalid, since a drafter may learn from every valid node."""
    if not batch.for_graph:
        return tree
    return replace(tree, cum_logprobs=torch.where(batch.is_real_row[:, None], tree.cum_logprobs, PADDING))
