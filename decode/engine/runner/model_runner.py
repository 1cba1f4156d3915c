"""Runs the device's share of decoding. `ModelRunner.step` is the one step, for every prompt and drafter."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from decode.batch import Batch, DraftBatch, VerifyBatch
from decode.core.request import MAX_ADDED_DRAFT_TOKENS
from decode.core.staging import AsyncCopy, send
from decode.core.tree import MAX_DEPTH, Tree
from decode.drafters.base import Drafter
from decode.engine.config import EngineConfig
from decode.engine.cuda_graphs import CudaGraphs
from decode.engine.draft_size.budget import Selection
from decode.engine.runner.drafter_feed import DrafterFeed
from decode.engine.runner.overlap import LatestTokens
from decode.engine.runner.packed_pass import PackedPass, TargetInputs
from decode.engine.runner.recurrent_states import RecurrentStates, saved_states_that_fit
from decode.engine.runner.step_output import StepResults
from decode.engine.runner.step_plan import ProposePlan, RequestTable, StepPlan, VerifyPlan
from decode.kv_cache.cache import PagedCache
from decode.kv_cache.layout import KVLayer, WindowSize, layers_of
from decode.kv_cache.page_table import PageTable
from decode.kv_cache.recurrent_store import RecurrentLayout
from decode.model.kv_scales import warn_of_unused_kv_scales
from decode.model.target import Target
from decode.sampling.logits_processors import ScoredNodes
from decode.sampling.sampler import to_float32
from decode.sampling.token_masks import TokenMasks
from decode.verify.base import Logprobs, VerifyOutput
from heads.spec import HiddenStates
from spec_kernels import AttentionMetadata, pack_paths


class StageListener:
    """Hears when the runner enters each stage of a step. This base class does nothing; `bench` times the stages."""

    def enter(self, stage: str) -> None:
        """`stage` is propose, score, accept, commit or observe inside a step, and host between steps."""


class StepGuide(Protocol):
    """Answers, with plain data, the two questions of a step that the host can answer only once it knows the drafts."""

    @property
    def edits_drafts(self) -> bool: ...

    def select(self, tree: Tree) -> Selection:
        """Takes the place of the plan's budget, if `edits_drafts`."""

    def token_masks(self) -> TokenMasks | None:
        """Returns, on the host, the tokens that grammars allow after the verified nodes."""


class ModelRunner:
    """Owns the KV cache, and runs the target and the drafter over it. It knows requests only through a `StepPlan`."""

    def __init__(self, target: Target, drafter: Drafter, config: EngineConfig) -> None:
        """Prepares the drafter. `config` must be resolved, and `allocate_cache` must come before the first step."""
        assert config.verifier and config.max_seq_len
        self.target = target
        self.drafter = drafter
        self.config = config
        self.verifier = config.verifier
        self.device = target.device
        self.stages = StageListener()
        self.graphs: CudaGraphs | None = None
        self.states: RecurrentStates | None = None
        self.padding_row = config.max_batch_size
        num_rows = config.max_batch_size + 1

        if config.kv_cache.dtype == "fp8":
            warn_of_unused_kv_scales(target.source)
        self.verifier.prepare(target.vocab_size)
        drafter.prepare(target, num_rows)
        self.drafter_feed = DrafterFeed(drafter, target, config.may_pause_speculation)
        max_emitted = min(drafter.size, MAX_DEPTH + 1)  # by one request in one step
        max_edited = min(drafter.size + MAX_ADDED_DRAFT_TOKENS, MAX_DEPTH + 1)  # the same, from an edited draft
        self.latest_tokens = LatestTokens(num_rows, max_edited, self.device) if config.overlap else None
        # A step writes no further than this past the context that the host knows, which may lag by a step.
        self._reach = max_edited + drafter.num_lookahead_slots + MAX_ADDED_DRAFT_TOKENS
        # With overlap, a request that has ended takes one more step.
        max_context = config.max_seq_len + max_emitted + drafter.num_lookahead_slots
        self._pages_per_request = math.ceil(max_context / config.kv_cache.tokens_per_block)

    @property
    def rank_failure(self) -> str | None:
        """Says why a sharded target's ranks have ended, after which no step can run. Any thread may read it."""
        return None

    def make_graphs(self, max_rows: int) -> None:
        """Prepares for graphs, the target's with up to `max_rows` rows. The warm-up captures them."""
        config = self.config
        assert config.cuda_graphs
        can_draft = self.drafter.capturable
        self.graphs = CudaGraphs(self.device, config.cuda_graphs, config.max_batch_size, max_rows, can_draft)

    def drop_graphs(self) -> None:
        if self.graphs:
            self.graphs.drop_all()

    def release_cached_memory(self) -> None:
        """Gives the device back what torch keeps for reuse, which would otherwise not count as free."""
        torch.cuda.empty_cache()

    def pages_that_fit(self) -> int:
        """Returns how many pages the KV cache may take of the memory that is free now."""
        max_pages = self.config.max_batch_size * (self._pages_per_request + 1)
        pages = self.config.kv_cache.pages(self._cache_shapes(), self._cache_dtype(), max_pages, self._window_size())
        if not self.config.min_context:
            return pages
        min_tokens = self.config.min_context + self.drafter.num_lookahead_slots
        return max(pages, math.ceil(min_tokens / self.config.kv_cache.tokens_per_block))

    def allocate_states(self, max_rows: int) -> None:
        """Allocates the states of a hybrid target, for passes of up to `max_rows`. It comes before the KV cache."""
        layout = self.target.recurrent.layout
        if layout and self._target_layers():
            max_rows = max([max_rows, *(self.graphs.target.sizes if self.graphs else ())])
            self.states = self._make_states(layout, self._saved_states_that_fit(layout), max_rows)

    def allocate_cache(self, pages: int) -> None:
        """Replaces the KV cache. Graphs that were captured before hold the addresses of the old one."""
        # A CPU's pages take memory only once they are written, so its prefix cache is limited to one full context.
        max_idle_pages = self._pages_per_request if self.device.type == "cpu" else None
        page_size = self.config.kv_cache.tokens_per_block
        self.cache = PagedCache(
            self._cache_shapes(),
            pages,
            page_size,
            self._cache_dtype(),
            max_idle_pages,
            self._window_size(),
            self.config.kv_cache.target_dtype,
        )
        self.page_table = PageTable(self.cache, self.padding_row + 1, self._pages_per_request, self.device)
        self.store, feed_store, *drafter_stores = self.cache.stores
        self.store.recurrent = self.states.store if self.states else None
        self.drafter_feed.attach(feed_store)
        self.drafter.attach(drafter_stores, self.store)

    @torch.inference_mode()
    def capture_target_graphs(self) -> None:
        """Runs a pass of only padding at each of the graphs' sizes, the largest first."""
        if self.graphs:
            for num_rows in reversed(self.graphs.target.sizes):
                self._run_target_padded(self.graphs, TargetInputs.empty(self.drafter.size, self.device), num_rows)

    @torch.inference_mode()
    def step(self, plan: StepPlan, guide: StepGuide | None = None) -> StepResults:
        """Runs one step. Plain decoding is the case in which each tree is only its root.

        No shape depends on a value and nothing is read back, except on a CPU, where that costs nothing, and by `guide`.
        """
        plan = send(plan, self.device)
        self._update_cache(plan)
        catch_up_timer = self._catch_up(plan)
        batch = self._batch(plan.requests)

        drafts = self._drafts(plan, batch, guide)
        tree = drafts.tree
        self.stages.enter("score")
        packed = PackedPass(batch, plan.chunks, tree, drafts.packing)
        hidden_states = self._score(packed, plan.requests.max_context)

        if guide and (token_masks := guide.token_masks()):
            plan = replace(plan, verify=replace(plan.verify, token_masks=send(token_masks, self.device)))
        nodes = ScoredNodes(tree, packed.nodes, packed.root_positions, self._unread_tokens(plan))
        verify_batch = self._verify_batch(plan.verify, batch, packed)
        final_states = hidden_states[self.target.num_layers]
        verified = self._verify(plan, verify_batch, nodes, packed.at_nodes(final_states))
        prompt_logprobs = None
        if plan.prompt_logprobs:
            next_tokens = packed.after_chunk_rows(verified.tokens[:, 0])
            prompt_logprobs = plan.prompt_logprobs.compute(self.target.logits, final_states, next_tokens)

        self.stages.enter("commit")
        if tree.size > 1 and self.store.layers:  # A lone root is its own path, and is already in its place.
            self._move_paths(batch, packed.root_positions, *pack_paths(verified.paths, verified.lengths))

        self.stages.enter("observe")
        if self.drafter_feed.has_state:
            tapped = {tap: hidden_states[tap] for tap in self.drafter.taps}
            committed = packed.committed(tapped, *verified.packed(packed.nodes))
            self.drafter_feed.on_commit(batch, committed, plan.extends_drafter)
        if self.latest_tokens:
            self.latest_tokens.update(verify_batch, verified)
        if self.states:  # This comes last, because it alone cannot be run again.
            self.stages.enter("commit")
            self.states.commit(plan, packed, verify_batch, verified)
        self.stages.enter("host")
        proposals = self.drafter.proposals if plan.propose else None
        proposals = None if proposals is None else proposals[batch.rows]
        return StepResults(drafts, verified, catch_up_timer, proposals, prompt_logprobs)

    def draft_batch(self, plan: ProposePlan) -> DraftBatch:
        return DraftBatch(
            **vars(self._batch(plan.requests)),
            sampler=plan.sampler,
            draft_size=plan.draft_size,
            min_node_probability=plan.min_node_probability,
            needs_draft_probs=plan.needs_draft_probs,
            draft_inputs=plan.draft_inputs,
        )

    def _update_cache(self, plan: StepPlan) -> None:
        self.page_table.update(plan.page_updates)
        for prompt in plan.encoder_prompts:
            positions = torch.arange(len(prompt.tokens), device=self.device)
            page_table = self.page_table.select(prompt.row, len(prompt.tokens))
            metadata = AttentionMetadata.uniform(page_table, self.cache.page_size, positions[:1], positions[None])
            self.target.encode(prompt.tokens, metadata, self.store)
            self.drafter.encode(prompt.tokens, metadata)

    def _catch_up(self, plan: StepPlan) -> AsyncCopy | None:
        """Returns a timer, since this is no part of what a step of this size costs."""
        if not plan.catch_ups:
            return None
        self.stages.enter("observe")
        timer = AsyncCopy(self.device)
        for catch_up in plan.catch_ups:
            self.drafter_feed.catch_up(self._batch(catch_up.requests), catch_up.runs)
        return timer.end()

    def _batch(self, requests: RequestTable) -> Batch:
        latest = requests.context_lens, requests.last_token_ids
        if self.latest_tokens:
            latest = self.latest_tokens.current(requests)
        page_table = self.page_table.select(requests.rows, requests.max_context)
        return Batch(requests.rows, requests.encoder_lens, page_table, self.cache.page_size, *latest)

    def _drafts(self, plan: StepPlan, batch: Batch, guide: StepGuide | None) -> Selection:
        """Returns every request's tree, and the nodes of it that are verified."""
        roots = batch.last_token_ids
        num_chunks = 0
        if plan.chunks:
            num_chunks = len(plan.chunks.packing.counts)
            roots = torch.cat([plan.chunks.tokens[plan.chunks.packing.last_rows], roots[num_chunks:]])
        editor = guide if guide and guide.edits_drafts else None
        if plan.propose is None and editor is None:
            return Selection.whole(Tree.root(roots))

        self.stages.enter("propose")
        if plan.propose is None:
            tree = Tree.root(roots[num_chunks:])
        elif self.graphs and plan.propose.requests.max_context is None:
            tree = self.graphs.drafter.run(self._propose, plan.propose).of_first(len(roots) - num_chunks)
        else:
            tree = self._propose(plan.propose)
        selector = editor or plan.budget
        drafts = selector.select(tree) if selector else Selection.whole(tree)
        return drafts.below_roots(roots[:num_chunks]) if num_chunks else drafts

    def _propose(self, plan: ProposePlan) -> Tree:
        return self.drafter.propose(self.draft_batch(plan)).without_broken_scores().best(plan.draft_size)

    def _score(self, packed: PackedPass, max_context: int | None) -> HiddenStates:
        """Runs the target's pass, from a graph if there is one for its rows. Each tap gives [T, D]."""
        graphs = self.graphs
        graph_rows = graphs and graphs.target_rows_for(packed.num_rows, len(packed.batch.rows))
        if not graphs or not graph_rows:
            return self._run_pass(packed.target_inputs(max_context, mask_width=1), None)
        inputs = packed.target_inputs(max_context, mask_width=self.drafter.size)
        hidden_states = self._run_target_padded(graphs, inputs, graph_rows)
        return {tap: states[: packed.num_rows] for tap, states in hidden_states.items()}

    def _run_target_padded(self, graphs: CudaGraphs, inputs: TargetInputs, num_rows: int) -> HiddenStates:
        batch_size = min(num_rows, graphs.max_batch_size)
        return self._run_pass(inputs.padded(num_rows, batch_size, self.padding_row), graphs)

    def _run_pass(self, inputs: TargetInputs, graphs: CudaGraphs | None) -> HiddenStates:
        return graphs.target.run(self._run_target, inputs) if graphs else self._run_target(inputs)

    def _move_paths(self, batch: Batch, root_positions: Tensor, starts: Tensor, offsets: Tensor) -> None:
        self.store.move(batch.page_table, root_positions, starts, offsets)

    def _verify_batch(self, plan: VerifyPlan, batch: Batch, packed: PackedPass) -> VerifyBatch:
        at_roots = replace(batch, context_lens=packed.root_positions, last_token_ids=packed.tree.tokens[:, 0])
        return VerifyBatch(
            **vars(at_roots),
            sampler=plan.sampler,
            max_lengths=plan.max_lengths,
            stop_ids=plan.stop_ids,
            verifier_inputs=plan.verifier_inputs,
        )

    def _unread_tokens(self, plan: StepPlan) -> Tensor | None:
        if self.latest_tokens and plan.verify.logits_processors:
            return self.latest_tokens.unread(plan.requests)
        return None

    def _saved_states_that_fit(self, layout: RecurrentLayout) -> int:
        return saved_states_that_fit(layout, self.config)

    def _make_states(self, layout: RecurrentLayout, num_saved: int, max_rows: int) -> RecurrentStates:
        return RecurrentStates(layout, self.config.max_batch_size, num_saved, max_rows)

    def _cache_shapes(self) -> list[Sequence[KVLayer]]:
        other_shapes = [self.drafter_feed.kv_shape, *self.drafter.kv_shapes]
        return [self._target_layers(), *(layers_of(shape, self.device) for shape in other_shapes)]

    def _window_size(self) -> WindowSize | None:
        """A hybrid keeps all its pages, since its saved states decide where a cached prefix may end."""
        config = self.config
        assert config.max_num_tokens
        if self.states:
            return None
        page_size = config.kv_cache.tokens_per_block
        return WindowSize.of(
            self._target_layers(), self._reach, page_size, config.max_batch_size, config.max_num_tokens
        )

    def _cache_dtype(self) -> torch.dtype:
        return self.config.kv_cache.dtype_for(self.target.dtype, self.device)

    # Replay overrides the next three methods, to look up what the target would have computed.

    def _target_layers(self) -> Sequence[KVLayer]:
        return self.target.kv_layers

    def _run_target(self, inputs: TargetInputs) -> HiddenStates:
        metadata = inputs.metadata(self.page_table.select(inputs.rows, inputs.max_context), self.cache.page_size)
        hidden_states = self.target.score(inputs, inputs.tokens[None], metadata, self.store, self.drafter.taps)
        return {tap: states[0] for tap, states in hidden_states.items()}

    def _verify(self, plan: StepPlan, batch: VerifyBatch, nodes: ScoredNodes, final_states: Tensor) -> VerifyOutput:
        logits = self.target.logits(final_states)
        if plan.propose:
            self.stages.enter("observe")
            self.drafter.on_target_logits(batch, nodes, logits)
        self.stages.enter("accept")
        num_logprobs = plan.verify.num_logprobs
        # The verifier may overwrite the logits, and logprobs are reported from the unprocessed ones.
        processed = logits if num_logprobs is None else logits.clone()
        if plan.verify.token_masks:
            plan.verify.token_masks.apply(processed)
        top_logits = nodes.packing.unpack(processed.amax(dim=1))
        for processor in plan.verify.logits_processors:
            processed = to_float32(processed)  # bfloat16 would round a small penalty away.
            processor.apply(processed, nodes)
        verified = self.verifier.accept(batch, nodes, processed)
        verified.top_logits = top_logits.gather(1, verified.paths) if nodes.tree.size > 1 else top_logits
        if num_logprobs is not None:
            accepted, rows, tokens = verified.packed(nodes.packing)
            verified.logprobs = Logprobs(*map(accepted.unpack, Logprobs.of(logits[rows], tokens, num_logprobs)))
        return verified
